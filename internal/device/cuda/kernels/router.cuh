// How a block routes its tokens. Each warp takes a run of them, and the counts of
// earlier warps, and then those of earlier blocks, are added afterwards.
#pragma once

#include "choose.cuh"

namespace shunter {

constexpr int kNoIndex = 0x7FFFFFFF;
// A stray token counts as a bad id with this much added, which puts it behind all real ones.
constexpr int kStray = 1 << 30;

// tokens_per_batch returns the number of tokens that a warp routes at once.
SHUNTER_INLINE int tokens_per_batch(const Params& p) { return max(kLanes / signature_of(p).top_k, 1); }

SHUNTER_INLINE Range batch_from(const Params& p, int token) { return {token, min(token + tokens_per_batch(p), p.call.plan.tokens)}; }

// tokens_of returns the tokens of a run of warps, counted over all blocks.
SHUNTER_INLINE Range tokens_of(const Params& p, int first_warp, int warps) {
  const int tokens = p.call.plan.tokens, each = p.tiling.route_tokens;
  return {min(first_warp * each, tokens), min((first_warp + warps) * each, tokens)};
}

// renumber adds earlier counts to the stored choices of some tokens, of which
// this thread takes every stride-th. It gives each choice to visit.
template <class Visit>
SHUNTER_INLINE void renumber(const Params& p, Range tokens, const int32_t* earlier, int thread, int stride, Visit visit) {
  const int top_k = signature_of(p).top_k;
  for (int i = thread; i < (tokens.end - tokens.first) * top_k; i += stride) {
    Routed it = {{}, tokens.first + i / top_k, i % top_k};
    it.choice = load_choice(p, it.token, it.turn);
    add_counts(p, it.choice, earlier);
    store_choice(p, it.token, it.turn, it.choice);
    visit(it);
  }
}

// list_packed notes a token in the list of its choice's node, once per node.
SHUNTER_INLINE void list_packed(const Params& p, const Routed& it) {
  if (p.group.nodes == 1 || !(it.choice.marks & kMarkFirstOfNode)) return;
  p.call.plan.packed[int64_t(it.choice.node) * p.call.plan.tokens + it.choice.packed] = it.token;
}

// Faults finds the first fault of a plan. It lies in shared memory.
struct Faults {
  int bad_id, crowded;

  SHUNTER_INLINE void reset() { bad_id = crowded = kNoIndex; }

  // total stores a bucket's final count, and returns it.
  SHUNTER_INLINE int total(const Params& p, int bucket, int count) {
    if (bucket < signature_of(p).experts && p.call.given_counts) count = p.call.given_counts[bucket];
    if (bucket < signature_of(p).experts && signature_of(p).expert_stride && count > signature_of(p).cap) atomicMin(&crowded, bucket);
    return p.call.plan.counts[bucket] = count;
  }

  // first is for after all totals are stored.
  SHUNTER_INLINE Fault first(const Params& p) const {
    if (bad_id != kNoIndex) return bad_id < kStray ? Fault{kFaultBadID, bad_id, p.call.ids[bad_id]} : Fault{kFaultStray, bad_id - kStray, 0};
    if (crowded != kNoIndex) return {kFaultCrowded, crowded, p.call.plan.counts[crowded]};
    return {};
  }

  SHUNTER_INLINE void write_head(const Params& p) const {
    if (threadIdx.x == 0) *p.call.plan.head = {0, first(p), 0, active_mask_of(p).number};
  }
};

// prepare_route clears that many sets of counts. It touches only shared memory.
SHUNTER_INLINE void prepare_route(const Params& p, Faults& faults, int sets) {
  uint4* counts = reinterpret_cast<uint4*>(ptx::dynamic_shared());
  for (int i = threadIdx.x; i * 4 < sets * p.call.plan.buckets; i += blockDim.x) counts[i] = make_uint4(0, 0, 0, 0);
  if (threadIdx.x == 0) faults.reset();
  __syncthreads();
}

// route_block routes the tokens of a block as if they came first. It gives each
// bucket's count to counted, and then each choice to visit.
template <class Counted, class Visit>
SHUNTER_INLINE void route_block(const Params& p, Faults& faults, Counted counted, Visit visit) {
  const int warps = p.tiling.route_warps, buckets = p.call.plan.buckets, top_k = signature_of(p).top_k;
  int32_t *counts = reinterpret_cast<int32_t*>(ptx::dynamic_shared()), *own = counts + warp_id() * buckets;
  const Range tokens = warp_id() < warps ? tokens_of(p, blockIdx.x * warps + warp_id(), 1) : Range{};
  // The latest batch stays in registers, and only those before it are stored twice.
  Routed held;
  Range stored = {tokens.first, top_k > kLanes ? tokens.end : tokens.first};
  for (int token = tokens.first; token < tokens.end; token += tokens_per_batch(p)) {
    if (top_k > kLanes) {
      route_wide(p, token, own, reinterpret_cast<Chosen*>(counts + warps * buckets) + warp_id() * top_k, &faults.bad_id);
      continue;
    }
    if (held.token >= 0) store_choice(p, held.token, held.turn, held.choice);
    const Batch batch(p, batch_from(p, token), &faults.bad_id);
    held = batch.route();
    add_counts(p, held.choice, own);
    __syncwarp();
    batch.count(own);
    __syncwarp();
    stored.end = token;
  }
  __syncthreads();
  for (int bucket = threadIdx.x; bucket < buckets; bucket += blockDim.x) {
    constexpr int kBatch = 16;
    int total = 0;
    for (int first = 0; first < warps; first += kBatch) {
      int32_t *column = counts + first * buckets + bucket, each[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; i++) each[i] = first + i < warps ? column[i * buckets] : 0;
#pragma unroll
      for (int i = 0; i < kBatch; total += each[i++]) {
        if (first + i < warps) column[i * buckets] = total;
      }
    }
    counted(bucket, total);
  }
  __syncthreads();
  if (held.token >= 0) {
    add_counts(p, held.choice, own);
    store_choice(p, held.token, held.turn, held.choice);
    visit(held);
  }
  renumber(p, stored, own, lane_id(), kLanes, visit);
}

}  // namespace shunter
