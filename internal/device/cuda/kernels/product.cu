// The kernel that stands in for the experts' matrix product in a benchmark. It only holds its SMs.
#include "layout.cuh"
#include "warp.cuh"

namespace shunter {

extern "C" __global__ void __launch_bounds__(kLanes, 1) shunter_product(const __grid_constant__ Product p) {
  if (threadIdx.x != 0) return;
  const uint64_t start = ptx::now_ns();
  for (int expert = 0; expert < p.experts; expert++) {
    while (int64_t(ptx::now_ns() - start) * p.experts < (expert + 1) * p.ns) ptx::pause();
    atomicAdd(p.signals + expert, 1u);
  }
}

}  // namespace shunter
