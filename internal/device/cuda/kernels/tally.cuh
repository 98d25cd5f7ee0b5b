// Turning the counts of all sources into this rank's bases and starts: the twin
// of tally.go in package plan. A whole block calls each function.
#pragma once

#include "address.cuh"

namespace shunter {

SHUNTER_INLINE long long extent(const Params& p, int rows) {
  const Terms& terms = terms_of(p);
  if (terms.expert_stride) return terms.expert_stride;
  return (long long)((uint32_t(rows) + terms.align - 1) / terms.align) * terms.align;
}

// tallied tells whether this rank needs its place among a member's experts.
SHUNTER_INLINE bool tallied(const Params& p, int rank) {
  return rank == p.group.rank || (!has(p, kSumRanks) && node_of(p, rank) == p.group.node);
}

// scan_sources adds up a bucket over all sources, and returns the total. Each
// source's share of earlier ones goes to bases, stride words apart, if not null.
SHUNTER_INLINE int scan_sources(const Params& p, char* const* boxes, int bucket, int32_t* bases, int stride) {
  constexpr int kBatch = 8;
  int total = 0;
  for (int first = 0; first < p.group.ranks; first += kBatch) {
    int counts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; i++) counts[i] = first + i < p.group.ranks ? at<int32_t>(boxes[first + i], 4 * bucket) : 0;
#pragma unroll
    for (int i = 0; i < kBatch; i++) {
      if (bases && first + i < p.group.ranks) bases[(first + i) * stride] = total;
      if (first + i == p.group.rank) p.call.plan.mine[bucket] = total;
      total += counts[i];
    }
  }
  return total;
}

// scan_lanes is for one warp. Lanes ascend with the links that they belong to.
SHUNTER_INLINE int scan_lanes(const Params& p, char* const* boxes) {
  int total = 0;
  for (int first = 0; first < p.group.link_count; first += kLanes) {
    const Link link = first + lane_id() < p.group.link_count ? p.group.links[first + lane_id()] : Link{0, 0, -1, -1};
    const int count = link.lane >= 0 ? at<int32_t>(boxes[link.rank], 4 * node_bucket(p, p.group.node)) : 0;
    const int through = total + running_sum(count);
    if (link.lane >= 0) p.call.plan.lane_bases[link.lane] = through - count;
    total = from_lane(through, kLanes - 1);
  }
  if (lane_id() == 0) p.call.plan.lane_bases[p.group.lane_count] = total;
  return total;
}

// scan_experts is for one warp, and returns the rows that a rank's experts span.
SHUNTER_INLINE long long scan_experts(const Params& p, int rank) {
  const Plan& plan = p.call.plan;
  const int experts = terms_of(p).experts, end = first_of(rank + 1, p.group.ranks, experts);
  long long rows = 0;
  for (int first = first_of(rank, p.group.ranks, experts); first < end; first += kLanes) {
    const int expert = first + lane_id();
    const int mine = expert < end ? plan.mine[expert] : 0;
    const long long own = expert < end ? extent(p, plan.totals[expert]) : 0, through = rows + running_sum(own);
    if (expert < end) plan.mine[expert] = int(mine + through - own);
    if (expert < end && rank == p.group.rank) plan.starts[expert - plan.first_expert] = int(through - own);
    rows = from_lane(through, kLanes - 1);
  }
  return rows;
}

// tally fills the plan, and all of the summary, in shared memory, but its tokens.
SHUNTER_INLINE void tally(const Params& p, char* const* boxes, Summary& summary) {
  const Plan& plan = p.call.plan;
  const int experts = terms_of(p).experts;
  for (int column = threadIdx.x; column < experts + p.group.node_size; column += blockDim.x) {
    if (column < experts) {
      const int owner = owner_of(column, p.group.ranks, experts);
      int32_t* bases = owner == p.group.rank ? plan.expert_bases + (column - plan.first_expert) : nullptr;
      if (tallied(p, owner)) plan.totals[column] = scan_sources(p, boxes, column, bases, plan.local_experts);
      continue;
    }
    const int rank = member(p, column - experts);
    const int total = scan_sources(p, boxes, rank_bucket(p, rank), rank == p.group.rank ? plan.bases : nullptr, 1);
    if (rank == p.group.rank) summary.rows = summary.arrivals = plan.bases[p.group.ranks] = total;
  }
  if (warp_id() == warp_count() - 1) {
    const int relayed = scan_lanes(p, boxes);
    if (lane_id() == 0) summary.relayed = relayed;
  }
  __syncthreads();
  for (int local = warp_id(); local < p.group.node_size; local += warp_count()) {
    const int rank = member(p, local);
    if (!tallied(p, rank)) continue;
    const long long rows = scan_experts(p, rank);
    if (rank == p.group.rank && has(p, kByExpert) && lane_id() == 0) summary.rows = rows;
  }
  __syncthreads();
}

// publish writes the outputs that follow from the counts, or else as if nothing had arrived.
SHUNTER_INLINE void publish(const Params& p, bool arrived) {
  const Plan& plan = p.call.plan;
  const Tallies& out = p.call.tallies;
  const int ranks = p.group.ranks, local = plan.local_experts;
  for (int expert = threadIdx.x; expert < local; expert += blockDim.x) {
    const int total = arrived ? plan.totals[plan.first_expert + expert] : 0;
    if (out.counts) out.counts[expert] = total;
    if (out.running) atomicAdd(&out.running[expert], total);
    if (out.expert_ends) out.expert_ends[expert] = arrived ? plan.starts[expert] + int(has(p, kByExpert) ? total : extent(p, total)) : 0;
  }
  for (int i = threadIdx.x; i < local * ranks && out.spans; i += blockDim.x) {
    const int source = i / local, expert = i % local;
    const int first = arrived ? plan.expert_bases[i] : 0;
    const int end = !arrived ? 0 : source + 1 < ranks ? plan.expert_bases[i + local] : plan.totals[plan.first_expert + expert];
    out.spans[expert * ranks + source] = int64_t(first) << 32 | (end - first);
  }
  for (int source = threadIdx.x; source < ranks && out.source_ends; source += blockDim.x) {
    out.source_ends[source * out.source_stride] = arrived ? plan.bases[source + 1] : 0;
  }
}

}  // namespace shunter
