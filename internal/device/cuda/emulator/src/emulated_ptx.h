// The CPU's version of each instruction in kernels/ptx.cuh, which holds the contracts.
#pragma once

#include "builtins.h"

namespace shunter::ptx {

using emulator::dynamic_shared;
using emulator::now_ns;
using emulator::Site;

inline uint32_t load_acquire(const uint32_t* word, Site site = {}) {
  emulator::check_global(word, 4, 4, site);
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

inline void store_release(uint32_t* word, uint32_t value, Site site = {}) {
  emulator::check_global(word, 4, 4, site);
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

inline uint32_t load_relaxed(const uint32_t* word, Site site = {}) { return load_acquire(word, site); }
inline void store_relaxed(uint32_t* word, uint32_t value, Site site = {}) { store_release(word, value, site); }
inline void store_release_device(uint32_t* word, uint32_t value, Site site = {}) { store_release(word, value, site); }
inline void fence_system() { __threadfence(); }
inline void fence_device() { __threadfence(); }
inline void fence_async() {}
inline uint32_t count_in(uint32_t* counter) { return atomicAdd(counter, 1); }
inline void prefetch(const void*) {}
inline void prefetch_near(const void*) {}
inline void bulk_prefetch(const void* gmem, uint32_t bytes, Site site = {}) { emulator::check_global(gmem, bytes, 16, site); }
inline void pause() { emulator::yield(); }
inline void doze() { emulator::yield(); }
inline void await_predecessor() { emulator::await_predecessor(); }
inline void release_successor() {}

inline uint4 load16(const void* gmem, Site site = {}) {
  emulator::check_global(gmem, 16, 16, site);
  return *static_cast<const uint4*>(gmem);
}

inline uint32_t pack_bf16(float lo, float hi) {
  const auto narrow = [](float value) -> uint32_t {
    const uint32_t bits = __float_as_uint(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return narrow(lo) | narrow(hi) << 16;
}

inline uint32_t pack_fp16(float lo, float hi) {
  const auto narrow = [](float value) -> uint32_t {
    if (value != value) return 0x7FFF;
    const float magnitude = fminf(fabsf(value), 65536);
    const int exponent = magnitude < 0x1p-14f ? -14 : ilogbf(magnitude);
    return (signbit(value) ? 0x8000 : 0) | ((exponent + 14) * 1024 + int(rintf(ldexpf(magnitude, 10 - exponent))));
  };
  return narrow(lo) | narrow(hi) << 16;
}

inline float widen_fp16(uint16_t bits) {
  const uint32_t moved = uint32_t(bits & 0x8000) << 16 | uint32_t(bits & 0x7FFF) << 13;
  return (bits & 0x7C00) == 0x7C00 ? __uint_as_float(moved | 0x7F800000) : __uint_as_float(moved) * 0x1p112f;
}

#if SHUNTER_HOPPER

// This shares no method with Ampere's twin, so that each checks the other.
inline uint16_t pack_e4m3(float lo, float hi) {
  const auto narrow = [](float value) -> int {
    if (value != value) return 0x7F;
    const float magnitude = fminf(fabsf(value), 448);
    const int exponent = magnitude < 0x1p-6f ? -6 : ilogbf(magnitude);
    return (signbit(value) ? 0x80 : 0) | ((exponent + 6) * 8 + int(rintf(ldexpf(magnitude, 3 - exponent))));
  };
  return narrow(lo) | narrow(hi) << 8;
}

using emulator::bulk_commit;

inline void fence_async_shared() {}
inline void barrier_init(uint64_t* bar, uint32_t count, Site site = {}) { emulator::init_barrier(bar, count, site); }
inline void barrier_wait(uint64_t* bar, uint32_t parity, Site site = {}) { emulator::wait_barrier(bar, parity, site); }

inline void bulk_load(void* smem, const void* gmem, uint32_t bytes, uint64_t* bar, Site site = {}) {
  emulator::start_load(smem, gmem, bytes, bar, site);
}

inline void bulk_load_once(void* smem, const void* gmem, uint32_t bytes, uint64_t* bar, Site site = {}) {
  emulator::start_load(smem, gmem, bytes, bar, site);
}

inline void bulk_store(void* gmem, const void* smem, uint32_t bytes, Site site = {}) {
  emulator::start_store(gmem, smem, bytes, site);
}

inline void bulk_store_once(void* gmem, const void* smem, uint32_t bytes, Site site = {}) {
  emulator::start_store(gmem, smem, bytes, site);
}

template <int N>
void bulk_wait_read() { emulator::wait_stores(N, true); }

template <int N>
void bulk_wait() { emulator::wait_stores(N, false); }

#endif  // SHUNTER_HOPPER

}  // namespace shunter::ptx
