// Correct kernels that use every function of ptx.cuh and every collective. The
// tests expect the same results of a GPU and of the emulator.
#include "../../kernels/ptx.cuh"

namespace ptx = shunter::ptx;

struct Params {
  uint32_t* out;
  const uint32_t* in;
  uint32_t count;
  uint32_t value;
};

// add stores each input plus the value.
extern "C" __global__ void __launch_bounds__(256) add(const __grid_constant__ Params p) {
  ptx::release_successor();
  ptx::await_predecessor();
  const uint32_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < p.count) p.out[i] = p.in[i] + p.value;
}

// exchange signals the value, then waits up to 10 s for it. The second output is what it saw.
extern "C" __global__ void __launch_bounds__(32) exchange(const __grid_constant__ Params p) {
  ptx::fence_device();
  ptx::store_release(p.out, p.value);
  const uint64_t start = ptx::now_ns();
  while (ptx::load_relaxed(p.in) != p.value && ptx::now_ns() - start < 10000000000ull) ptx::pause();
  ptx::fence_system();
  ptx::store_relaxed(p.out + 1, ptx::load_acquire(p.in));
}

// cast turns each pair of floats into a word of BF16 and a word of FP8.
extern "C" __global__ void __launch_bounds__(256) cast(const __grid_constant__ Params p) {
  for (uint32_t i = 2 * threadIdx.x; i < p.count; i += 2 * blockDim.x) {
    const float lo = __uint_as_float(p.in[i]), hi = __uint_as_float(p.in[i + 1]);
    p.out[i] = ptx::pack_bf16(lo, hi);
    p.out[i + 1] = ptx::pack_e4m3(lo, hi);
  }
}

// collect stores 16 results per thread.
extern "C" __global__ void __launch_bounds__(1024) collect(const __grid_constant__ Params p) {
  constexpr uint32_t kAll = 0xFFFFFFFF;
  __shared__ uint32_t total;
  const uint32_t v = p.in[threadIdx.x];
  uint32_t* out = p.out + 16 * threadIdx.x;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
  atomicAdd(&total, v);
  out[0] = __syncthreads_count(v & 1);
  out[1] = total;
  out[2] = __syncthreads_or(v == 7) != 0;
  out[3] = __syncthreads_and(v != 7) != 0;
  out[4] = __shfl_sync(kAll, v, 5);
  out[5] = __shfl_up_sync(kAll, static_cast<uint64_t>(v) << 32, 3) >> 32;
  out[6] = __shfl_xor_sync(kAll, static_cast<float>(v), 9);
  out[7] = __shfl_down_sync(kAll, v, 2, 8);
  out[8] = __ballot_sync(kAll, v & 1);
  out[9] = __any_sync(kAll, v == 7) != 0;
  out[10] = __all_sync(kAll, v != 7) != 0;
  out[11] = __match_any_sync(kAll, v);
  out[12] = __reduce_add_sync(kAll, v);
  out[13] = __reduce_min_sync(kAll, static_cast<int>(v) - 20);
  out[14] = __reduce_max_sync(kAll, v);
  out[15] = __reduce_or_sync(kAll, v);
}

// relay copies rows of 512 bytes through shared memory, a row per warp at a
// time, and adds the value to each row's words. It needs 512 bytes per warp.
extern "C" __global__ void __launch_bounds__(256) relay(const __grid_constant__ Params p) {
  const uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32, warps = blockDim.x / 32;
  uint4* stage = reinterpret_cast<uint4*>(ptx::dynamic_shared()) + 32 * warp;
#if SHUNTER_HOPPER
  __shared__ uint64_t full[8];
  if (lane == 0) ptx::barrier_init(&full[warp], 2);
  __syncwarp();
  uint32_t parity = 0;
#endif
  for (uint32_t row = blockIdx.x * warps + warp; row < p.count; row += gridDim.x * warps) {
    const uint4* in = reinterpret_cast<const uint4*>(p.in) + 32 * row;
    uint4* out = reinterpret_cast<uint4*>(p.out) + 32 * row;
#if SHUNTER_HOPPER
    if (lane == 0) {
      ptx::bulk_wait_read<0>();
      ptx::bulk_load(stage, in, 256, &full[warp]);
      ptx::bulk_load_once(stage + 16, in + 16, 256, &full[warp]);
    }
    ptx::barrier_wait(&full[warp], parity);
    parity ^= 1;
#else
    stage[lane] = ptx::load16(in + lane);
#endif
    const uint4 v = stage[lane];
    stage[lane] = make_uint4(v.x + p.value, v.y + p.value, v.z + p.value, v.w + p.value);
#if SHUNTER_HOPPER
    ptx::fence_async_shared();
    __syncwarp();
    if (lane == 0) {
      ptx::bulk_store(out, stage, 256);
      ptx::bulk_store_once(out + 16, stage + 16, 256);
      ptx::bulk_commit();
    }
#else
    out[lane] = stage[lane];
#endif
  }
#if SHUNTER_HOPPER
  ptx::bulk_wait<0>();
  ptx::fence_async();
#endif
}
