// The route step: one kernel for a plan that one block can make, and otherwise two.
#include "router.cuh"
#include "step.cuh"

namespace shunter {

SHUNTER_INLINE int32_t* scratch_of(const Params& p, int block) { return p.call.plan.scratch + block * (p.call.plan.buckets + 1); }

SHUNTER_KERNEL(route, kRouteWarps* kLanes) {
  __shared__ Faults faults;
  prepare_route(p, faults, p.grain.route_warps);
  begin_move(p);
  const bool alone = gridDim.x == 1;
  int32_t* scratch = scratch_of(p, blockIdx.x);
  route_block(
      p, faults, [&](int bucket, int count) { alone ? faults.total(p, bucket, count) : scratch[bucket] = count; },
      [&](const Routed& it) { alone ? list_packed(p, it) : void(); });
  if (alone) faults.write_head(p);
  if (!alone && threadIdx.x == 0) scratch[p.call.plan.buckets] = faults.bad_id;
  stamp_route(p, false);
}

// route_join adds the counts of earlier blocks. It has as many blocks as route.
SHUNTER_KERNEL(route_join, kRouteWarps* kLanes) {
  begin_move(p);
  __shared__ Faults faults;
  int32_t* earlier = reinterpret_cast<int32_t*>(ptx::dynamic_shared());
  const int buckets = p.call.plan.buckets, block = blockIdx.x, warps = p.grain.route_warps;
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
  if (last) faults.write_head(p);
  renumber(p, tokens_of(p, block * warps, warps), earlier, threadIdx.x, blockDim.x, [&](const Routed& it) { list_packed(p, it); });
  stamp_route(p, true);
}

}  // namespace shunter
