// The part of CUDA C++ that the kernels use, for a host compiler.
#pragma once

#include <math.h>
#include <string.h>

#include <type_traits>

#include "runtime.h"

// The build finds kernels by this attribute in the preprocessed source.
#define __global__ __attribute__((annotate_kernel))
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// An OS thread runs one block at a time.
#define __shared__ thread_local

#define threadIdx (::emulator::place()->thread)
#define blockIdx (::emulator::place()->block)
#define blockDim (::emulator::place()->threads)
#define gridDim (::emulator::place()->blocks)

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(8) int2 { int x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline int2 make_int2(int x, int y) { return {x, y}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline int4 make_int4(int x, int y, int z, int w) { return {x, y, z, w}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

inline float __uint_as_float(unsigned v) { return __builtin_bit_cast(float, v); }
inline float __int_as_float(int v) { return __builtin_bit_cast(float, v); }
inline unsigned __float_as_uint(float v) { return __builtin_bit_cast(unsigned, v); }
inline int __float_as_int(float v) { return __builtin_bit_cast(int, v); }
inline float __fmaf_rn(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fdiv_rn(float a, float b) { return a / b; }

inline int __popc(unsigned v) { return __builtin_popcount(v); }
inline int __popcll(unsigned long long v) { return __builtin_popcountll(v); }
inline int __ffs(int v) { return __builtin_ffs(v); }
inline int __ffsll(long long v) { return __builtin_ffsll(v); }
inline int __clz(int v) { return v ? __builtin_clz(v) : 32; }
inline int __clzll(long long v) { return v ? __builtin_clzll(v) : 64; }

// As on a GPU, a NaN loses to any number.
template <class A, class B, class T = decltype(A() + B())>
T min(A a, B b) { return a != a || T(b) < T(a) ? T(b) : T(a); }
template <class A, class B, class T = decltype(A() + B())>
T max(A a, B b) { return a != a || T(b) > T(a) ? T(b) : T(a); }

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __threadfence(); }
inline void __threadfence_block() { __threadfence(); }

namespace emulator {

template <class T, class F>
T update(T* word, F next) {
  T old = *static_cast<volatile T*>(word), value;
  do value = next(old);
  while (!__atomic_compare_exchange(word, &old, &value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
  return old;
}

template <class T>
const Lanes& gather(const char* name, uint32_t mask, T value, Site site) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  return sync_warp(name, mask, bits, site);
}

template <class T>
T value_of(const Lanes& lanes, unsigned lane) {
  T value;
  memcpy(&value, &lanes.value[lane], sizeof value);
  return value;
}

// lanes_with returns the live lanes that brought the given bits.
inline uint32_t lanes_with(const Lanes& lanes, uint64_t bits) {
  uint32_t set = 0;
  for (unsigned i = 0; i < 32; i++) set |= uint32_t(lanes.value[i] == bits) << i;
  return set & lanes.live;
}

inline unsigned lane() { return threadIdx.x % 32; }

template <class T, class F>
T reduce(const char* name, uint32_t mask, T value, Site site, F fold) {
  const Lanes& lanes = gather(name, mask, value, site);
  for (uint32_t others = lanes.live & ~(1u << lane()); others; others &= others - 1) {
    value = fold(value, value_of<T>(lanes, __builtin_ctz(others)));
  }
  return value;
}

template <class P>
constexpr size_t param_bytes(void (*)(P)) { return sizeof(P); }

template <class P>
void run(void (*kernel)(P), const void* params) { kernel(*static_cast<const P*>(params)); }

}  // namespace emulator

#define EMULATOR_EXPORT(name)                                                                  \
  extern "C" __attribute__((visibility("default"))) const emulator::Kernel emulated_##name = { \
      [](const void* params) { emulator::run(name, params); }, emulator::param_bytes(name)};

// The driver calls this to make the C library allocate a thread's static shared memory.
extern "C" __attribute__((visibility("default"))) void* emulator_touch_shared() {
  __shared__ char anchor;
  return &anchor;
}

#define EMULATOR_ATOMIC(name, next)                            \
  template <class T>                                           \
  T name(T* word, std::type_identity_t<T> v) {                 \
    return emulator::update(word, [=](T old) -> T { return next; }); \
  }
EMULATOR_ATOMIC(atomicAdd, old + v)
EMULATOR_ATOMIC(atomicSub, old - v)
EMULATOR_ATOMIC(atomicMin, min(old, v))
EMULATOR_ATOMIC(atomicMax, max(old, v))
EMULATOR_ATOMIC(atomicOr, old | v)
EMULATOR_ATOMIC(atomicAnd, old & v)
EMULATOR_ATOMIC(atomicExch, v)
EMULATOR_ATOMIC(atomicInc, old >= v ? 0 : old + 1)

template <class T>
T atomicCAS(T* word, std::type_identity_t<T> expected, std::type_identity_t<T> v) {
  return emulator::update(word, [=](T old) { return old == expected ? v : old; });
}

inline void __syncthreads(emulator::Site site = {}) { emulator::sync_block(false, site); }
inline int __syncthreads_count(int vote, emulator::Site site = {}) { return emulator::sync_block(vote, site); }
inline int __syncthreads_or(int vote, emulator::Site site = {}) { return emulator::sync_block(vote, site) != 0; }
inline int __syncthreads_and(int vote, emulator::Site site = {}) { return emulator::sync_block(!vote, site) == 0; }

inline void __syncwarp(unsigned mask = ~0u, emulator::Site site = {}) { emulator::sync_warp(__func__, mask, 0, site); }

// A shuffle stays within its group of width lanes, whose first lane is base.
#define EMULATOR_SHUFFLE(name, source)                                                   \
  template <class T>                                                                     \
  T name(unsigned mask, T value, unsigned n, unsigned width = 32, emulator::Site site = {}) { \
    const unsigned lane = emulator::lane(), base = lane & ~(width - 1);                  \
    return emulator::value_of<T>(emulator::gather(#name, mask, value, site), source);    \
  }
EMULATOR_SHUFFLE(__shfl_sync, base + n % width)
EMULATOR_SHUFFLE(__shfl_up_sync, lane >= base + n % 32 ? lane - n % 32 : lane)
EMULATOR_SHUFFLE(__shfl_down_sync, lane + n % 32 < base + width ? lane + n % 32 : lane)
EMULATOR_SHUFFLE(__shfl_xor_sync, (lane ^ n % 32) < base + width ? lane ^ n % 32 : lane)

inline unsigned __ballot_sync(unsigned mask, int vote, emulator::Site site = {}) {
  return emulator::lanes_with(emulator::sync_warp(__func__, mask, vote != 0, site), 1);
}
inline int __any_sync(unsigned mask, int vote, emulator::Site site = {}) {
  return emulator::lanes_with(emulator::sync_warp(__func__, mask, vote != 0, site), 1) != 0;
}
inline int __all_sync(unsigned mask, int vote, emulator::Site site = {}) {
  return emulator::lanes_with(emulator::sync_warp(__func__, mask, vote != 0, site), 0) == 0;
}

template <class T>
unsigned __match_any_sync(unsigned mask, T value, emulator::Site site = {}) {
  const emulator::Lanes& lanes = emulator::gather("__match_any_sync", mask, value, site);
  return emulator::lanes_with(lanes, lanes.value[emulator::lane()]);
}

#define EMULATOR_REDUCE(T, name, fold)                                                   \
  inline T name(unsigned mask, T value, emulator::Site site = {}) {                      \
    return emulator::reduce(#name, mask, value, site, [](T a, T b) { return T(fold); }); \
  }
EMULATOR_REDUCE(int, __reduce_add_sync, unsigned(a) + unsigned(b))
EMULATOR_REDUCE(int, __reduce_min_sync, min(a, b))
EMULATOR_REDUCE(int, __reduce_max_sync, max(a, b))
EMULATOR_REDUCE(unsigned, __reduce_add_sync, a + b)
EMULATOR_REDUCE(unsigned, __reduce_min_sync, min(a, b))
EMULATOR_REDUCE(unsigned, __reduce_max_sync, max(a, b))
EMULATOR_REDUCE(unsigned, __reduce_or_sync, a | b)
EMULATOR_REDUCE(unsigned, __reduce_and_sync, a & b)
