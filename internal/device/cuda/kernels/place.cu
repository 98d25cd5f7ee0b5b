// Turns experts' ids into seats, with a thread per choice. It is the twin of placement.Place.
#include "address.cuh"

namespace shunter {

SHUNTER_INLINE int follow(const Fork* forks, const Fork head, uint32_t point) {
  if (head.span == 0) return head.target;
  int low = head.target, high = head.target + head.span;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (forks[middle].span < point) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return forks[low].target;
}

extern "C" __global__ void __launch_bounds__(kPlaceWarps* kLanes, 1) shunter_place(const __grid_constant__ Placing p) {
  const uint32_t choice = blockIdx.x * blockDim.x + threadIdx.x, token = choice / p.top_k;
  ptx::await_predecessor();
  ptx::release_successor();
  if (token >= uint32_t(p.tokens)) return;
  int64_t id = p.ids[choice];
  if (uint64_t(id) < uint64_t(p.experts)) {
    id = follow(p.forks, p.forks[id], uint32_t(p.rank) * kRankStep + token * kTokenStep + uint32_t(id) * kExpertStep);
  } else if (uint64_t(id) < uint64_t(p.seats)) {
    id += kStrayID;
  }
  p.out[choice] = id;
}

}  // namespace shunter
