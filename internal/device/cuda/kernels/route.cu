// The route step: one kernel for a plan that one block can make, and otherwise two.
#include "router.cuh"
#include "step.cuh"

namespace shunter {

SHUNTER_INLINE int32_t* scratch_of(const Params& p, int block) { return p.call.plan.scratch + block * (p.call.plan.buckets + 1); }

// note_strays notes the block's tokens that their routing map sends to a rank with none of their experts.
SHUNTER_INLINE void note_strays(const Params& p, Faults& faults) {
  const Range tokens = tokens_of(p, blockIdx.x * p.tiling.route_warps, p.tiling.route_warps);
  const int ranks = p.group.ranks, top_k = signature_of(p).top_k, experts = signature_of(p).experts;
  for (int i = tokens.first * ranks + threadIdx.x; i < tokens.end * ranks; i += blockDim.x) {
    if (!p.call.routing_map[i]) continue;
    const int token = i / ranks, first = first_of(i % ranks, ranks, experts), end = first_of(i % ranks + 1, ranks, experts);
    bool found = false;
    for (int choice = 0; choice < top_k; choice++) {
      const int64_t id = p.call.ids[token * top_k + choice];
      found |= first <= id && id < end;
    }
    if (!found) atomicMin(&faults.bad_id, kStray + token);
  }
}

SHUNTER_KERNEL(route, kRouteWarps* kLanes) {
  __shared__ Faults faults;
  prepare_route(p, faults, p.tiling.route_warps);
  begin_move(p);
  if (p.call.routing_map && !has(p, kByRoutingMap)) note_strays(p, faults);
  const bool alone = gridDim.x == 1;
  int32_t* scratch = scratch_of(p, blockIdx.x);
  route_block(
      p, faults, [&](int bucket, int count) { alone ? faults.total(p, bucket, count) : scratch[bucket] = count; },
      [&](const Routed& it) { alone ? list_packed(p, it) : void(); });
  ptx::release_successor();
  if (alone) faults.write_head(p);
  if (!alone && threadIdx.x == 0) scratch[p.call.plan.buckets] = faults.bad_id;
  stamp_route(p, false);
}

// route_join adds the counts of earlier blocks. It has as many blocks as route.
SHUNTER_KERNEL(route_join, kRouteWarps* kLanes) {
  begin_move(p);
  __shared__ Faults faults;
  int32_t* earlier = reinterpret_cast<int32_t*>(ptx::dynamic_shared());
  const int buckets = p.call.plan.buckets, block = blockIdx.x, warps = p.tiling.route_warps;
  const bool last = blockIdx.x == gridDim.x - 1;
  if (threadIdx.x == 0) faults.reset();
  __syncthreads();
  for (int bucket = threadIdx.x; bucket < buckets; bucket += blockDim.x) {
    int total = 0;
#pragma unroll 16
    for (int before = 0; before < block; before++) total += scratch_of(p, before)[bucket];
    earlier[bucket] = total;
    if (last) faults.total(p, bucket, total + scratch_of(p, block)[bucket]);
  }
  if (last && threadIdx.x < gridDim.x) atomicMin(&faults.bad_id, scratch_of(p, threadIdx.x)[buckets]);
  __syncthreads();
  ptx::release_successor();
  if (last) faults.write_head(p);
  renumber(p, tokens_of(p, block * warps, warps), earlier, threadIdx.x, blockDim.x, [&](const Routed& it) { list_packed(p, it); });
  stamp_route(p, true);
}

}  // namespace shunter
