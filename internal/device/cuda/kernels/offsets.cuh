// Turning the counts of all sources into this rank's bases and starts: the twin
// of offsets.go in package plan. A whole block calls each function.
#pragma once

#include "address.cuh"

namespace shunter {

// extent returns the rows that an aligned expert spans.
SHUNTER_INLINE long long extent(const Params& p, int rows) {
  const Signature& signature = signature_of(p);
  return (long long)((uint32_t(rows) + signature.align - 1) / signature.align) * signature.align;
}

// needs_offsets tells whether this rank needs its place among a member's experts.
SHUNTER_INLINE bool needs_offsets(const Params& p, int rank) {
  return rank == p.group.rank || (!has(p, kSumRanks) && node_of(p, rank) == p.group.node);
}

// count_of reads a count in a source's staging buffer, which is null if it is excluded.
SHUNTER_INLINE uint32_t count_of(char* staging, int bucket) { return staging ? at<uint32_t>(staging, 4 * bucket) : 0; }

// add_rows stops just past the limit on rows.
SHUNTER_INLINE uint32_t add_rows(uint32_t a, uint32_t b) { return min(a + b, uint32_t(kMaxRows) + 1); }

// kept returns how many of an expert's rows the output has room for.
SHUNTER_INLINE int kept(const Params& p, int total, int start) {
  return opts(p, kTruncates) ? min(total, max(int(p.call.plan.max_rows) - start, 0)) : total;
}

// start_expert notes where one of this rank's experts begins.
SHUNTER_INLINE void start_expert(const Params& p, int local, int total, int start) {
  const CountOutputs& out = p.call.count_outputs;
  p.call.plan.starts[local] = start;
  if (opts(p, kTruncates)) total = kept(p, total, start), start = min(start, int(p.call.plan.max_rows));
  if (out.counts) out.counts[local] = total;
  if (out.extents) out.extents[local] = extent(p, total);
  if (out.expert_ends) out.expert_ends[local] = start + int(has(p, kByExpert) ? total : extent(p, total));
}

// Share is one source's part of a bucket.
struct Share {
  int source, before, count;
};

SHUNTER_INLINE void file_rank_share(const Params& p, const Share& share, Summary& summary) {
  const CountOutputs& out = p.call.count_outputs;
  const int through = share.before + share.count;
  if (share.source == 0) p.call.plan.bases[0] = 0;
  p.call.plan.bases[share.source + 1] = through;
  if (share.source == p.group.rank) p.call.plan.mine[rank_bucket(p, p.group.rank)] = share.before;
  if (out.source_ends) out.source_ends[share.source * out.source_stride] = through;
  if (share.source == p.group.ranks - 1) summary.rows = summary.arrivals = through;
}

SHUNTER_INLINE void file_expert_share(const Params& p, int local, const Share& share) {
  const Plan& plan = p.call.plan;
  const CountOutputs& out = p.call.count_outputs;
  const int stride = signature_of(p).expert_stride, total = share.before + share.count;
  plan.expert_bases[share.source * plan.local_experts + local] = share.before;
  if (share.source == p.group.rank) plan.mine[plan.first_expert + local] = local * stride + share.before;
  if (out.spans) out.spans[local * p.group.ranks + share.source] = int64_t(share.before) << 32 | share.count;
  if (share.source != p.group.ranks - 1) return;
  plan.totals[plan.first_expert + local] = total;
  if (stride) start_expert(p, local, total, local * stride);
  if (stride && out.running) atomicAdd(&out.running[local], total);
}

// own_offsets gives each of this rank's experts, and then the rank itself, a team of
// lanes with one for each source. The whole call waits for this, and a lone warp
// takes several nanoseconds for each instruction.
// Each count is a trip over the link, so it loads those of kCountsAhead turns together.
template <int kCountsAhead>
SHUNTER_INLINE void own_offsets(const Params& p, char* const* stagings, Summary& summary) {
  const int ranks = p.group.ranks, experts = p.call.plan.local_experts;
  const int bits = bits_for(min(ranks, kLanes)), mates = 1 << bits, mate = lane_id() & mates - 1;
#pragma unroll 1
  for (int first = warp_id() * kLanes; first >> bits <= experts; first += blockDim.x) {
    const int local = first + lane_id() >> bits;
    const int bucket = local < experts ? p.call.plan.first_expert + local : rank_bucket(p, p.group.rank);
    uint32_t earlier = 0, ahead[kCountsAhead];
#pragma unroll 1
    for (int source = mate; source - mate < ranks; source += kLanes) {
      const bool loads = source / kLanes % kCountsAhead == 0;
#pragma unroll
      for (int i = 0; i < kCountsAhead; i++) {
        const int of = source + i * kLanes;
        if (loads) ahead[i] = of < ranks ? count_of(stagings[of], bucket + role_shift(p, of) * (local < experts ? experts : 1)) : 0;
        else if (i + 1 < kCountsAhead) ahead[i] = ahead[i + 1];
      }
      const uint32_t count = ahead[0];
      uint32_t through = add_rows(count, mate ? 0 : earlier);
#pragma unroll
      for (int step = 1; step < kLanes; step *= 2) {
        const uint32_t below = __shfl_up_sync(kAllLanes, through, step);
        through = add_rows(through, mate >= step ? below : 0);
      }
      earlier = from_lane(through, kLanes - 1);
      const Share share = {source, int(through - count), int(count)};
      if (source < ranks && local < experts) file_expert_share(p, local, share);
      if (source < ranks && local == experts) file_rank_share(p, share, summary);
    }
  }
}

// Place is where this rank's part of a bucket begins, and where the bucket ends.
struct Place {
  uint32_t before, total;
};

// place_in is for a team of that many lanes, each of which reads the counts of every so many sources.
SHUNTER_INLINE Place place_in(const Params& p, char* const* stagings, int bucket, int mates) {
  constexpr int kBatch = 8;
  Place place = {};
#pragma unroll 1
  for (int first = lane_id() & mates - 1; first < p.group.ranks && bucket >= 0; first += kBatch * mates) {
    uint32_t counts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; i++) {
      // Without a staging buffer it reads this rank's own count and drops it, since loads start sooner without branches.
      char* staging = stagings[min(first + i * mates, kMaxRanks - 1)];
      const bool included = staging && first + i * mates < p.group.ranks;
      counts[i] = (included ? reinterpret_cast<int32_t*>(staging) : p.call.plan.counts)[bucket] & -uint32_t(included);
    }
#pragma unroll
    for (int i = 0; i < kBatch; i++) {
      if (first + i * mates < p.group.rank) place.before = add_rows(place.before, counts[i]);
      place.total = add_rows(place.total, counts[i]);
    }
  }
#pragma unroll 1
  for (int step = 1; step < mates; step *= 2) {
    place = {add_rows(place.before, __shfl_xor_sync(kAllLanes, place.before, step)), add_rows(place.total, __shfl_xor_sync(kAllLanes, place.total, step))};
  }
  return place;
}

// peer_offsets finds this rank's place in the buckets of its node's other ranks,
// and of their experts. It begins with the threads that own_offsets takes last.
SHUNTER_INLINE void peer_offsets(const Params& p, char* const* stagings) {
  const int ranks = p.group.ranks, experts = signature_of(p).experts, members = p.group.node_size;
  // The node's experts lie between these two.
  const bool some = p.group.nodes > 1 && !has(p, kSumRanks);
  const int low = some ? first_of(member(p, 0), ranks, experts) : 0, high = some ? first_of(member(p, members - 1) + 1, ranks, experts) : experts;
  const int bits = min(max(bits_for(ranks) - 3, 0), 5), thread = blockDim.x - 1 - threadIdx.x, buckets = members + (has(p, kSumRanks) ? 0 : high - low);
#pragma unroll 1
  for (int first = thread & -kLanes; first >> bits < buckets; first += blockDim.x) {
    const int i = first + thread % kLanes >> bits, expert = i < members ? -1 : low + i - members;
    const int rank = i >= buckets ? p.group.rank : expert < 0 ? member(p, i) : owner_of(expert, ranks, experts);
    const int bucket = rank == p.group.rank || node_of(p, rank) != p.group.node ? -1 : expert < 0 ? rank_bucket(p, rank) : expert;
    const Place place = place_in(p, stagings, bucket, 1 << bits);
    if (bucket < 0 || lane_id() & (1 << bits) - 1) continue;
    p.call.plan.mine[bucket] = place.before + (expert < 0 ? 0 : (expert - first_of(rank, ranks, experts)) * signature_of(p).expert_stride);
    if (expert >= 0) p.call.plan.totals[expert] = place.total;
  }
}

// scan_channels is for one warp. Relay channels ascend with the links that they belong to.
SHUNTER_INLINE int scan_channels(const Params& p, char* const* stagings) {
  const int links = link_count(p);
  int total = 0;
  for (int first = 0; first < links; first += kLanes) {
    const Link link = first + lane_id() < links ? p.group.links[first + lane_id()] : Link{0, 0, -1, -1};
    const bool relayed = link.channel >= 0 && (!p.call.plan.routes || relay_of(p.call.plan.routes[link.rank]) == p.group.rank);
    const int count = relayed ? count_of(stagings[link.rank], node_bucket(p, p.group.node + role_shift(p, link.rank) / p.group.node_size)) : 0;
    const int through = total + running_sum(count);
    if (link.channel >= 0) p.call.plan.channel_bases[link.channel] = through - count;
    total = from_lane(through, kLanes - 1);
  }
  if (lane_id() == 0) p.call.plan.channel_bases[channel_count(p)] = total;
  return total;
}

// scan_experts is for one warp, and returns the rows that a rank's experts span.
SHUNTER_INLINE long long scan_experts(const Params& p, int rank) {
  const Plan& plan = p.call.plan;
  const int experts = signature_of(p).experts, end = first_of(rank + 1, p.group.ranks, experts);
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

// compute_offsets fills the plan, the outputs that follow from the counts, and all of the
// summary, in shared memory, but its tokens. It returns whether the output has room,
// or else the call truncates.
SHUNTER_INLINE bool compute_offsets(const Params& p, char* const* stagings, Summary& summary) {
  const Plan& plan = p.call.plan;
  p.group.nodes == 1 || p.group.ranks <= kLanes ? own_offsets<1>(p, stagings, summary) : own_offsets<8>(p, stagings, summary);
  peer_offsets(p, stagings);
  if (warp_id() == warp_count() - 2) {
    const int relayed = scan_channels(p, stagings);
    if (lane_id() == 0) summary.relayed = relayed;
  }
  // At a fixed stride every expert's start is known, and its rows fit.
  if (signature_of(p).expert_stride) return true;
  __syncthreads();
  for (int local = warp_id(); local < p.group.node_size; local += warp_count()) {
    const int rank = member(p, local);
    if (!needs_offsets(p, rank)) continue;
    const long long rows = scan_experts(p, rank);
    if (rank == p.group.rank && has(p, kByExpert) && lane_id() == 0) summary.rows = rows;
  }
  __syncthreads();
  if (summary.rows > plan.max_rows && !opts(p, kTruncates)) return false;
  for (int i = threadIdx.x; i < plan.local_experts && p.call.count_outputs.running; i += blockDim.x) {
    p.call.count_outputs.running[i] += kept(p, plan.totals[plan.first_expert + i], plan.starts[i]);
  }
  return true;
}

// prefetch_offsets asks for the first bytes that a small dispatch writes for each expert,
// which mostly serves to have their pages translated.
SHUNTER_INLINE void prefetch_offsets(const Params& p) {
  const Plan& plan = p.call.plan;
  const int local = threadIdx.x - 2 * kLanes, row = local * signature_of(p).expert_stride;
  if (!p.tiling.small || !signature_of(p).expert_stride || local < 0 || local >= plan.local_experts) return;
  ptx::prefetch(row_at(p, p.call.out, row));
  if (signature_of(p).scale_words) ptx::prefetch(scales_at(p.call.out_scales, row, local));
  ptx::prefetch(plan.expert_bases + local * p.group.ranks), ptx::prefetch(plan.starts + local), ptx::prefetch(plan.bases);
  ptx::prefetch(plan.mine + plan.first_expert + local), ptx::prefetch(plan.totals + plan.first_expert + local);
  if (p.call.count_outputs.counts) ptx::prefetch(p.call.count_outputs.counts + local);
}

// retract writes the outputs that follow from the counts as if nothing had arrived.
SHUNTER_INLINE void retract(const Params& p) {
  const CountOutputs& out = p.call.count_outputs;
  const int ranks = p.group.ranks, local = p.call.plan.local_experts;
  if (threadIdx.x == 0 && out.overflow) *out.overflow = 1;
  for (int i = threadIdx.x; i < local && out.counts; i += blockDim.x) out.counts[i] = 0;
  for (int i = threadIdx.x; i < local && out.extents; i += blockDim.x) out.extents[i] = 0;
  for (int i = threadIdx.x; i < local && out.expert_ends; i += blockDim.x) out.expert_ends[i] = 0;
  for (int i = threadIdx.x; i < local * ranks && out.spans; i += blockDim.x) out.spans[i] = 0;
  for (int i = threadIdx.x; i < ranks && out.source_ends; i += blockDim.x) out.source_ends[i * out.source_stride] = 0;
}

}  // namespace shunter
