// Routing: the twin of Router in package plan.
//
// Each warp takes a run of tokens, orders their choices, and numbers them with
// counts of its own. The counts of earlier warps, and then those of earlier
// blocks, are added afterwards.
#pragma once

#include "address.cuh"

namespace shunter {

constexpr int kNoIndex = 0x7FFFFFFF;

// Chosen is what the lanes of a warp tell each other about a choice.
struct alignas(8) Chosen {
  // Both are kNoExpert if the choice goes nowhere.
  uint16_t rank, node;
  // key orders the sum, under kKeyMask. The two bits above mark the token's
  // first slot on the rank and on the node.
  uint32_t key;
};

constexpr int kKeyBits = 10;
constexpr uint32_t kKeyMask = (1u << 3 * kKeyBits) - 1, kLeadsRank = 1u << 31, kLeadsNode = 1u << 30;

// tokens_per_batch returns the number of tokens that a warp routes at once.
SHUNTER_INLINE int tokens_per_batch(const Params& p) { return max(kLanes / terms_of(p).top_k, 1); }

// tokens_of returns the tokens of a run of warps, counted over all blocks.
SHUNTER_INLINE Range tokens_of(const Params& p, int first_warp, int warps, int blocks) {
  const int tokens = p.call.plan.tokens, batch = tokens_per_batch(p), all = blocks * p.grain.route_warps * batch;
  const int each = (tokens + all - 1) / all * batch;
  return {min(first_warp * each, tokens), min((first_warp + warps) * each, tokens)};
}

class WarpRouter {
 public:
  // The warp's counts and its list of a batch's choices lie in shared memory.
  SHUNTER_INLINE WarpRouter(const Params& p, int32_t* counts, Chosen* batch, int* first_bad)
      : p(p), top_k_(terms_of(p).top_k), counts_(counts), batch_(batch), first_bad_(first_bad) {}

  SHUNTER_INLINE void route(Range tokens) {
    for (int token = tokens.first; token < tokens.end; token += tokens_per_batch(p)) {
      const int n = min(tokens_per_batch(p), tokens.end - token) * top_k_;
      for (int i = lane_id(); i < n; i += kLanes) choose(token * top_k_ + i, i);
      __syncwarp();
      for (int i = lane_id(); i < n; i += kLanes) order(i);
      __syncwarp();
      for (int base = 0; base < n; base += kLanes) place(token, base + lane_id(), n);
      for (int i = lane_id(); i < n; i += kLanes) count(batch_[i]);
      __syncwarp();
    }
  }

 private:
  // expert_at returns the expert of a choice, which is its rank under a mask.
  SHUNTER_INLINE int expert_at(int index) {
    if (has(p, kMasked)) return p.call.mask[index] ? index % top_k_ : kNoExpert;
    const int64_t id = p.call.ids[index];
    if (id >= 0 && id < terms_of(p).experts) return int(id);
    if (id != -1) atomicMin(first_bad_, index);
    return kNoExpert;
  }

  SHUNTER_INLINE void choose(int index, int i) {
    const int expert = expert_at(index);
    Chosen chosen = {kNoExpert, kNoExpert, 0};
    if (expert != kNoExpert) {
      chosen.rank = has(p, kMasked) ? expert : owner_of(expert, p.group.ranks, terms_of(p).experts);
      chosen.node = node_of(p, chosen.rank);
    }
    batch_[i] = chosen;
  }

  SHUNTER_INLINE void order(int i) {
    const int slot = i % top_k_, rank = batch_[i].rank, node = batch_[i].node;
    if (rank == kNoExpert) return;
    uint32_t key = kLeadsRank | kLeadsNode | slot;
    int last_of_rank = 0, last_of_node = 0;
    for (int k = 0; k < top_k_; k++) {
      const bool same_rank = batch_[i - slot + k].rank == rank, same_node = batch_[i - slot + k].node == node;
      if (same_rank) last_of_rank = k;
      if (same_node) last_of_node = k;
      if (k < slot) key &= ~((same_rank ? kLeadsRank : 0) | (same_node ? kLeadsNode : 0));
    }
    if (has(p, kSumRanks)) key |= (has(p, kByLastChoice) ? last_of_rank : rank) << kKeyBits;
    if (has(p, kSumNodes)) key |= (has(p, kByLastChoice) ? last_of_node : node) << 2 * kKeyBits;
    batch_[i].key = key;
  }

  // returns tells whether a row comes back for the choice.
  SHUNTER_INLINE bool returns(const Chosen& chosen) const {
    return has(p, kSumRanks) ? (chosen.key & kLeadsRank) != 0 : chosen.rank != kNoExpert;
  }

  // compare fills in all of a choice that depends only on its own token, and
  // returns its turn in the sum.
  SHUNTER_INLINE int compare(const Chosen* token, int slot, Choice& choice) const {
    const Chosen me = token[slot];
    const uint32_t key = me.key & kKeyMask;
    uint32_t turn = 0, marks = kMarkLastOfRank | kMarkFirstOfNode | kMarkLastRank, all = 0, before = 0;
    for (int k = 0; k < top_k_; k++) {
      const Chosen them = token[k];
      const uint32_t their_key = them.key & kKeyMask;
      const bool earlier = their_key < key, same_rank = them.rank == me.rank;
      if (them.rank == kNoExpert) {
        turn += same_rank && k > slot;
        continue;
      }
      turn += earlier || me.rank == kNoExpert;
      if (them.node != me.node) continue;
      if (earlier) marks &= ~kMarkFirstOfNode;
      if (their_key > key) marks &= same_rank ? ~kMarkLastOfRank : ~kMarkLastRank;
      if (them.rank != p.group.rank) marks |= kMarkNeighbour;
      if (!returns(them)) continue;
      all++;
      before += has(p, kSumRanks) ? earlier && !same_rank : them.rank < me.rank || (same_rank && earlier);
    }
    if (me.rank == kNoExpert) return turn;
    choice.place = (me.key & kLeadsRank ? kPlaceFirst : 0) | before << kPlaceReturnShift;
    choice.rank = me.rank, choice.node = me.node, choice.returns = all, choice.marks = marks;
    return turn;
  }

  // place is called by all lanes, and stores choice i of the batch if i < n.
  SHUNTER_INLINE void place(int first_token, int i, int n) {
    const int slot = i % top_k_;
    const Chosen me = i < n ? batch_[i] : Chosen{kNoExpert, kNoExpert, 0};
    Choice choice = {};
    choice.slot = slot;
    choice.expert = me.rank == kNoExpert ? kNoExpert : expert_at(first_token * top_k_ + i);
    const int turn = i < n ? compare(batch_ + i - slot, slot, choice) : 0;

    const uint32_t earlier_tokens = lanes_below(max(lane_id() - slot, 0));
    const uint32_t same_rank = __match_any_sync(kAllLanes, uint32_t(me.rank));
    const uint32_t same_node = __match_any_sync(kAllLanes, uint32_t(me.node));
    const uint32_t same_expert = __match_any_sync(kAllLanes, uint32_t(choice.expert));
    const uint32_t lead_ranks = lanes_where(me.key & kLeadsRank), lead_nodes = lanes_where(me.key & kLeadsNode);
    const uint32_t returning = lanes_where(returns(me));
    const bool goes = me.rank != kNoExpert, counted = goes && !has(p, kMasked);
    if (goes) {
      choice.place += counts_[rank_bucket(p, me.rank)] + __popc(same_rank & lead_ranks & earlier_tokens);
      choice.packed = counts_[node_bucket(p, me.node)] + __popc(same_node & lead_nodes & earlier_tokens);
      choice.return_at = counts_[return_bucket(p, me.node)] + __popc(same_node & returning & earlier_tokens);
    }
    if (counted) choice.row = counts_[choice.expert] + __popc(same_expert & lanes_below(lane_id()));
    __syncwarp();
    if (counted && lane_id() == first_lane(same_expert)) counts_[choice.expert] += __popc(same_expert);
    __syncwarp();
    if (i < n) store_choice(p, first_token + i / top_k_, turn, choice);
  }

  SHUNTER_INLINE void count(const Chosen& chosen) {
    if (chosen.key & kLeadsRank) atomicAdd(&counts_[rank_bucket(p, chosen.rank)], 1);
    if (chosen.key & kLeadsNode) atomicAdd(&counts_[node_bucket(p, chosen.node)], 1);
    if (returns(chosen)) atomicAdd(&counts_[return_bucket(p, chosen.node)], 1);
  }

  const Params& p;
  const int top_k_;
  int32_t* const counts_;
  Chosen* const batch_;
  int* const first_bad_;
};

// renumber adds earlier counts to the choices of some tokens, of which this
// thread takes every stride-th. It gives each choice to visit.
template <class Visit>
SHUNTER_INLINE void renumber(const Params& p, Range tokens, const int32_t* earlier, int thread, int stride, Visit visit) {
  const int top_k = terms_of(p).top_k;
  for (int i = thread; i < (tokens.end - tokens.first) * top_k; i += stride) {
    const int token = tokens.first + i / top_k;
    Choice choice = load_choice(p, token, i % top_k);
    if (choice.expert != kNoExpert) {
      choice.place += earlier[rank_bucket(p, choice.rank)];
      choice.packed += earlier[node_bucket(p, choice.node)];
      choice.return_at += earlier[return_bucket(p, choice.node)];
      if (!has(p, kMasked)) choice.row += earlier[choice.expert];
      store_choice(p, token, i % top_k, choice);
    }
    visit(token, choice);
  }
}

// list_packed notes a token in the list of its choice's node, once per node.
SHUNTER_INLINE void list_packed(const Params& p, int token, const Choice& choice) {
  if (p.group.nodes == 1 || !(choice.marks & kMarkFirstOfNode)) return;
  p.call.plan.packed[int64_t(choice.node) * p.call.plan.tokens + choice.packed] = token;
}

// Faults finds the first fault of a plan. It lies in shared memory.
struct Faults {
  int bad_id, crowded;

  SHUNTER_INLINE void reset() { bad_id = crowded = kNoIndex; }

  // total stores a bucket's final count, and returns it.
  SHUNTER_INLINE int total(const Params& p, int bucket, int count) {
    if (bucket < terms_of(p).experts && p.call.mask_counts) count = p.call.mask_counts[bucket];
    if (bucket < terms_of(p).experts && terms_of(p).expert_stride && count > terms_of(p).cap) atomicMin(&crowded, bucket);
    return p.call.plan.counts[bucket] = count;
  }

  // write_head is for one thread, once all totals are stored.
  SHUNTER_INLINE void write_head(const Params& p) const {
    Head head = {};
    if (crowded != kNoIndex) head.fault = {kFaultCrowded, crowded, p.call.plan.counts[crowded]};
    if (bad_id != kNoIndex) head.fault = {kFaultBadID, bad_id, p.call.ids[bad_id]};
    *p.call.plan.head = head;
  }
};

// route_block routes the tokens of one block among several as if they came
// first. It gives each bucket's count to counted, and then each choice to visit.
template <class Counted, class Visit>
SHUNTER_INLINE void route_block(const Params& p, int block, int blocks, Faults& faults, Counted counted, Visit visit) {
  const int warps = p.grain.route_warps, buckets = p.call.plan.buckets, batch = max(terms_of(p).top_k, kLanes);
  Chosen* batches = reinterpret_cast<Chosen*>(ptx::dynamic_shared());
  int32_t* counts = reinterpret_cast<int32_t*>(batches + warps * batch);
  for (int i = threadIdx.x; i < warps * buckets; i += blockDim.x) counts[i] = 0;
  if (threadIdx.x == 0) faults.reset();
  __syncthreads();
  const bool routes = warp_id() < warps;
  const Range tokens = tokens_of(p, block * warps + warp_id(), 1, blocks);
  if (routes) WarpRouter(p, counts + warp_id() * buckets, batches + warp_id() * batch, &faults.bad_id).route(tokens);
  __syncthreads();
  for (int bucket = threadIdx.x; bucket < buckets; bucket += blockDim.x) {
    int total = 0;
#pragma unroll 8
    for (int warp = 0; warp < warps; warp++) {
      const int own = counts[warp * buckets + bucket];
      counts[warp * buckets + bucket] = total;
      total += own;
    }
    counted(bucket, total);
  }
  __syncthreads();
  if (routes) renumber(p, tokens, counts + warp_id() * buckets, lane_id(), kLanes, visit);
}

// route_alone has one block make the whole plan.
template <class Counted, class Visit>
SHUNTER_INLINE void route_alone(const Params& p, Counted counted, Visit visit) {
  __shared__ Faults faults;
  route_block(p, 0, 1, faults, [&](int bucket, int count) { counted(bucket, faults.total(p, bucket, count)); }, visit);
  if (threadIdx.x == 0) faults.write_head(p);
}

}  // namespace shunter
