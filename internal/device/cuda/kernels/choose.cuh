// How a warp routes one batch of tokens: the twin of Router in package plan.
//
// It orders each token's choices and numbers them, and counts them for the
// tokens that follow.
#pragma once

#include "address.cuh"

namespace shunter {

// A key orders a sum: by node, then by rank, then by column, as far as the tree has those levels.
constexpr int kKeyBits = 10;

// Routed is a choice with its place in the plan. A lane without one has no token.
struct Routed {
  Choice choice = {};
  int token = -1, turn = 0;
  float weight = 0;
};

// choose returns a choice with its expert, which is its rank under a routing map, and
// with that expert's rank and node. It notes a bad id in first_bad.
SHUNTER_INLINE Choice choose(const Params& p, int token, int column, int* first_bad) {
  const int index = token * signature_of(p).top_k + column;
  const bool degraded = active_mask_of(p).degraded;
  Choice choice = {};
  choice.column = column, choice.id = choice.expert = kNoExpert;
  if (has(p, kByRoutingMap)) {
    if (p.call.routing_map[index]) choice.expert = choice.rank = column;
  } else if (const int64_t id = p.call.ids[index]; id >= 0 && id < signature_of(p).experts) {
    choice.id = choice.expert = id, choice.rank = owner_of(id, p.group.ranks, signature_of(p).experts);
    if (p.call.routing_map && !p.call.routing_map[token * p.group.ranks + choice.rank]) choice.expert = kNoExpert, choice.rank = 0;
  } else if (id != -1) {
    atomicMin(first_bad, index);
  }
  if (degraded && unroutable(p, choice.rank)) choice.expert = kNoExpert, choice.rank = 0;
  if (choice.expert != kNoExpert) choice.node = node_of(p, choice.rank);
  return choice;
}

// key_of takes the last columns of the token on the choice's rank and node. A tree
// without sums per rank goes by column, and its key only orders the returned rows.
SHUNTER_INLINE uint32_t key_of(const Params& p, const Choice& choice, int last_of_rank, int last_of_node) {
  const bool by_last = has(p, kByLastChoice);
  const uint32_t node = !has(p, kSumNodes) ? 0 : by_last ? last_of_node : choice.node;
  return (node << kKeyBits | (by_last ? last_of_rank : choice.rank)) << kKeyBits | choice.column;
}

// Kin has a bit for each of up to 32 choices of a token that go somewhere, as
// one of the token's choices sees them.
struct Kin {
  uint32_t going, same_rank, same_node, lower_column, lower_key, itself;
  // These lead their rank, and go to a rank other than the source.
  uint32_t leading, abroad;

  SHUNTER_INLINE uint32_t returning(const Params& p) const { return has(p, kSumRanks) ? leading : going; }

  // add_to works these choices into one that starts with the marks of an only choice.
  SHUNTER_INLINE void add_to(const Params& p, Routed& me) const {
    const uint32_t earlier = has(p, kSumRanks) ? lower_key : lower_column, later = going & ~earlier & ~itself;
    const uint32_t rows = same_node & returning(p);
    me.turn += __popc(earlier);
    me.choice.returns += __popc(rows);
    me.choice.place += __popc(rows & lower_key & ~(has(p, kSumRanks) ? same_rank : 0)) << kPlaceReturnShift;
    me.choice.marks &= ~((later & same_rank ? kMarkLastOfRank : 0) | (earlier & same_node ? kMarkFirstOfNode : 0) |
                         (later & same_node & ~same_rank ? kMarkLastRank : 0));
    if (same_node & abroad) me.choice.marks |= kMarkNeighbour;
  }
};

constexpr int kOnlyChoice = kMarkLastOfRank | kMarkFirstOfNode | kMarkLastRank;

// add_counts adds the counts of earlier tokens to a choice, if it goes anywhere.
SHUNTER_INLINE void add_counts(const Params& p, Choice& choice, const int32_t* counts) {
  if (choice.expert == kNoExpert) return;
  choice.place += counts[rank_bucket(p, choice.rank)];
  choice.packed += counts[node_bucket(p, choice.node)];
  choice.return_at += counts[return_bucket(p, choice.node)];
  if (!has(p, kByRoutingMap)) choice.row += counts[choice.expert];
}

// Batch is a run of tokens whose choices all fit in a warp, one in each lane.
class Batch {
 public:
  SHUNTER_INLINE Batch(const Params& p, Range tokens, int* first_bad) : p(p), column_(lane_id() % signature_of(p).top_k) {
    const int top_k = signature_of(p).top_k;
    Choice& choice = me_.choice;
    choice.expert = kNoExpert;
    if (const int token = tokens.first + lane_id() / top_k; token < tokens.end) {
      if (has(p, kWeighted)) me_.weight = p.call.weights[token * top_k + column_];
      me_.token = token, choice = choose(p, token, column_, first_bad);
    }
    going_ = lanes_where(goes());
    mates_ = kAllLanes >> (kLanes - top_k) << (lane_id() - column_);
    to_rank_ = lanes_with(choice.rank, bits_for(p.group.ranks)) & going_;
    to_node_ = lanes_with(choice.node, bits_for(p.group.nodes)) & going_;
    leading_ = lanes_where(first_among(to_rank_ & mates_)), entering_ = lanes_where(first_among(to_node_ & mates_));
  }

  // route returns this lane's choice, numbered as if the batch came first.
  SHUNTER_INLINE Routed route() const {
    const int top_k = signature_of(p).top_k, base = lane_id() - column_;
    Routed me = me_;
    Choice& choice = me.choice;
    const uint32_t below = lanes_below(lane_id()), earlier_tokens = lanes_below(base), kin = going_ & mates_;
    const uint32_t to_expert = has(p, kByRoutingMap) ? 0 : lanes_with(choice.expert, bits_for(signature_of(p).experts)) & going_;
    const uint32_t abroad = lanes_where(choice.rank != p.group.rank);
    const uint32_t key = key_of(p, choice, last_lane(to_rank_ & mates_) - base, last_lane(to_node_ & mates_) - base);
    uint32_t lower_key = 0;
#pragma unroll 8
    for (int k = 0; k < top_k; k++) lower_key |= uint32_t(from_lane(key, (base + k) % kLanes) < key) << k;
    if (!goes()) return me.turn = top_k - 1 - __popc(mates_ & ~going_ & below), me;
    choice.marks = kOnlyChoice;
    choice.place = (leading_ >> lane_id() & 1 ? kPlaceFirst : 0) + __popc(to_rank_ & leading_ & earlier_tokens);
    choice.packed = __popc(to_node_ & entering_ & earlier_tokens);
    choice.return_at = __popc(to_node_ & returning() & earlier_tokens);
    choice.row = __popc(to_expert & below);
    Kin{kin, to_rank_ & mates_, to_node_ & mates_, kin & below, kin & lower_key << base, 1u << lane_id(), leading_, abroad}.add_to(p, me);
    return me;
  }

  // count adds the batch to counts in shared memory.
  SHUNTER_INLINE void count(int32_t* counts) const {
    const Choice& choice = me_.choice;
    if (goes() && !has(p, kByRoutingMap)) atomicAdd(&counts[choice.expert], 1);
    if (first_among(to_rank_)) atomicAdd(&counts[rank_bucket(p, choice.rank)], __popc(to_rank_ & leading_));
    if (!first_among(to_node_)) return;
    atomicAdd(&counts[node_bucket(p, choice.node)], __popc(to_node_ & entering_));
    atomicAdd(&counts[return_bucket(p, choice.node)], __popc(to_node_ & returning()));
  }

 private:
  SHUNTER_INLINE bool goes() const { return me_.choice.expert != kNoExpert; }
  SHUNTER_INLINE bool first_among(uint32_t lanes) const { return goes() && !(lanes & lanes_below(lane_id())); }
  SHUNTER_INLINE uint32_t returning() const { return has(p, kSumRanks) ? leading_ : going_; }

  const Params& p;
  const int column_;
  Routed me_;
  // These are sets of lanes: those of this lane's token, those that go anywhere,
  // to its rank and to its node, and each token's first on a rank and on a node.
  uint32_t mates_, going_, to_rank_, to_node_, leading_, entering_;
};

// Chosen is what the lanes of a warp tell each other about a choice of a wide token.
struct Chosen {
  uint16_t expert, rank, node, leads;
  uint32_t key;
};
static_assert(sizeof(Chosen) == kChosenBytes);

// route_wide routes and stores one token that has more choices than the warp has
// lanes, with room for them in shared memory.
SHUNTER_INLINE void route_wide(const Params& p, int token, int32_t* counts, Chosen* all, int* first_bad) {
  const int top_k = signature_of(p).top_k;
  const auto choice_at = [&](int column) {
    Choice choice = {};
    choice.column = column, choice.expert = all[column].expert, choice.rank = all[column].rank, choice.node = all[column].node;
    return choice;
  };
  // No choice from used on goes anywhere. With ids that were read from a map, that is most of them.
  int used = 0;
  for (int column = lane_id(); column < top_k; column += kLanes) {
    const Choice choice = choose(p, token, column, first_bad);
    all[column] = {choice.expert, choice.rank, choice.node, 0, 0};
    if (choice.expert != kNoExpert) used = column + 1;
  }
  used = __reduce_max_sync(kAllLanes, used);
  __syncwarp();
  for (int column = lane_id(); column < used; column += kLanes) {
    int first_of_rank = column, last_of_rank = column, last_of_node = column;
    for (int k = 0; k < used; k++) {
      if (all[k].expert == kNoExpert) continue;
      if (all[k].rank == all[column].rank) first_of_rank = min(first_of_rank, k), last_of_rank = k;
      if (all[k].node == all[column].node) last_of_node = k;
    }
    all[column].leads = first_of_rank == column;
    all[column].key = key_of(p, choice_at(column), last_of_rank, last_of_node);
  }
  __syncwarp();
  for (int column = lane_id(); column < top_k; column += kLanes) {
    Routed me = {choice_at(column)};
    const bool goes = me.choice.expert != kNoExpert;
    me.choice.id = choose(p, token, column, first_bad).id;
    if (goes) me.choice.marks = kOnlyChoice, me.choice.place = all[column].leads ? kPlaceFirst : 0, add_counts(p, me.choice, counts);
    if (!goes) me.turn = top_k - 1 - column;
    for (int k = 0; k < used; k++) {
      const Chosen them = all[k];
      if (!goes) me.turn += them.expert != kNoExpert && k < column;
      if (!goes || them.expert == kNoExpert) continue;
      me.choice.row += !has(p, kByRoutingMap) && them.expert == me.choice.expert && k < column;
      Kin{1, them.rank == me.choice.rank, them.node == me.choice.node, k < column, them.key < all[column].key, k == column, them.leads, them.rank != p.group.rank}.add_to(p, me);
    }
    store_choice(p, token, me.turn, me.choice);
  }
  __syncwarp();
  for (int turn = lane_id(); turn < top_k; turn += kLanes) {
    const Choice choice = load_choice(p, token, turn);
    if (choice.expert == kNoExpert) continue;
    if (!has(p, kByRoutingMap)) atomicAdd(&counts[choice.expert], 1);
    if (choice.place & kPlaceFirst) counts[rank_bucket(p, choice.rank)]++;
    if (choice.marks & kMarkFirstOfNode) counts[node_bucket(p, choice.node)]++, counts[return_bucket(p, choice.node)] += choice.returns;
  }
  __syncwarp();
}

}  // namespace shunter
