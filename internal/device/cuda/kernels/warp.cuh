// Small helpers for the threads of a warp.
#pragma once

#include "ptx.cuh"

#define SHUNTER_INLINE __device__ __forceinline__

#define SHUNTER_ENTRY(name, threads) extern "C" __global__ void __launch_bounds__(threads, 1) name(const __grid_constant__ Params p)

// These declare a kernel whose blocks have at most that many threads. The second is for one
// that one_node.cu and simple.cu build too.
#ifdef SHUNTER_ONE_NODE
#define SHUNTER_KERNEL(name, threads) SHUNTER_INLINE void unused_##name(const Params& p)
#else
#define SHUNTER_KERNEL(name, threads) SHUNTER_ENTRY(shunter_##name, threads)
#endif
#if defined(SHUNTER_SIMPLE)
#define SHUNTER_USUAL_KERNEL(name, threads) SHUNTER_ENTRY(shunter_simple_##name, threads)
#elif defined(SHUNTER_ONE_NODE)
#define SHUNTER_USUAL_KERNEL(name, threads) SHUNTER_ENTRY(shunter_one_node_##name, threads)
#else
#define SHUNTER_USUAL_KERNEL(name, threads) SHUNTER_KERNEL(name, threads)
#endif

namespace shunter {

constexpr int kLanes = 32;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

SHUNTER_INLINE int lane_id() { return threadIdx.x % kLanes; }
SHUNTER_INLINE int warp_id() { return threadIdx.x / kLanes; }
SHUNTER_INLINE int warp_count() { return blockDim.x / kLanes; }
SHUNTER_INLINE int first_lane(uint32_t lanes) { return __ffs(lanes) - 1; }
SHUNTER_INLINE int last_lane(uint32_t lanes) { return 31 - __clz(lanes); }
SHUNTER_INLINE uint32_t lanes_below(int lane) { return (1u << lane) - 1; }
SHUNTER_INLINE uint32_t lanes_where(bool yes) { return __ballot_sync(kAllLanes, yes); }

template <class T>
SHUNTER_INLINE T from_lane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

template <class T>
SHUNTER_INLINE T* from_lane(T* pointer, int lane) {
  return reinterpret_cast<T*>(from_lane(reinterpret_cast<unsigned long long>(pointer), lane));
}

// lanes_with returns the lanes whose value has the same low bits as this lane's.
SHUNTER_INLINE uint32_t lanes_with(uint32_t value, int bits) {
  uint32_t same = kAllLanes;
  for (int bit = 0; bit < bits; bit++) {
    const bool set = value >> bit & 1;
    same &= lanes_where(set) ^ (set ? 0 : kAllLanes);
  }
  return same;
}

// bits_for returns the bits that the numbers below n need.
SHUNTER_INLINE int bits_for(int n) { return 32 - __clz(n - 1); }

// running_sum returns the sum of the values of this lane and those below it.
template <class T>
SHUNTER_INLINE T running_sum(T value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, step);
    if (lane_id() >= step) value += below;
  }
  return value;
}

// at returns the T that lies offset bytes after base.
template <class T>
SHUNTER_INLINE T& at(char* base, int64_t offset) {
  return *reinterpret_cast<T*>(base + offset);
}

}  // namespace shunter
