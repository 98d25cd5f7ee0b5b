// How a combine sums its first tokens while the rows of later ones are still on the link.
//
// A return takes its rows in the order of their tokens, and tells each rank how far it has
// got. The early sum runs beside it, and adds up the tokens for which all ranks have said so.
// It decides nothing: the wait and the sum that follow judge the round, and do whatever is left.
#pragma once

#include "step.cuh"

namespace shunter {

// Announcer is a warp's part in telling the ranks of its node how far a return has got. The positions
// of each_by_node are cut into chunks of equal size. A chunk has landed once all warps have left it.
// With several nodes the relays listen, so only the other nodes count.
class Announcer {
 public:
  SHUNTER_INLINE Announcer(const Params& p, const Work& work, Workers workers) : p(p), work_(work), warps_(workers.warps) {}

  // reach says that the warp moves no more arrivals with a lower position. If that takes it out
  // of a chunk, it first calls land, which waits for the warp's stores.
  template <class Land>
  SHUNTER_INLINE void reach(uint32_t position, uint32_t round, Land land) {
    if (!p.tiling.chunks) return;
    const uint32_t end = max(p.group.nodes - 1, 1) * work_.most, size = end / max(p.tiling.chunks, 1) + 1;
    // On one node the tag announces the last chunk.
    const int chunk = position < end ? int(position / size) : p.tiling.chunks - (p.group.nodes == 1);
    if (chunk == chunk_) return;
    land();
    __syncwarp();
    uint32_t* left = &p.group.state->early.left[lane_id()];
    const bool last = lane_id() >= chunk_ && lane_id() < chunk && ptx::count_in(left) == warps_ - 1;
    if (last) *left = 0;
    __syncwarp();
    if (const uint32_t landed = lanes_where(last)) announce(last_lane(landed) + 1, size, end, round);
    chunk_ = chunk;
  }

 private:
  SHUNTER_INLINE void announce(int chunks, uint32_t size, uint32_t end, uint32_t round) const {
    const uint32_t position = min(chunks * size, end), passed = position / max(work_.most, 1u), index = position - passed * work_.most;
    const uint32_t ending = p.group.nodes == 1 && chunks == p.tiling.chunks - 1 ? kReadyEnding : 0;
    for (int local = lane_id(); local < p.group.node_size; local += kLanes) {
      const int source = (p.group.node + 1 + passed) % p.group.nodes * p.group.node_size + local;
      const Source& to = work_.sources[source];
      const int token = int(index) < to.count ? arrival_at(p, to.first + index)[kArrivalToken] - source * p.call.plan.pitch : kMaxTokens;
      ptx::store_release(&post_to(p, local, round)->ready, (passed << kProgressShift) + token | ending);
    }
  }

  const Params& p;
  const Work& work_;
  const uint32_t warps_;
  int chunk_ = 0;
};

// Readiness is what a warp of an early sum knows of the ranks' returns.
class Readiness {
 public:
  SHUNTER_INLINE Readiness(const Params& p, const Progress& progress)
      : p(p), round_(progress.round), degraded_(progress.degraded), first_word_(word_of(lane_id())), ready_(wave_range(p).first) {}

  // poll returns whether more tokens are ready than before.
  SHUNTER_INLINE bool poll() {
    if (complete_) return false;
    uint32_t least = kMaxTokens;
    int missing = -1;
    bool own_missing = false, busy = false;
#pragma unroll 1
    for (int first = 0; first < 2 * p.group.ranks; first += kLanes) {
      const int i = first + lane_id();
      const uint32_t* word = first == 0 ? first_word_ : word_of(i);
      const uint32_t value = word ? ptx::load_acquire(word) : 0, tag = __shfl_xor_sync(kAllLanes, value, 1);
      if (!word || i % 2 == 0 || tag == tag_of(round_)) continue;
      least = min(least, value & ~kReadyEnding), missing = i / 2;
      own_missing |= missing == p.group.rank, busy |= !(value & kReadyEnding);
    }
    __syncwarp();
    least = __reduce_min_sync(kAllLanes, least), missing = __reduce_max_sync(kAllLanes, missing);
    complete_ = missing < 0, ending_ = !lanes_where(busy);
    if (!lanes_where(own_missing) && !complete_ && lane_id() == 0) p.group.state->early.awaited = missing;
    if (int(least) <= ready_) return false;
    ready_ = least;
    // Bulk copies will read the rows.
    ptx::fence_async();
    return true;
  }

  // await waits until the rows of a token have landed. It gives up, and returns false, if no
  // rank has got further for a while: explaining a rank that is late is the wait's job.
  // If it yields, it also gives up once every return is in its last chunk.
  SHUNTER_INLINE bool await(int token, bool yields) {
    for (uint64_t since = ptx::now_ns(); !(yields && ending_);) {
      if (token < ready_) return true;
      ptx::doze();
      if (poll()) since = ptx::now_ns();
      else if (lanes_where(ptx::now_ns() - since > kEarlyPatienceNs)) break;
    }
    return false;
  }

 private:
  // Two lanes look at each rank: the first at its tag, and the second at how far it has got.
  SHUNTER_INLINE const uint32_t* word_of(int i) const {
    if (i / 2 >= p.group.ranks || (degraded_ && excluded(p, i / 2))) return nullptr;
    const Mailbox& mailbox = p.group.peers[i / 2].mailbox[slot_of(round_)];
    return i % 2 ? &mailbox.ready : &mailbox.tag;
  }

  const Params& p;
  const uint32_t round_;
  const bool degraded_;
  const uint32_t* const first_word_;
  int ready_;
  bool complete_ = false, ending_ = false;
};

// each_ready_piece deals out the pieces of an early sum, as each_piece does. Unless it is to
// finish, it ends with the returns, since the next step has the link to fill or more SMs to sum with.
template <class Move>
SHUNTER_INLINE void each_ready_piece(const Params& p, const Progress& progress, Move move) {
  Early& early = p.group.state->early;
  const uint32_t pieces = p.tiling.pieces, warps = warp_count() * gridDim.x;
  const int first = early.first, end = wave_range(p).end;
  Readiness readiness(p, progress);
  for (uint32_t number = warp_id() * gridDim.x + blockIdx.x; first + int(number / pieces) < end;) {
    const int token = first + number / pieces;
    if (lane_id() < signature_of(p).top_k) ptx::prefetch(&p.call.plan.choices[token * signature_of(p).top_k + lane_id()]);
    if (!readiness.await(token, !p.tiling.finishes && number >= warps)) {
      // Pieces are drawn in order, so all before the least that any warp leaves are done.
      if (lane_id() == 0) atomicMin(&early.unsummed, uint32_t(token));
      return;
    }
    move(token, int(number % pieces));
    const uint32_t drawn = lane_id() == 0 ? atomicAdd(&early.taken, 1u) : 0;
    readiness.poll();
    number = warps + from_lane(drawn, 0);
  }
}

}  // namespace shunter
