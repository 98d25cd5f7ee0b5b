// All inline PTX is in this file.
//
// The emulator (../emulator) compiles the kernels for the CPU and supplies its
// own version of each instruction here. It needs no macro, only that a kernel
// is declared as
//
//   extern "C" __global__ void __launch_bounds__(..) name(const __grid_constant__ Params p)
//
// outside any namespace but shunter, and that every spin loop calls pause().
#pragma once

#include <stdint.h>

#ifndef SHUNTER_HOPPER
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define SHUNTER_HOPPER 1
#else
#define SHUNTER_HOPPER 0
#endif
#endif

#ifdef SHUNTER_EMULATOR
#include <emulated_ptx.h>
#else

namespace shunter::ptx {

// Words that other GPUs, the host or a NIC read or write. They must be in
// global memory, which includes pinned host memory.

__device__ __forceinline__ uint32_t load_acquire(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

__device__ __forceinline__ uint32_t load_relaxed(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

__device__ __forceinline__ void store_release(uint32_t* word, uint32_t value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

// store_release_device is for a word that only this GPU reads.
__device__ __forceinline__ void store_release_device(uint32_t* word, uint32_t value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

__device__ __forceinline__ void store_relaxed(uint32_t* word, uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

__device__ __forceinline__ void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

__device__ __forceinline__ void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// count_in returns a counter's value and adds one. It releases this block's earlier
// stores, and acquires those of earlier callers.
__device__ __forceinline__ uint32_t count_in(uint32_t* counter) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
  return before;
}

// now_ns reads a clock that all SMs share. Only differences have a meaning.
__device__ __forceinline__ uint64_t now_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// pause belongs in every spin loop: it lets other threads run.
__device__ __forceinline__ void pause() { asm volatile("nanosleep.u32 20;" ::: "memory"); }

// doze is pause for a loop in which many warps watch the same words.
__device__ __forceinline__ void doze() { asm volatile("nanosleep.u32 500;" ::: "memory"); }

// load16 reads 16 aligned bytes of global memory that will not be read again.
// It is coherent, so it may read what a peer wrote before a signal.
__device__ __forceinline__ uint4 load16(const void* gmem) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(gmem)
               : "memory");
  return v;
}

// prefetch asks for the line at an address to be brought into the L2 cache. It
// is only a hint, so it may come before the line is written.
__device__ __forceinline__ void prefetch(const void* gmem) { asm volatile("prefetch.global.L2 [%0];" ::"l"(gmem)); }

// prefetch_near asks for it in the L1 cache too, so the line must be final.
__device__ __forceinline__ void prefetch_near(const void* gmem) { asm volatile("prefetch.global.L1 [%0];" ::"l"(gmem) : "memory"); }

// pack_bf16 rounds two values to nearest even. Any NaN gives 0x7FFF.
__device__ __forceinline__ uint32_t pack_bf16(float lo, float hi) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(hi), "f"(lo));
  return pair;
}

// pack_fp16 does the same for FP16, whose denormals it keeps.
__device__ __forceinline__ uint32_t pack_fp16(float lo, float hi) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(hi), "f"(lo));
  return pair;
}

__device__ __forceinline__ float widen_fp16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// dynamic_shared returns the launch's shared memory, aligned to 128 bytes.
__device__ __forceinline__ unsigned char* dynamic_shared() {
  extern __shared__ __align__(128) unsigned char shunter_dynamic_shared[];
  return shunter_dynamic_shared;
}

// await_predecessor waits until the kernel before this one in the stream has
// ended and its writes are visible. A kernel that is launched as a dependent
// must call it before it touches global memory. Otherwise it returns at once.
__device__ __forceinline__ void await_predecessor() {
#if SHUNTER_HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// release_successor lets a dependent kernel start once every block has called
// it or ended. It publishes no writes.
__device__ __forceinline__ void release_successor() {
#if SHUNTER_HOPPER
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// fence_async orders this thread's plain accesses to any memory with bulk copies.
__device__ __forceinline__ void fence_async() {
#if SHUNTER_HOPPER
  asm volatile("fence.proxy.async;" ::: "memory");
#endif
}

#if SHUNTER_HOPPER

// pack_e4m3 rounds two values to nearest even. Anything beyond 448, infinity
// included, gives 448 with its sign. Any NaN gives 0x7F.
__device__ __forceinline__ uint16_t pack_e4m3(float lo, float hi) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(hi), "f"(lo));
  return pair;
}

namespace detail {

__device__ __forceinline__ uint32_t shared_address(const void* smem) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(smem));
}

__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void arrive_expecting(uint64_t* bar, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(bar)), "r"(bytes)
               : "memory");
}

}  // namespace detail

// fence_async_shared orders this thread's plain accesses to shared memory with
// bulk copies. Writers call it before a bulk store reads their bytes, and
// readers before they free a buffer for the next bulk load.
__device__ __forceinline__ void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// barrier_init prepares a barrier in shared memory whose phases each end after
// count bulk loads. Other threads may use it after they synchronize with this one.
__device__ __forceinline__ void barrier_init(uint64_t* bar, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(detail::shared_address(bar)), "r"(count) : "memory");
  fence_async_shared();
}

// barrier_wait waits for the end of the phase with the given parity: 0 for a
// barrier's first phase, 1 for its second, and so on in turn.
__device__ __forceinline__ void barrier_wait(uint64_t* bar, uint32_t parity) {
  uint32_t done;
  do {
    asm volatile(
        "{\n\t.reg .pred p;\n\t"
        "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n\t"
        "selp.u32 %0, 1, 0, p;\n\t}"
        : "=r"(done)
        : "r"(detail::shared_address(bar)), "r"(parity)
        : "memory");
  } while (!done);
}

// In bulk copies both addresses and the size are multiples of 16 bytes. The
// _once forms tell the L2 cache to evict these bytes first.

// bulk_load arrives at bar and starts a copy, which holds the phase open until it lands.
__device__ __forceinline__ void bulk_load(void* smem, const void* gmem, uint32_t bytes, uint64_t* bar) {
  detail::arrive_expecting(bar, bytes);
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(detail::shared_address(smem)), "l"(gmem), "r"(bytes), "r"(detail::shared_address(bar))
               : "memory");
}

__device__ __forceinline__ void bulk_load_once(void* smem, const void* gmem, uint32_t bytes, uint64_t* bar) {
  detail::arrive_expecting(bar, bytes);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(detail::shared_address(smem)), "l"(gmem), "r"(bytes), "r"(detail::shared_address(bar)),
        "l"(detail::evict_first())
      : "memory");
}

// bulk_prefetch is prefetch for a range.
__device__ __forceinline__ void bulk_prefetch(const void* gmem, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(gmem), "r"(bytes));
}

// bulk_store starts a copy, which joins this thread's next committed group.
__device__ __forceinline__ void bulk_store(void* gmem, const void* smem, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               :
               : "l"(gmem), "r"(detail::shared_address(smem)), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void bulk_store_once(void* gmem, const void* smem, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;"
               :
               : "l"(gmem), "r"(detail::shared_address(smem)), "r"(bytes), "l"(detail::evict_first())
               : "memory");
}

// bulk_commit closes this thread's group of stores, even an empty one.
__device__ __forceinline__ void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// bulk_wait_read waits until all but this thread's last N groups have read
// their shared memory. Their bytes may not have landed yet.
template <int N>
__device__ __forceinline__ void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(N) : "memory");
}

// bulk_wait waits until all but this thread's last N groups have landed. A
// thread that stored calls bulk_wait<0> before it signals, and at least
// bulk_wait_read<0> before it ends.
template <int N>
__device__ __forceinline__ void bulk_wait() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(N) : "memory");
}

#endif  // SHUNTER_HOPPER

}  // namespace shunter::ptx

#endif  // SHUNTER_EMULATOR

#if !SHUNTER_HOPPER

namespace shunter::ptx {

namespace detail {

__device__ __forceinline__ uint32_t to_e4m3(float value) {
  const uint32_t bits = __float_as_uint(value);
  const uint32_t sign = bits >> 24 & 0x80, magnitude = bits & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return 0x7F;
  if (magnitude >= 0x43E00000) return sign | 0x7E;  // This is 448 or more.
  if (magnitude < 0x3C800000) {
    // Below 2^-6 the step is 2^-9. So is that of a float near 2^14, so the sum rounds for us.
    return sign | (__float_as_uint(__fadd_rn(__uint_as_float(magnitude), 16384.0f)) & 0xF);
  }
  const uint32_t rounded = (magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20;
  return sign | (rounded - ((127 - 7) << 3));
}

}  // namespace detail

// pack_e4m3 gives the same bits as Hopper's instruction, which Ampere lacks.
__device__ __forceinline__ uint16_t pack_e4m3(float lo, float hi) {
  return static_cast<uint16_t>(detail::to_e4m3(lo) | detail::to_e4m3(hi) << 8);
}

}  // namespace shunter::ptx

#endif  // !SHUNTER_HOPPER
