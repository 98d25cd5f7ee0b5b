// The return step: writes a wave of the experts' rows to the blocks of their
// sources and relays, as they are or summed per token.
#include "early.cuh"
#include "fan_in.cuh"
#include "fan_out.cuh"
#include "input_signals.cuh"
#include "opening.cuh"

namespace shunter {

// moves_rows tells whether a source's rows go through its block at all.
SHUNTER_INLINE bool moves_rows(const Params& p, const Progress& progress, int source, int channel) {
  return !(source == p.group.rank && sums_in_place(p, progress.head)) && !(channel < 0 && has(p, kDirect));
}

// load_weight returns the summed weight of one choice of an arrival.
SHUNTER_INLINE float load_weight(const Params& p, int index, int choice) {
  const int row = arrival_at(p, index)[kArrivalRows + choice];
  if (row < 0 && (has(p, kByExpert) || opts(p, kOwnWeights))) return 0;
  return p.call.weights_in[has(p, kByExpert) ? row : int64_t(index) * signature_of(p).top_k + choice];
}

// return_weight writes such a weight beside the arrival's returned rows, and returns their number.
SHUNTER_INLINE int return_weight(const Params& p, char* block, int index, int choice, float value) {
  const int top_k = signature_of(p).top_k;
  const int32_t* arrival = arrival_at(p, index);
  const auto weight = [&](int sent) -> float& {
    return at<float>(block_row(p, block, arrival[kArrivalReturn] + sent), p.call.geometry.weights_at + 4 * choice);
  };
  if (has(p, kSumRanks)) return weight(0) = value, 1;
  int sent = 0;
  for (int k = 0; k < top_k; k++) {
    if (arrival[kArrivalRows + k] >= 0) weight(sent++) = k == choice ? value : 0;
  }
  return sent;
}

// prefetch_rows asks for the rows that the plan lists. The predecessor may still
// be writing the plan, so what is read here serves as a hint and no more.
SHUNTER_INLINE void prefetch_rows(const Params& p) {
#if SHUNTER_HOPPER
  const Plan& plan = p.call.plan;
  const uint32_t words = plan.arrival_words, i = threadIdx.x * gridDim.x + blockIdx.x;
  if (p.tiling.width < 16 || i >= plan.most_arrivals * words || i % words < kArrivalRows) return;
  const uint32_t arrivals = static_cast<volatile int32_t*>(plan.bases)[p.group.ranks], row = static_cast<volatile int32_t*>(plan.arrivals)[i];
  if (i / words < arrivals && row < plan.max_rows) ptx::bulk_prefetch(row_at(p, p.call.in, row), signature_of(p).row_bytes);
#endif
}

// prefetch_arrivals asks for the first of the arrivals, which a return searches before its first row.
SHUNTER_INLINE void prefetch_arrivals(const Params& p) {
  constexpr int kLineWords = 32;
  const int64_t word = int64_t(threadIdx.x * gridDim.x + blockIdx.x) * kLineWords;
  if (word < p.call.plan.most_arrivals * p.call.plan.arrival_words) ptx::prefetch(p.call.plan.arrivals + word);
}

// prefetch_arrival asks for the rows of one arrival. A whole warp calls it.
SHUNTER_INLINE void prefetch_arrival(const Params& p, int index) {
#if SHUNTER_HOPPER
  int row = lane_id() == 0 ? index : -1;
  if (has(p, kByExpert)) row = lane_id() < signature_of(p).top_k ? arrival_at(p, index)[kArrivalRows + lane_id()] : -1;
  if (row >= 0) ptx::bulk_prefetch(row_at(p, p.call.in, row), signature_of(p).row_bytes);
#endif
}

// return_arrivals deals out the items of a small call of one wave straight from
// the plan's arrivals, which saves looking up the range of each source first.
template <class Move>
SHUNTER_INLINE void return_arrivals(const Params& p, const Progress& progress, uint32_t parts, Move move) {
  const Plan& plan = p.call.plan;
  const uint32_t arrivals = plan.bases[p.group.ranks];
  for (uint32_t number = warp_id() * gridDim.x + blockIdx.x; number / parts < plan.most_arrivals; number += warp_count() * gridDim.x) {
    const int source = arrival_at(p, number / parts)[kArrivalToken] / plan.pitch;
    if (number / parts >= arrivals || !progress.sound(p)) return;
    move(source, number / parts, number % parts);
  }
}

// find_blocks is for the whole block. It notes where each source has its block in the first slot.
SHUNTER_INLINE void find_blocks(const Params& p, Work& work) {
  work.reset();
  work.gather(p.group.ranks, [&](int source) {
    const Peer peer = source_of(p, source, p.group.peers[source]);
    return Source{block_of(p, peer, 0), 0, 0, int16_t(peer.channel), peer.via != p.group.rank};
  });
}

// find_windows then adds each source's arrivals in the step's wave.
template <int kBits>
SHUNTER_INLINE void find_windows(const Params& p, Work& work) {
  work.gather(p.group.ranks, [&](int source) {
    const Range range = p.group.shrinks && !work.sources[source].base ? Range{} : arrival_window<kBits>(p, source);
    Source to = work.sources[source];
    to.first = range.first, to.count = range.end - range.first;
    return to;
  });
}

// return_step runs the step, with move(block, arrival, part) for each item. That
// returns the bytes that it wrote. kRechecks is set if the call may have ids, and
// kAnnounces if it may have an early sum.
template <bool kRechecks, bool kAnnounces, class Move, class Finish>
SHUNTER_INLINE void return_step(const Params& p, int parts, Move move, Finish finish) {
  __shared__ Work work;
  if (pass_over(p)) return;
  // Where relays sum, the first block opens the messages, and moves rows only if it is the only one.
  const bool opening = p.group.nodes > 1 && p.step.signals & kSignalOpened;
  const int spare = opening && gridDim.x > 1;
  const Workers workers = workers_in(blockIdx.x - spare, gridDim.x - spare);
  // A source that is evicted in the middle of a dispatch leaves gaps in the arrivals.
  const bool by_arrival = p.tiling.small && !opening && p.call.waves == 1 && !has(p, kSumsWeights) && !(p.group.shrinks && peek(active_mask_of(p).evicted));
  if (threadIdx.x == 0) ptx::prefetch(p.call.plan.bases);
  if (by_arrival) prefetch_rows(p);
  if (kAnnounces && p.tiling.chunks) prefetch_arrivals(p);
  if (kRechecks) prefetch_ids(p);
  find_blocks(p, work);
  // A later wave gets ready while the wait before it ends.
  const bool ready = kAnnounces && p.tiling.preloads && !__syncthreads_or(!plan_is_sound(p));
  if (ready) {
    find_windows<kAnnounces ? 3 : 1>(p, work);
    work.one({p.group.rank, p.group.ranks, p.group.ranks, parts, 0}, workers.warp, [&](Item item) { prefetch_arrival(p, work.sources[item.source].first + item.index); });
  }
  const Progress progress = begin_move(p);
  const auto block_for = [&](const Source& to) { return to.base + block_step(p, to.channel, progress.round); };
  Traffic traffic;
  const auto move_item = [&](int source, int index, int part) {
    const Source& to = work.sources[source];
    if (!moves_rows(p, progress, source, to.channel) || (p.group.shrinks && !to.base)) return;
    const int bytes = move(block_for(to), index, part);
    if (to.remote && lane_id() == 0) traffic.moved += bytes;
    traffic.book(p);
  };
  post_headers(p, progress);
  if (opening && blockIdx.x == 0 && progress.live()) open_messages(p, progress);
  if (by_arrival) {
    return_arrivals(p, progress, parts, move_item);
  } else if (progress.sound(p) && int(blockIdx.x) >= spare) {
    if (!ready) find_windows<kAnnounces ? 3 : 1>(p, work);
    Announcer announcer(p, work, workers);
    const auto reach = [&](uint32_t position) {
      if (kAnnounces) announcer.reach(position, progress.round, [&] { finish(), traffic.await(p); });
    };
    work.each_by_node(p, kAnnounces && p.tiling.chunks ? p.group.nodes : 1, parts, workers, reach, [&](Item item) {
      const Source& to = work.sources[item.source];
      const int index = to.first + item.index, choices = signature_of(p).top_k;
      if (!has(p, kSumsWeights) || item.part != 0) return move_item(item.source, index, item.part);
      // Summed weights go with an arrival's first part. They are loaded while its rows are, so the link does not wait for them.
      const float first = lane_id() < choices ? load_weight(p, index, lane_id()) : 0;
      move_item(item.source, index, item.part);
#pragma unroll 1
      for (int choice = lane_id(); choice < choices; choice += kLanes) {
        traffic.moved += 4 * to.remote * return_weight(p, block_for(to), index, choice, choice < kLanes ? first : load_weight(p, index, choice));
      }
    });
    reach(~0u);
  }
  if (kRechecks) recheck_ids(p, progress);
  finish();
  traffic.end(p);
  end_move<kRechecks>(p, progress.round, progress.live());
}

template <class Mover>
SHUNTER_INLINE void return_copies(const Params& p) {
  Mover rows(p);
  const int forks = p.tiling.forks;
  const auto move = [&](char* block, int index, int part) {
    const Piece piece = piece_of(p, part / forks);
    const int32_t* arrival = arrival_at(p, index);
    const int top_k = signature_of(p).top_k;
    const uint32_t position = arrival[kArrivalReturn];
    int sent = 0, bytes = 0;
    // By rank the arrival is the one row. By expert each choice of this rank has
    // one, and each fork takes its share of those.
    for (int base = 0; base < (has(p, kByExpert) ? top_k : 1); base += kLanes) {
      int row = lane_id() == 0 ? index : -1;
      if (has(p, kByExpert)) row = base + lane_id() < top_k ? arrival[kArrivalRows + base + lane_id()] : -1;
      for (uint32_t left = lanes_where(row >= 0); left; left &= left - 1, sent++) {
        if (sent % forks != part % forks) continue;
        rows.load(row_at(p, p.call.in, from_lane(row, first_lane(left))) + piece.offset, piece.bytes);
        rows.store(lane_id() == 0 ? block_row(p, block, position + sent) + piece.offset : nullptr);
        bytes += piece.bytes;
      }
    }
    return bytes;
  };
  return_step<true, Mover::kBulk>(p, p.tiling.pieces * forks, move, [&] { rows.finish(); });
}

// return_finished is return_copies for a call with input signals. If a block gives up, the step gives no signal.
template <class Mover>
SHUNTER_INLINE void return_finished(const Params& p) {
  __shared__ Work work;
  if (pass_over(p)) return;
  Mover rows(p);
  find_blocks(p, work);
  const Progress progress = begin_move(p);
  // Another block may give up at any time, so the threads must agree on what they have seen.
  bool live = !__syncthreads_or(!progress.live());
  post_headers(p, progress);
  if (p.group.nodes > 1 && p.step.signals & kSignalOpened && blockIdx.x == 0 && live) open_messages(p, progress);
  Traffic traffic;
  if (live && progress.sound(p)) {
    find_windows<1>(p, work);
    live = each_finished_row(p, work, workers_in(blockIdx.x, gridDim.x), progress.round, [&](int source, int row, uint32_t position, int number) {
      const Source& to = work.sources[source];
      const Piece piece = piece_of(p, number);
      rows.load(row_at(p, p.call.in, row) + piece.offset, piece.bytes);
      rows.store(lane_id() == 0 ? block_row(p, to.base + block_step(p, to.channel, progress.round), position) + piece.offset : nullptr);
      if (to.remote && lane_id() == 0) traffic.moved += piece.bytes;
      traffic.book(p);
    });
  }
  recheck_ids(p, progress);
  rows.finish();
  traffic.end(p);
  end_move<true>(p, progress.round, !__syncthreads_or(!live));
}

template <class Summer>
SHUNTER_INLINE void return_sums(const Params& p) {
  Summer summer(p);
  const auto move = [&](char* block, int index, int part) {
    const Piece piece = piece_of(p, part);
    const int32_t* arrival = arrival_at(p, index);
    summer.sum(block_row(p, block, arrival[kArrivalReturn]), piece, signature_of(p).top_k, [&](int choice) {
      const int row = arrival[kArrivalRows + choice];
      if (row < 0) return Term{};
      return Term{row_at(p, p.call.in, row), p.call.row_weights ? p.call.row_weights[row] : 1, 0};
    });
    return piece.bytes;
  };
  return_step<false, Summer::kBulk>(p, p.tiling.pieces, move, [] {});
}

SHUNTER_KERNEL(return_copies, kPlainWarps* kLanes) { return_copies<PlainMover>(p); }
SHUNTER_KERNEL(return_finished, kPlainWarps* kLanes) { return_finished<PlainMover>(p); }
SHUNTER_KERNEL(return_sums, kPlainWarps* kLanes) { return_sums<PlainSummer<BF16, 2, false>>(p); }
SHUNTER_KERNEL(return_sums_ieee, kPlainWarps* kLanes) { return_sums<PlainSummer<IEEE, 2, false>>(p); }

#if SHUNTER_HOPPER
SHUNTER_USUAL_KERNEL(return_copies_bulk, kCopyWarps* kLanes) { return_copies<BulkMover>(p); }
SHUNTER_KERNEL(return_finished_bulk, kCopyWarps* kLanes) { return_finished<BulkMover>(p); }
SHUNTER_USUAL_KERNEL(return_sums_bulk, kSumWarps* kLanes) { return_sums<BulkSummer<BF16, 0>>(p); }
SHUNTER_KERNEL(return_sums_ieee_bulk, kSumWarps* kLanes) { return_sums<BulkSummer<IEEE, 0>>(p); }
#endif

}  // namespace shunter
