// The sum step: adds up what came back for each of this rank's tokens in a wave.
#include "arriving.cuh"
#include "early.cuh"
#include "fan_in.cuh"

namespace shunter {

// term_for returns the term that a token's choice brings to its sum, if any.
// slot and wire are this rank's, and remote tells whether the row is another's.
SHUNTER_INLINE Term term_for(const Params& p, char* slot, char* wire, int token, int turn, bool in_place, bool& remote) {
  const Call& c = p.call;
  const Choice choice = load_choice(p, token, turn);
  if (choice.expert == kNoExpert) return {};
  const bool near = p.group.nodes == 1 || choice.node == p.group.node, own = choice.rank == p.group.rank;
  // A relay that sums has left such a choice out itself.
  if (c.ids && c.ids[token * signature_of(p).top_k + choice.column] == -1 && (near || has(p, kForward))) return {};
  if (p.group.shrinks) {
    const bool masked = active_mask_of(p).evicted && excluded(p, choice.rank);
    if (masked && !active_mask_of(p).alone) return {};
    // The row is missing, though the mask does not show its rank. Any row will do for a NaN.
    if (masked || (!near && !own_route(p, choice.node))) return {slot, __uint_as_float(kNaN32), 0};
  }
  const bool first_of_rank = choice.place & kPlaceFirst, first_of_node = choice.marks & kMarkFirstOfNode;
  char* block = near ? slot : wire + other(choice.node, p.group.node) * c.geometry.staging_bytes;
  if (!near && !has(p, kForward)) return first_of_node ? Term{ring_row(p, block, choice.packed, signature_of(p).wave_tokens), 1, 0} : Term{};

  const bool unmoved = near && (has(p, kDirect) || (in_place && own));
  // The rows of this rank's own experts are summed here, as a group.
  const bool grouped = unmoved && has(p, kByExpert) && has(p, kSumRanks);
  if (has(p, kSumRanks) && !grouped && !first_of_rank) return {};
  Term term;
  if (c.weights) term.weight = c.weights[token * signature_of(p).top_k + choice.column];
  if (unmoved) {
    const int row = has(p, kByExpert) ? c.plan.mine[choice.expert] + choice.row
                                      : c.plan.mine[rank_bucket(p, choice.rank)] + (choice.place & kPlaceOrdinal);
    term.row = row_at(p, own ? c.in : p.group.windows[local_of(p, choice.rank)].rows, row);
    if (grouped && c.row_weights) term.weight = c.row_weights[row];
    remote = !own;
  } else {
    term.row = block_row(p, block, choice.return_at + return_index(choice.place));
  }
  const bool ends_rank = !grouped || choice.marks & kMarkLastOfRank, nodes = has(p, kSumRanks) && has(p, kSumNodes);
  const int opens = (grouped && first_of_rank) + (nodes && first_of_node);
  const int closes = (grouped && ends_rank) + (nodes && ends_rank && choice.marks & kMarkLastRank);
  term.brackets = opens + closes * kClose;
  return term;
}

// keep_addends writes a piece of each outermost term of a token's sum to a row of its own.
template <class Summer, class TermOf>
SHUNTER_INLINE void keep_addends(const Params& p, Summer& summer, int token, Piece piece, TermOf term_of) {
  for (int addend = 0, turn = 0; addend < p.call.addends; addend++) {
    const int first = turn;
    for (int found = 0, depth = 0; turn < signature_of(p).top_k && (!found || depth > 0); turn++) {
      const Term term = term_of(turn);
      found |= term.row != nullptr;
      depth += int(term.brackets % kClose) - int(term.brackets / kClose);
    }
    summer.sum(row_at(p, p.call.out, addend * p.call.plan.tokens + token), piece, turn - first, [&](int i) { return term_of(first + i); });
  }
}

template <class Summer, bool kAddends = false>
SHUNTER_INLINE void sum(const Params& p) {
  if (pass_over(p)) return;
  Summer summer(p);
  const Peer self = self_of(p);
  const int top_k = signature_of(p).top_k;
  const int first = wave_range(p).first + (warp_id() * gridDim.x + blockIdx.x) / p.tiling.pieces;
  // A sum that starts before its wait has ended finds the terms of each warp's first token meanwhile.
  Term found;
  bool is_found = false;
  const bool preloads = Summer::kBulk && p.tiling.preloads;
  if (preloads && first < wave_range(p).end) {
    ptx::fence_device();
    const uint32_t round = peek(call_state_of(p).rounds[p.step.wave & 1]);
    if ((is_found = plan_is_sound(p)) && lane_id() >= kBiases && lane_id() < kBiases + top_k) {
      bool remote;
      found = term_for(p, slot_in(p, self, round), wire_in(p, self, round), first, lane_id() - kBiases, sums_in_place(p, *p.call.plan.head), remote);
    }
  }
  if (p.tiling.streams) await_cleared(p, peek(call_state_of(p).rounds[p.step.wave & 1]));
  const Progress progress = begin_move(p);
  // Otherwise their choices and ids come into the L1 cache while the round is being read.
  if (!preloads && first < wave_range(p).end && lane_id() < top_k) {
    ptx::prefetch_near(&p.call.plan.choices[first * top_k + lane_id()]);
    if (p.call.ids) ptx::prefetch_near(&p.call.ids[first * top_k + lane_id()]);
  }
  Traffic traffic;
  if (progress.live()) {
    char* wire = wire_in(p, self, progress.round);
    const bool in_place = sums_in_place(p, progress.head);
    const auto move = [&](int token, int number) {
      char* slot = slot_in(p, self, progress.round - (token < p.step.wave * signature_of(p).wave_tokens));
      const Piece piece = piece_of(p, number);
      // Summed weights always go through the slot, this rank's own too.
      const bool with_weights = has(p, kSumsWeights) && number == 0;
      const auto weights_of = [&](int turn) {
        bool remote;
        return term_for(p, slot, wire, token, turn, false, remote);
      };
      if (with_weights && lane_id() < top_k) {
        if (const char* row = weights_of(lane_id()).row) ptx::prefetch(row + p.call.geometry.weights_at);
      }
      if constexpr (kAddends) {
        keep_addends(p, summer, token, piece, [&](int turn) {
          bool remote;
          return term_for(p, slot, wire, token, turn, in_place, remote);
        });
      } else {
        int counted = -1;
        summer.sum(row_at(p, p.call.out, token), piece, kBiases + top_k, [&](int i) {
          if (i < kBiases) return Term{p.call.biases[i] ? row_at(p, p.call.biases[i], token) : nullptr, 1, 0};
          if (is_found && token == first) return found;
          bool remote = false;
          const Term term = term_for(p, slot, wire, token, i - kBiases, in_place, remote);
          // A summer may ask for a term again.
          if (remote && i > counted) traffic.moved += piece.bytes, counted = i;
          return term;
        });
        if (has(p, kDirect)) traffic.book(p);
      }
      if (with_weights) sum_weights(p, p.call.weights_out + token * top_k, top_k, weights_of);
    };
    if (p.step.part != kPartEarly) each_piece(p, unsummed(p), blockIdx.x, gridDim.x, move);
    else if constexpr (Summer::kBulk) progress.sound(p) ? each_ready_piece(p, progress, move) : void();
  }
  if (has(p, kDirect)) traffic.end(p);
  end_move(p, progress.round, progress.live());
}

SHUNTER_USUAL_KERNEL(sum, kPlainWarps* kLanes) { sum<PlainSummer<BF16, 1, false>>(p); }
SHUNTER_USUAL_KERNEL(sum_nested, kNestedSumWarps* kLanes) { sum<PlainSummer<BF16, 2, true>>(p); }
SHUNTER_KERNEL(sum_nested_ieee, kNestedSumWarps* kLanes) { sum<PlainSummer<IEEE, 2, true>>(p); }
SHUNTER_KERNEL(sum_addends, kNestedSumWarps* kLanes) { sum<PlainSummer<BF16, 2, true>, true>(p); }

#if SHUNTER_HOPPER
SHUNTER_USUAL_KERNEL(sum_bulk, kSumWarps* kLanes) { sum<BulkSummer<BF16, 0>>(p); }
SHUNTER_USUAL_KERNEL(sum_grouped_bulk, kNestedSumWarps* kLanes) { sum<BulkSummer<BF16, 1>>(p); }
SHUNTER_KERNEL(sum_nested_bulk, kNestedSumWarps* kLanes) { sum<BulkSummer<BF16, 2>>(p); }
SHUNTER_KERNEL(sum_nested_ieee_bulk, kNestedSumWarps* kLanes) { sum<BulkSummer<IEEE, 2>>(p); }
#endif

}  // namespace shunter
