// The wait step, the only kernel that depends on another rank. It has one block,
// and ends on arrival, on abort or at its deadline. It is the twin of wait.go in
// package round.
#include "clerk.cuh"
#include "step.cuh"
#include "tally.cuh"

namespace shunter {

// A spinning thread looks at the clock and at the host's words once in so many turns.
constexpr int kSpinsPerCheck = 64;

// Sender is a word that a wait needs, and the rank that writes it.
struct Sender {
  int rank;
  const uint32_t* word;
};

SHUNTER_INLINE int sender_count(const Params& p) {
  return p.step.scope == kScopeAll ? p.group.ranks + p.group.link_count : p.group.node_size;
}

SHUNTER_INLINE Sender sender_of(const Params& p, int i, uint32_t round) {
  if (const int link = i - p.group.ranks; link >= 0) return {p.group.links[link].rank, &p.group.link_mail[link * kSlots + slot_of(round)].tag};
  const int rank = p.step.scope == kScopeAll ? i : member(p, i);
  const Mail& mail = p.group.peers[rank].mail[slot_of(round)];
  return {rank, p.step.scope == kScopeSettled ? &mail.settled : &mail.tag};
}

SHUNTER_INLINE const Letter& letter_of(const Params& p, int rank, uint32_t round) {
  return p.group.peers[rank].mail[slot_of(round)].letter;
}

// Waiter is what the threads of a wait share.
struct Waiter {
  // ending holds a verdict and, from kRankShift, the rank that it blames.
  static constexpr int kRankShift = 8;
  uint32_t ending;
  int refusing, differing, unready, most_tokens;
  Summary summary;
  char* boxes[kMaxRanks];

  SHUNTER_INLINE void reset() {
    ending = kVerdictNone;
    refusing = differing = unready = kMaxRanks;
    most_tokens = 0;
  }

  SHUNTER_INLINE void await(const Params& p, uint32_t round, int64_t timeout_ns) {
    const uint64_t start = ptx::now_ns();
    const uint32_t tag = tag_of(round);
    for (int i = threadIdx.x; i < sender_count(p); i += blockDim.x) {
      const Sender sender = sender_of(p, i, round);
      if (i < p.group.ranks) boxes[i] = parcel_of(p, p.group.peers[i], round);
      int64_t waited = 0;
      for (uint32_t spins = 1; ptx::load_acquire(sender.word) != tag; spins++) {
        ptx::pause();
        if (p.call.waited) waited = ptx::now_ns() - start;
        if (spins % kSpinsPerCheck) continue;
        uint32_t found = kVerdictNone;
        // A rank is marked gone after its last letter, so look in that order.
        if (ptx::load_acquire(&p.group.board->gone[sender.rank / 32]) >> sender.rank % 32 & 1) found = kVerdictGone | sender.rank << kRankShift;
        else if (int64_t(ptx::now_ns() - start) >= timeout_ns) found = kVerdictTimeout;
        if (ptx::load_relaxed(&p.group.board->abort)) found = kVerdictAborted;
        if (ptx::load_acquire(sender.word) == tag) break;
        if (atomicCAS(&ending, kVerdictNone, found) != kVerdictNone || found != kVerdictNone) return;
      }
      if (waited && i < p.group.ranks) p.call.waited[sender.rank] += waited;
    }
  }

  // fail reports that the wait ended without its mail.
  SHUNTER_INLINE void fail(const Params& p, uint32_t round) {
    __shared__ uint32_t missing[kMaxRanks / 32];
    if (threadIdx.x < kMaxRanks / 32) missing[threadIdx.x] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < sender_count(p); i += blockDim.x) {
      const Sender sender = sender_of(p, i, round);
      if (ptx::load_acquire(sender.word) != tag_of(round)) atomicOr(&missing[sender.rank / 32], 1u << sender.rank % 32);
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    p.group.state->broken = 1;
    Report& report = p.group.board->failure;
    describe(p, report, round, ending % (1 << kRankShift), ending >> kRankShift);
    for (int i = 0; i < kMaxRanks / 32; i++) report.missing[i] = missing[i];
    ptx::store_release(&p.group.board->failed, 1);
  }

  SHUNTER_INLINE static void describe(const Params& p, Report& report, uint32_t round, int verdict, int rank) {
    report.verdict = verdict, report.round = round, report.kind = terms_of(p).kind, report.scope = p.step.scope, report.rank = rank;
  }

  // read_letters looks at the letters of all ranks, for judge.
  SHUNTER_INLINE void read_letters(const Params& p, uint32_t round) {
    for (int rank = threadIdx.x; rank < p.group.ranks; rank += blockDim.x) {
      const Header first = letter_of(p, 0, round).header, header = letter_of(p, rank, round).header;
      uint32_t ours[sizeof(Terms) / 4], theirs[sizeof(Terms) / 4], difference = header.plan != first.plan;
      memcpy(ours, &first.terms, sizeof ours);
      memcpy(theirs, &header.terms, sizeof theirs);
#pragma unroll
      for (int i = 0; i < int(sizeof(Terms) / 4); i++) difference |= ours[i] ^ theirs[i];
      if (header.fault.code == kFaultUndispatched) atomicMin(&unready, rank);
      else if (header.fault.code != kFaultNone) atomicMin(&refusing, rank);
      else if (difference) atomicMin(&differing, rank);
      atomicMax(&most_tokens, int(header.tokens));
      if (const Peer& peer = p.group.peers[rank]; has(p, kDirect) && peer.lane < 0) {
        char* base = p.call.shared_bases[peer.local];
        p.group.windows[peer.local] = {base + header.rows_at, base + header.scales_at};
      }
    }
  }

  SHUNTER_INLINE int judge(int& rank) const {
    if ((rank = refusing) < kMaxRanks) return kVerdictRefused;
    if ((rank = differing) < kMaxRanks && unready != 0) return kVerdictMismatch;
    return (rank = unready) < kMaxRanks ? kVerdictRefused : kVerdictNone;
  }

  // refuse is for one thread. It reports a refusal with the letter of a rank,
  // whose fault it replaces if it is given one.
  SHUNTER_INLINE static void refuse(const Params& p, uint32_t round, int verdict, int rank, const Fault* fault) {
    Board& board = *p.group.board;
    const uint32_t reported = ptx::load_relaxed(&board.refusals);
    // A host that refuses a call has its error already.
    if (reported != ptx::load_acquire(&board.collected) || p.call.letter.header.fault.code == kFaultReason) return;
    describe(p, board.refusal, round, verdict, rank);
    board.refusal.first = letter_of(p, 0, round).header;
    const uint64_t* from = reinterpret_cast<const uint64_t*>(&letter_of(p, rank, round));
#pragma unroll 1
    for (int i = 0; i < int(sizeof(Letter) / 8); i++) reinterpret_cast<uint64_t*>(&board.refusal.letter)[i] = from[i];
    if (fault) board.refusal.letter.header.fault = *fault;
    ptx::store_release(&board.refusals, reported + 1);
  }

  // read_counts tallies the plan, and returns whether the output has room.
  SHUNTER_INLINE bool read_counts(const Params& p, uint32_t round) {
    const Plan& plan = p.call.plan;
    const uint64_t name = plan.head->name;
    tally(p, boxes, summary);
    const bool fits = summary.rows <= plan.max_rows, dispatch = terms_of(p).kind == kKindDispatch;
    if (threadIdx.x == 0) {
      if (!name) plan.head->name = kNamed | round;
      if (fits && dispatch) plan.head->dispatched = 1;
      if (fits && !dispatch) p.group.board->summary = {summary.rows, summary.arrivals, summary.relayed, most_tokens};
      if (!fits) {
        plan.head->fault = {kFaultOverflow, int(plan.max_rows), summary.rows};
        refuse(p, round, kVerdictRefused, p.group.rank, &plan.head->fault);
      }
    }
    if (fits && dispatch) publish(p, true);
    for (int i = threadIdx.x; i < plan.local_experts && !dispatch; i += blockDim.x) p.group.counts[i] = plan.totals[plan.first_expert + i];
    return fits;
  }

  // run returns whether the call has gone well so far, on this rank.
  SHUNTER_INLINE bool run(const Params& p, uint32_t round, int64_t timeout_ns) {
    const bool judges = p.step.wave == 0 && p.step.scope == kScopeAll;
    await(p, round, timeout_ns);
    __syncthreads();
    ptx::release_successor();
    if (ending != kVerdictNone) return fail(p, round), false;
    if (!judges) return fault_of(p).code == kFaultNone;
    read_letters(p, round);
    __syncthreads();
    int rank;
    const int verdict = judge(rank);
    if (verdict == kVerdictNone) return terms_of(p).kind == kKindCombine || read_counts(p, round);
    if (threadIdx.x == 0) ticket_of(p).stopped = 1, refuse(p, round, verdict, rank, nullptr);
    return false;
  }
};

// spoil makes sure that nobody takes a failed call's outputs for results.
SHUNTER_INLINE void spoil(const Params& p) {
  const Call& c = p.call;
  if (terms_of(p).kind == kKindDispatch) {
    publish(p, false);
    blank_ids(p, 0, threadIdx.x, blockDim.x);
  }
  if (terms_of(p).kind != kKindCombine) return;
  for (int64_t i = threadIdx.x; i < int64_t(c.plan.tokens) * c.hidden; i += blockDim.x) at<uint16_t>(c.out, 2 * i) = kNaN;
  for (int i = threadIdx.x; i < c.plan.tokens * terms_of(p).top_k && c.out_side; i += blockDim.x) c.out_side[i] = __uint_as_float(kNaN32);
}

SHUNTER_KERNEL(wait, kWaitWarps* kLanes) {
  __shared__ Waiter waiter;
  if (threadIdx.x == 0) waiter.reset();
  ptx::await_predecessor();
  const Progress progress = progress_of(p);
  Gate& gate = p.group.board->gate;
  const bool expired = p.group.gated && ptx::load_relaxed(&gate.open) == kGateExpired;
  __syncthreads();
  if (p.group.gated && threadIdx.x == 0) ptx::store_relaxed(&gate.open, kGateShut);
  const bool well = progress.live && waiter.run(p, progress.round, expired ? 0 : p.group.timeout_ns);
  if (!well && p.step.last) spoil(p);
}

// arm asks the host to open the gate before a wait once that will not spin.
SHUNTER_KERNEL(arm, kLanes) {
  ptx::await_predecessor();
  if (threadIdx.x != 0) return;
  const Progress progress = progress_of(p);
  Gate& gate = p.group.board->gate;
  gate.round = progress.round, gate.scope = p.step.scope;
  ptx::store_release(progress.live ? &gate.armed : &gate.open, 1);
}

}  // namespace shunter
