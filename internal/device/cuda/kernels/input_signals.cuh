// How a return takes its rows in the order in which another kernel finishes them.
#pragma once

#include "stopwatch.cuh"
#include "work.cuh"

namespace shunter {

// SignalWait is a warp's wait for input signals. It is the twin of signals.go in package cpu.
class SignalWait {
 public:
  SHUNTER_INLINE SignalWait(const Params& p, uint32_t round) : p(p), round_(round) {}

  // raised tells whether a row of the input is finished.
  SHUNTER_INLINE bool raised(uint32_t row) {
    const InputSignals& signals = p.call.input_signals;
    const uint32_t stride = signature_of(p).expert_stride;
    index_ = row / stride * signals.expert_words + row % stride / signals.block_rows;
    seen_ = ptx::load_acquire(signals.words + index_);
    return seen_ == signals.value;
  }

  // rest follows a look at which none of the waiting lanes has found a row. It returns false if the warp is to give up.
  SHUNTER_INLINE bool rest(uint32_t waiting) {
    ptx::doze();
    if (++rests_ % kRestsPerCheck) return true;
    const int index = from_lane(index_, first_lane(waiting)), seen = from_lane(seen_, first_lane(waiting));
    return !lanes_where(lane_id() == 0 && hopeless(index, seen));
  }

  // end follows the last row of a warp that has not given up.
  SHUNTER_INLINE void end() const {
    if (shown_ && !peek(p.group.state->broken)) ptx::store_relaxed(&p.group.control_block->unready.number, 0);
  }

 private:
  static constexpr int kRestsPerCheck = 64;

  SHUNTER_INLINE bool hopeless(uint32_t index, uint32_t seen) {
    ControlBlock& control = *p.group.control_block;
    const bool stalled = watch_.read() >= kStallNs, expired = watch_.expired(p, p.group.timeout_ns);
    if (!stalled && !expired) return false;
    if (peek(p.group.state->broken)) return true;
    control.unready.seen = seen, control.unready.wanted = p.call.input_signals.value, shown_ = true;
    ptx::store_release(&control.unready.number, index + 1);
    const bool aborted = ptx::load_relaxed(&control.abort);
    if (!aborted && !expired) return false;
    if (atomicExch(&p.group.state->broken, 1)) return true;
    Report& report = control.failure;
    report.result = aborted ? kWaitAborted : kWaitTimeout, report.round = round_, report.kind = kKindCombine, report.scope = kScopeAll;
    report.serial = p.call.serial, report.missing[p.group.rank / 32] = 1u << p.group.rank % 32;
    ptx::store_release(&control.failed, 1);
    return true;
  }

  const Params& p;
  const uint32_t round_;
  Stopwatch watch_;
  uint32_t index_ = 0, seen_ = 0, rests_ = 0;
  bool shown_ = false;
};

// each_finished_row has the warp call move(source, row, position, piece) for each of its pieces of the rows that
// lie in the sources' ranges of arrivals. Each lane watches one piece of the rows of one arrival, so a row that is late
// holds up few others. It returns false if it has given up.
template <class Move>
SHUNTER_INLINE bool each_finished_row(const Params& p, const Work& work, Workers workers, uint32_t round, Move move) {
  const int top_k = signature_of(p).top_k, pieces = p.tiling.pieces;
  const int64_t items = int64_t(p.call.plan.bases[p.group.ranks]) * pieces;
  SignalWait wait(p, round);
  for (int64_t first = workers.warp; first < items; first += workers.warps * kLanes) {
    const int64_t item = first + lane_id() * workers.warps;
    const int index = item < items ? item / pieces : 0, piece = item % pieces;
    const int32_t* arrival = arrival_at(p, index);
    // An arrival in a gap, which an evicted source has left, may hold anything.
    const uint32_t source = uint32_t(arrival[kArrivalToken]) / p.call.plan.pitch;
    const bool due = item < items && source < uint32_t(p.group.ranks) && uint32_t(index - work.sources[source].first) < uint32_t(work.sources[source].count);
    uint32_t position = arrival[kArrivalReturn];
    for (int base = 0; base < top_k; base += kLanes) {
      const int32_t* rows = arrival + kArrivalRows + base;
      uint32_t all = 0;
      for (int k = 0; k < min(top_k - base, kLanes) && due; k++) all |= uint32_t(rows[k] >= 0) << k;
      for (uint32_t left = all, waiting; (waiting = lanes_where(left));) {
        uint32_t rest = left;
        while (rest && !wait.raised(rows[first_lane(rest)])) rest &= rest - 1;
        const uint32_t choice = rest & -rest, row = choice ? rows[first_lane(choice)] : 0, to = position + __popc(all & (choice - 1));
        uint32_t found = lanes_where(choice);
        if (!found && !wait.rest(waiting)) return false;
        // Other lanes and bulk copies will read the rows.
        __syncwarp();
        ptx::fence_async();
        for (left &= ~choice; found; found &= found - 1) {
          const int lane = first_lane(found);
          move(from_lane(source, lane), from_lane(row, lane), from_lane(to, lane), from_lane(piece, lane));
        }
      }
      position += __popc(all);
    }
  }
  wait.end();
  return true;
}

}  // namespace shunter
