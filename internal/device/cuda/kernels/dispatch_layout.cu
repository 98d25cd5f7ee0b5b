// The dispatch layout: counts where ids lead, in one block. It is the twin of plan.DispatchLayout.
#include "address.cuh"

namespace shunter {

// first_time sets a bit of a small set, and tells whether it was clear.
SHUNTER_INLINE bool first_time(uint32_t* set, int bit) {
  const uint32_t before = set[bit / 32];
  set[bit / 32] = before | 1u << bit % 32;
  return set[bit / 32] != before;
}

extern "C" __global__ void __launch_bounds__(kRouteWarps* kLanes, 1) shunter_dispatch_layout(const __grid_constant__ DispatchLayout s) {
  const int group_ranks = s.group_ranks, groups = (s.ranks + group_ranks - 1) / group_ranks;
  int32_t* experts = reinterpret_cast<int32_t*>(ptx::dynamic_shared());
  int32_t *ranks = experts + s.experts, *by_group = ranks + s.ranks;
  for (int i = threadIdx.x; i < s.experts + s.ranks + groups; i += blockDim.x) experts[i] = 0;
  __syncthreads();
  for (int token = threadIdx.x; token < s.tokens; token += blockDim.x) {
    uint32_t reached[kMaxRanks / 32], reached_groups[kMaxRanks / 32];
    for (int i = 0; i * 32 < s.ranks; i++) reached[i] = reached_groups[i] = 0;
    for (int choice = 0; choice < s.top_k; choice++) {
      const int64_t id = s.ids[token * s.top_k + choice];
      if (id < 0 || id >= s.experts) continue;
      atomicAdd(&experts[id], 1);
      const int rank = owner_of(id, s.ranks, s.experts);
      if (first_time(reached, rank)) atomicAdd(&ranks[rank], 1);
      if (s.group_counts && first_time(reached_groups, rank / group_ranks)) atomicAdd(&by_group[rank / group_ranks], 1);
    }
    for (int rank = 0; rank < s.ranks; rank++) s.routing_map[token * s.ranks + rank] = reached[rank / 32] >> rank % 32 & 1;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < s.experts; i += blockDim.x) s.expert_counts[i] = experts[i];
  for (int i = threadIdx.x; i < s.ranks; i += blockDim.x) s.rank_counts[i] = ranks[i];
  for (int i = threadIdx.x; i < groups && s.group_counts; i += blockDim.x) s.group_counts[i] = by_group[i];
}

}  // namespace shunter
