// Kernels with one mistake each, which the emulator must report.
#include "../../kernels/ptx.cuh"

namespace ptx = shunter::ptx;

struct Params {
  uint32_t* words;  // There are 64.
};

#define KERNEL(name) extern "C" __global__ void __launch_bounds__(64) name(const __grid_constant__ Params p)

KERNEL(split_block) {
  if (threadIdx.x < 32) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}

KERNEL(split_warp) {
  if (threadIdx.x % 2) __ballot_sync(~0u, 1);
  __syncwarp();
}

KERNEL(deadlock) {
  if (threadIdx.x == 0) __syncwarp();
  __syncthreads();
}

KERNEL(partial_mask) { __syncwarp(1); }
KERNEL(overrun) { p.words[threadIdx.x + 1] = 0; }
KERNEL(misaligned) { *reinterpret_cast<uint4*>(p.words + 1) = make_uint4(0, 0, 0, 0); }
KERNEL(misaligned_load16) { ptx::load16(p.words + 2); }

KERNEL(shared_index) {
  __shared__ uint32_t few[8];
  few[threadIdx.x] = 0;
}

// This is not reported, but reads poison.
KERNEL(uninitialized) {
  __shared__ volatile uint32_t word;
  p.words[1] = word;
  p.words[2] = *reinterpret_cast<uint32_t*>(ptx::dynamic_shared());
}

#if SHUNTER_HOPPER

__device__ uint64_t* new_barrier() {
  __shared__ uint64_t bar;
  if (threadIdx.x == 0) ptx::barrier_init(&bar, 1);
  __syncthreads();
  return &bar;
}

KERNEL(odd_size) { ptx::bulk_load(ptx::dynamic_shared(), p.words, 24, new_barrier()); }
KERNEL(past_shared) { ptx::bulk_store(p.words, ptx::dynamic_shared() + 16, 128); }
KERNEL(past_global) { ptx::bulk_store(p.words + 60, ptx::dynamic_shared(), 32); }
KERNEL(no_load) { ptx::barrier_wait(new_barrier(), 0); }

KERNEL(load_not_awaited) {
  uint64_t* bar = new_barrier();
  if (threadIdx.x == 0) ptx::bulk_load(ptx::dynamic_shared(), p.words, 16, bar);
}

KERNEL(store_not_committed) {
  ptx::bulk_store(p.words, ptx::dynamic_shared(), 16);
  ptx::bulk_wait<0>();
}

KERNEL(source_reused) {
  ptx::bulk_store(p.words, ptx::dynamic_shared(), 16);
  ptx::bulk_commit();
  ptx::bulk_wait_read<1>();
  ptx::dynamic_shared()[0]++;
  ptx::bulk_wait<0>();
}

#endif
