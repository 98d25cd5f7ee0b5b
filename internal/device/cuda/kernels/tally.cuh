// Turning the counts of all sources into this rank's bases and starts: the twin
// of tally.go in package plan. A whole block calls each function.
#pragma once

#include "address.cuh"
#include "record.cuh"

namespace shunter {

// extent returns the rows that an aligned expert spans.
SHUNTER_INLINE long long extent(const Params& p, int rows) {
  const Terms& terms = terms_of(p);
  return (long long)((uint32_t(rows) + terms.align - 1) / terms.align) * terms.align;
}

// tallied tells whether this rank needs its place among a member's experts.
SHUNTER_INLINE bool tallied(const Params& p, int rank) {
  return rank == p.group.rank || (!has(p, kSumRanks) && node_of(p, rank) == p.group.node);
}

// count_of reads a count in a source's box, which is null if it is not heard.
SHUNTER_INLINE int count_of(char* box, int bucket) { return box ? at<int32_t>(box, 4 * bucket) : 0; }

// scan_sources adds up a bucket over all sources, and returns the total, which stops
// just past the limit on rows. It gives
// visit each source with the count of those before it and its own.
template <class Visit>
SHUNTER_INLINE int scan_sources(const Params& p, char* const* boxes, int bucket, Visit visit) {
  constexpr int kBatch = 8;
  int total = 0;
  for (int first = 0; first < p.group.ranks; first += kBatch) {
    int counts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; i++) counts[i] = first + i < p.group.ranks ? count_of(boxes[first + i], bucket) : 0;
#pragma unroll
    for (int i = 0; i < kBatch; total = min(uint32_t(total) + counts[i++], uint32_t(kMaxRows) + 1)) {
      if (first + i < p.group.ranks) visit(first + i, total, counts[i]);
    }
  }
  return total;
}

// start_expert notes where one of this rank's experts begins.
SHUNTER_INLINE void start_expert(const Params& p, int local, int total, int start) {
  const Tallies& out = p.call.tallies;
  p.call.plan.starts[local] = start;
  if (out.counts) out.counts[local] = total;
  if (out.expert_ends) out.expert_ends[local] = start + int(has(p, kByExpert) ? total : extent(p, total));
}

SHUNTER_INLINE void tally_expert(const Params& p, uint32_t round, char* const* boxes, int expert) {
  const Plan& plan = p.call.plan;
  const Tallies& out = p.call.tallies;
  const int ranks = p.group.ranks, owner = owner_of(expert, ranks, terms_of(p).experts), stride = terms_of(p).expert_stride;
  if (!tallied(p, owner)) return;
  const int local = expert - first_of(owner, ranks, terms_of(p).experts);
  const bool own = owner == p.group.rank;
  const int total = plan.totals[expert] = scan_sources(p, boxes, expert, [&](int source, int before, int count) {
    if (source == p.group.rank) plan.mine[expert] = local * stride + before;
    if (own) plan.expert_bases[source * plan.local_experts + local] = before;
    if (own && out.spans) out.spans[local * ranks + source] = int64_t(before) << 32 | count;
  });
  if (own) note_load(p, round, local, total);
  if (!own || !stride) return;
  start_expert(p, local, total, local * stride);
  if (out.running) atomicAdd(&out.running[local], total);
}

// tally_rank returns the tokens that a rank of this node receives.
SHUNTER_INLINE int tally_rank(const Params& p, char* const* boxes, int rank) {
  const Tallies& out = p.call.tallies;
  const bool own = rank == p.group.rank;
  if (own) p.call.plan.bases[0] = 0;
  return scan_sources(p, boxes, rank_bucket(p, rank), [&](int source, int before, int count) {
    if (source == p.group.rank) p.call.plan.mine[rank_bucket(p, rank)] = before;
    if (own) p.call.plan.bases[source + 1] = before + count;
    if (own) note_received(p, source, count);
    if (own && out.source_ends) out.source_ends[source * out.source_stride] = before + count;
  });
}

// scan_lanes is for one warp. Lanes ascend with the links that they belong to.
SHUNTER_INLINE int scan_lanes(const Params& p, char* const* boxes) {
  const int links = link_count(p);
  int total = 0;
  for (int first = 0; first < links; first += kLanes) {
    const Link link = first + lane_id() < links ? p.group.links[first + lane_id()] : Link{0, 0, -1, -1};
    const int count = link.lane >= 0 ? count_of(boxes[link.rank], node_bucket(p, p.group.node)) : 0;
    const int through = total + running_sum(count);
    if (link.lane >= 0) p.call.plan.lane_bases[link.lane] = through - count;
    total = from_lane(through, kLanes - 1);
  }
  if (lane_id() == 0) p.call.plan.lane_bases[lane_count(p)] = total;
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
    const int total = expert < end ? plan.totals[expert] : 0;
    const long long own = extent(p, total), through = rows + running_sum(own);
    if (expert < end) plan.mine[expert] = int(mine + through - own);
    if (expert < end && rank == p.group.rank) start_expert(p, expert - plan.first_expert, total, int(through - own));
    rows = from_lane(through, kLanes - 1);
  }
  return rows;
}

// tally fills the plan, the outputs that follow from the counts, and all of the
// summary, in shared memory, but its tokens. It returns whether the output has room.
SHUNTER_INLINE bool tally(const Params& p, uint32_t round, char* const* boxes, Summary& summary) {
  const Plan& plan = p.call.plan;
  const int experts = terms_of(p).experts;
  for (int column = threadIdx.x; column < experts + p.group.node_size; column += blockDim.x) {
    if (column < experts) {
      tally_expert(p, round, boxes, column);
      continue;
    }
    const int rank = member(p, column - experts), total = tally_rank(p, boxes, rank);
    if (rank == p.group.rank) summary.rows = summary.arrivals = total;
  }
  if (warp_id() == warp_count() - 1) {
    const int relayed = scan_lanes(p, boxes);
    if (lane_id() == 0) summary.relayed = relayed;
  }
  // At a fixed stride every expert's start is known, and its rows fit.
  if (terms_of(p).expert_stride) return true;
  __syncthreads();
  for (int local = warp_id(); local < p.group.node_size; local += warp_count()) {
    const int rank = member(p, local);
    if (!tallied(p, rank)) continue;
    const long long rows = scan_experts(p, rank);
    if (rank == p.group.rank && has(p, kByExpert) && lane_id() == 0) summary.rows = rows;
  }
  __syncthreads();
  if (summary.rows > plan.max_rows) return false;
  for (int i = threadIdx.x; i < plan.local_experts && p.call.tallies.running; i += blockDim.x) {
    p.call.tallies.running[i] += plan.totals[plan.first_expert + i];
  }
  return true;
}

// retract writes the outputs that follow from the counts as if nothing had arrived.
SHUNTER_INLINE void retract(const Params& p) {
  const Tallies& out = p.call.tallies;
  const int ranks = p.group.ranks, local = p.call.plan.local_experts;
  for (int i = threadIdx.x; i < local && out.counts; i += blockDim.x) out.counts[i] = 0;
  for (int i = threadIdx.x; i < local && out.expert_ends; i += blockDim.x) out.expert_ends[i] = 0;
  for (int i = threadIdx.x; i < local * ranks && out.spans; i += blockDim.x) out.spans[i] = 0;
  for (int i = threadIdx.x; i < ranks && out.source_ends; i += blockDim.x) out.source_ends[i * out.source_stride] = 0;
}

}  // namespace shunter
