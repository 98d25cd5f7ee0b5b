// The wait step, the only kernel that depends on another rank. It has one block,
// and ends on arrival, on abort or at its deadline. It is the twin of wait.go in
// package round.
#include "metadata.cuh"
#include "active_mask.cuh"
#include "step.cuh"
#include "stopwatch.cuh"
#include "offsets.cuh"

namespace shunter {

// A spinning thread looks at the clock and at the host's words once in so many turns.
constexpr int kSpinsPerCheck = 64;

// Sender is a rank that a wait needs, with its mailboxes by slot.
struct Sender {
  // via is the relay that its header needs, or the rank itself. If packet is set, the
  // two are a source and its relay, in either order, and the mailbox is that between them.
  int rank, via;
  const Mailbox* mailbox;
  bool packet;

  // excused tells whether an active mask lets the wait end without this sender. A rank that is itself masked
  // must not run ahead of one of its node that has yet to learn of that, and still reads its slots.
  // Nor may it reuse slots that its writes to other nodes still read.
  SHUNTER_INLINE bool excused(const Params& p, const ActiveMask& active) const {
    const auto in = [](const uint32_t* set, int rank) { return ptx::load_acquire(&set[rank / 32]) >> rank % 32 & 1; };
    if (packet && in(active.excluded, via)) return true;
    return in(active.excluded, rank) &&
           (!ptx::load_relaxed(&active.alone) || in(p.group.control_block->out, rank) || (node_of(p, rank) == p.group.node && has_revoked(p, rank)));
  }

  // word is the one to wait for. Unless whole is set, a wait for all ranks needs only what has opened the round.
  SHUNTER_INLINE const uint32_t* word(const Params& p, uint32_t round, bool whole) const {
    const Mailbox& its = mailbox[slot_of(round)];
    return p.step.scope == kScopeSettled ? &its.settled : p.step.scope == kScopeAll && whole ? &its.tag : &its.opened;
  }
};

// direct_count returns the number of ranks that are waited for as such. The links follow those.
SHUNTER_INLINE int direct_count(const Params& p) { return p.step.scope == kScopeAll || p.step.scope == kScopeHeaders ? p.group.ranks : p.group.node_size; }

SHUNTER_INLINE int sender_count(const Params& p) {
  const bool links = p.group.nodes > 1 && (p.step.scope == kScopeAll || p.step.scope == kScopeRelay);
  return direct_count(p) + (links ? peek(p.group.state->link_count) : 0);
}

SHUNTER_INLINE Sender sender_of(const Params& p, int i) {
  if (const int link = i - direct_count(p); link >= 0) return {p.group.links[link].rank, p.group.links[link].rank, &p.group.link_mailbox[link * kSlots], false};
  const int rank = direct_count(p) == p.group.ranks ? i : member(p, i);
  return {rank, p.group.peers[rank].via, p.group.peers[rank].mailbox, false};
}

// packet_sender is for a group with standbys, where each header comes directly and names the
// relay that gets the packet. It returns no mailbox if a link's header is not there, or names none.
SHUNTER_INLINE Sender packet_sender(const Params& p, int link, uint32_t round) {
  const Mailbox& mailbox = p.group.link_mailbox[link * kSlots + slot_of(round)];
  const uint32_t route = ptx::load_acquire(&mailbox.tag) == tag_of(round) ? mailbox.header.fixed.route : 0;
  if (!route) return {};
  const int source = p.group.links[link].rank, relay = relay_of(route);
  // A diagnosis looks at a source's own relay by itself, but knows of no standby.
  const bool standby = relay != p.group.peers[source].via;
  return {standby ? relay : source, standby ? source : relay, &p.group.peers[relay].link_mailbox[channel_of(route) * kSlots], true};
}

// FirstPoll is a thread's first poll of a sender. Each sender has a thread for every
// slot, so that the poll need not wait until the round has been read.
struct FirstPoll {
  int senders;
  Sender sender;
  uint32_t word;
};

// Reader is a thread's part in comparing the headers with this rank's own. Each header
// has a thread for every word that matters, which is quicker by far than one for all.
class Reader {
 public:
  // This part may overlap with the predecessor.
  SHUNTER_INLINE explicit Reader(const Params& p) : first_(p.group.peers[min(int(threadIdx.x / kReaders), p.group.ranks - 1)].mailbox) {
    const int reader = min(int(threadIdx.x % kReaders), kFaultWord + 2);
    word_ = reader > kFaultWord ? kPlanWord + reader - kFaultWord - 1 : reader;
    own_ = reader < kFaultWord ? reinterpret_cast<const uint32_t*>(&signature_of(p))[reader] : kFaultNone;
  }

  // odd tells whether a header has a fault, or differs.
  SHUNTER_INLINE bool odd(const Params& p, const Progress& progress, bool degraded) const {
    const uint32_t own = word_ < kPlanWord ? own_ : progress.head.name >> 32 * (word_ - kPlanWord);
    const auto differs = [&](const Mailbox* mailbox) { return reinterpret_cast<const uint32_t*>(&mailbox[slot_of(progress.round)].header.fixed)[word_] != own; };
    if (!degraded && p.group.ranks * kReaders <= blockDim.x) return differs(first_);
    bool odd = false;
    // Each header is a trip to host memory, so several are read at once.
#pragma unroll 8
    for (int rank = threadIdx.x / kReaders; rank < p.group.ranks; rank += blockDim.x / kReaders) {
      if (!degraded || !excluded(p, rank)) odd |= differs(p.group.peers[rank].mailbox);
    }
    return odd;
  }

 private:
  static constexpr int kReaders = 16, kFaultWord = offsetof(FixedHeader, fault.code) / 4, kPlanWord = offsetof(FixedHeader, plan) / 4;
  static_assert(kFaultWord == sizeof(Signature) / 4 && kFaultWord + 2 < kReaders && kFaultWord < kPlanWord);

  const Mailbox* const first_;
  int word_;
  uint32_t own_;
};

SHUNTER_INLINE bool gone(const Params& p, int rank) { return ptx::load_acquire(&p.group.control_block->gone[rank / 32]) >> rank % 32 & 1; }

SHUNTER_INLINE bool judges(const Params& p) { return p.step.wave == 0 && p.step.scope == kScopeAll; }

SHUNTER_INLINE bool differ(const FixedHeader& a, const FixedHeader& b) {
  uint32_t ours[sizeof(Signature) / 4], theirs[sizeof(Signature) / 4], difference = a.plan != b.plan;
  memcpy(ours, &a.signature, sizeof ours);
  memcpy(theirs, &b.signature, sizeof theirs);
#pragma unroll
  for (int i = 0; i < int(sizeof(Signature) / 4); i++) difference |= ours[i] ^ theirs[i];
  return difference != 0;
}

SHUNTER_INLINE int lowest_included(const Params& p) {
  int rank = 0;
  while (excluded(p, rank)) rank++;
  return rank;
}

// Waiter is what the threads of a wait share.
struct Waiter {
  // ending holds a WaitResult and, from kRankShift, the rank that it blames.
  static constexpr int kRankShift = 8;
  uint32_t ending;
  int refusing, differing, unready, most_tokens;
  // missing has a bit for each rank that is late, and shown tells whether the control block may have
  // any. A wait on the host leaves them there if it gives up.
  uint32_t missing[kMaxRanks / 32];
  bool shown;
  // evicted is set if the host had evicted a rank when the kernel began, or has
  // since excused one that was late. Any other eviction is left to the next wait.
  bool evicted;
  // awaited is the rank that any thread saw missing last, or -1.
  volatile int awaited;
  Summary summary;
  char* stagings[kMaxRanks];

  SHUNTER_INLINE void reset(const Params& p) {
    if (threadIdx.x < kMaxRanks / 32) missing[threadIdx.x] = 0;
    if (threadIdx.x != 0) return;
    ending = kWaitNone;
    refusing = differing = unready = kMaxRanks;
    most_tokens = 0;
    shown = p.group.gated;
    evicted = p.group.shrinks && ptx::load_acquire(&p.group.control_block->active_mask.evicted);
    awaited = -1;
  }

  // show puts a late rank on the control block, or takes it off. Threads may overwrite
  // each other's news there, which their next call corrects.
  SHUNTER_INLINE void show(const Params& p, uint32_t round, int rank, bool late) {
    Stall& stall = p.group.control_block->stall;
    const uint32_t bit = 1u << rank % 32;
    const uint32_t others = late ? atomicOr(&missing[rank / 32], bit) : atomicAnd(&missing[rank / 32], ~bit);
    stall.missing[rank / 32] = late ? others | bit : others & ~bit;
    stall.round = round, stall.kind = signature_of(p).kind, stall.scope = p.step.scope;
    shown = true;
    ptx::store_release(&stall.waiting, 1);
  }

  SHUNTER_INLINE static void hide(const Params& p) {
    if (threadIdx.x == 0) ptx::store_relaxed(&p.group.control_block->stall.waiting, 0);
    if (threadIdx.x < kMaxRanks / 32) p.group.control_block->stall.missing[threadIdx.x] = 0;
  }

  // spin waits for a sender that has not arrived, and returns whether it did.
  SHUNTER_INLINE bool spin(const Params& p, const Sender& sender, uint32_t round, Stopwatch& watch, int64_t timeout_ns, bool charged, bool whole) {
    const uint32_t* word = sender.word(p, round, whole);
    int64_t waited = 0, due = kStallNs;
    for (uint32_t spins = 1; ptx::load_acquire(word) != tag_of(round); spins++) {
      awaited = sender.rank;
      ptx::pause();
      if (charged || spins % kSpinsPerCheck == 0) waited = watch.read();
      if (spins % kSpinsPerCheck) continue;
      if (waited >= due) show(p, round, sender.rank, true), due += kStallNs;
      if (p.group.shrinks && sender.excused(p, p.group.control_block->active_mask)) {
        evicted = true;
        break;
      }
      uint32_t found = kWaitNone;
      // A rank is marked gone after its last header, so look in that order.
      if (gone(p, sender.rank)) found = kWaitGone | sender.rank << kRankShift;
      else if (gone(p, sender.via)) found = kWaitGone | sender.via << kRankShift;
      else if (watch.expired(p, timeout_ns)) found = kWaitTimeout;
      if (ptx::load_relaxed(&p.group.control_block->abort)) found = kWaitAborted;
      if (ptx::load_acquire(word) == tag_of(round)) break;
      if (atomicCAS(&ending, kWaitNone, found) != kWaitNone || found != kWaitNone) return false;
    }
    if (due > kStallNs) show(p, round, sender.rank, false);
    if (charged) p.call.waited[sender.rank] += waited;
    return true;
  }

  // await waits for this thread's senders. Its first has been looked at already.
  SHUNTER_INLINE void await(const Params& p, const Progress& progress, const FirstPoll& first_poll, int64_t timeout_ns, bool whole) {
    const uint32_t round = progress.round;
    const int first = threadIdx.x / kSlots, stride = blockDim.x / kSlots;
    Stopwatch watch;
    for (int i = first_poll.word == tag_of(round) ? first + stride : first; i < first_poll.senders && threadIdx.x % kSlots == slot_of(round); i += stride) {
      const Sender sender = i == first ? first_poll.sender : sender_of(p, i);
      if (progress.degraded && sender.excused(p, active_mask_of(p))) continue;
      watch.read();
      if (!spin(p, sender, round, watch, timeout_ns, p.call.waited && i < direct_count(p), whole)) return;
    }
  }

  // await_packets waits until the relays that the headers name have their packets.
  SHUNTER_INLINE void await_packets(const Params& p, uint32_t round, int64_t timeout_ns) {
    Stopwatch watch;
#pragma unroll 1
    for (int i = threadIdx.x; i < link_count(p); i += blockDim.x) {
      const Sender sender = packet_sender(p, i, round);
      if (!sender.mailbox || sender.excused(p, active_mask_of(p))) continue;
      watch.read();
      if (!spin(p, sender, round, watch, timeout_ns, false, true)) return;
    }
  }

  // follow_mask takes masked ranks out of the later steps, and returns whether there are any.
  SHUNTER_INLINE bool follow_mask(const Params& p, uint32_t round, int64_t timeout_ns) {
    // A combine reads only this rank's own slots, which others stop writing to once they mask it.
    const bool outward = signature_of(p).kind != kKindCombine;
    if (outward && p.group.nodes > 1) {
      if (!__syncthreads_or(ending != kWaitNone)) await_packets(p, round, timeout_ns);
      __syncthreads();
    }
    if (!(outward && check_revoked(p)) && !evicted) return false;
    apply_evictions(p);
    if (threadIdx.x == 0 && ending == kWaitNone) {
      // The end of this round would free a slot to which a masked rank may yet write.
      const Writer writer = p.group.state->writers[slot_of(round - 2)];
      if (writer.found && int32_t(round - 2 - writer.round) >= 0) ending = kWaitGone | writer.rank << kRankShift;
      else if (has(p, kNeedsAll)) ending = kWaitGone;
    }
    __syncthreads();
    return true;
  }

  // find_stagings notes where each source's packet will be. It begins with the threads that await takes last.
  SHUNTER_INLINE void find_stagings(const Params& p, uint32_t round, const Peer& first) {
    const int thread = blockDim.x - 1 - threadIdx.x;
    if (thread < p.group.ranks) stagings[thread] = packet_of(p, first, round);
#pragma unroll 1
    for (int rank = thread + blockDim.x; rank < p.group.ranks; rank += blockDim.x) stagings[rank] = packet_of(p, p.group.peers[rank], round);
  }

  // note_sources drops the staging buffers of sources that are excluded, and notes the tokens and
  // the shared buffer of the others. Most decode calls need none of that.
  SHUNTER_INLINE void note_sources(const Params& p, uint32_t round, bool degraded) {
    if (!degraded && signature_of(p).kind != kKindCount && !has(p, kDirect)) return;
#pragma unroll 1
    for (int rank = blockDim.x - 1 - threadIdx.x; rank < p.group.ranks; rank += blockDim.x) {
      if (degraded && excluded(p, rank)) {
        stagings[rank] = nullptr;
        continue;
      }
      const Peer peer = p.group.peers[rank];
      const FixedHeader& fixed = peer.mailbox[slot_of(round)].header.fixed;
      if (signature_of(p).kind == kKindCount) atomicMax(&most_tokens, int(fixed.tokens));
      if (has(p, kDirect) && peer.channel < 0) {
        char* base = p.call.shared_bases[peer.local];
        p.group.windows[peer.local] = {base + fixed.rows_at, base + fixed.scales_at};
      }
    }
  }

  // fail reports that the wait ended without all its headers. Only then does it take the wait
  // off the control block, so that a status poll never finds it passed or lacking nobody.
  SHUNTER_INLINE void fail(const Params& p, uint32_t round) {
    if (threadIdx.x < kMaxRanks / 32) missing[threadIdx.x] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < sender_count(p); i += blockDim.x) {
      Sender sender = p.group.shrinks && i >= p.group.ranks ? packet_sender(p, i - p.group.ranks, round) : Sender{};
      if (!sender.mailbox) sender = sender_of(p, i);
      if (ptx::load_acquire(sender.word(p, round, true)) == tag_of(round) || sender.excused(p, active_mask_of(p))) continue;
      atomicOr(&missing[sender.rank / 32], 1u << sender.rank % 32);
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    p.group.state->broken = 1;
    if (p.group.nodes > 1) take_relays_back(p);
    Report& report = p.group.control_block->failure;
    describe(p, report, round, ending % (1 << kRankShift), ending >> kRankShift);
    for (int i = 0; i < kMaxRanks / 32; i++) report.missing[i] = missing[i];
    ptx::store_release(&p.group.control_block->failed, 1);
    ptx::store_release(&p.group.control_block->stall.waiting, 0);
  }

  // take_relays_back leaves the proxy no relay to start, and outlasts one that it has started.
  // The caller may free a plan as soon as its call has failed.
  SHUNTER_INLINE static void take_relays_back(const Params& p) {
    const uint64_t since = ptx::now_ns();
#pragma unroll 1
    for (Relay& relay : p.group.state->relays) {
      const uint32_t base = peek(relay.owner) / kRelayOwners * kRelayOwners;
      const uint32_t owner = atomicCAS(&relay.owner, base + kRelayByNone, base + kRelayByStep);
      while (owner == base + kRelayByProxy && ptx::load_acquire(&relay.ended) != owner && int64_t(ptx::now_ns() - since) < p.group.timeout_ns) ptx::pause();
    }
  }

  SHUNTER_INLINE static void describe(const Params& p, Report& report, uint32_t round, int result, int rank) {
    report.result = result, report.round = round, report.kind = signature_of(p).kind, report.scope = p.step.scope, report.rank = rank;
    report.serial = p.call.serial;
  }

  // overwritten tells whether a header that had arrived has since been wiped or replaced.
  // That happens to a rank that stands still while the others go on without it.
  SHUNTER_INLINE static bool overwritten(const Params& p, uint32_t round) {
    bool changed = false;
    ptx::fence_system();
    for (int rank = threadIdx.x; rank < p.group.ranks; rank += blockDim.x) {
      changed |= !excluded(p, rank) && ptx::load_acquire(sender_of(p, rank).word(p, round, !p.tiling.streams)) != tag_of(round);
    }
    return __syncthreads_or(changed);
  }

  enum Outcome { kAgreed, kRefused, kOverwritten };

  // judge finds the rank to blame for a round with an odd header, if there is one.
  // All headers agree if only this rank's plan has changed since.
  SHUNTER_INLINE Outcome judge(const Params& p, uint32_t round) {
    const int lowest = lowest_included(p);
    for (int rank = threadIdx.x; rank < p.group.ranks; rank += blockDim.x) {
      if (excluded(p, rank)) continue;
      const FixedHeader& fixed = header_of(p, rank, round).fixed;
      if (fixed.fault.code == kFaultUndispatched) atomicMin(&unready, rank);
      else if (fixed.fault.code != kFaultNone && fixed.fault.code != kFaultStray) atomicMin(&refusing, rank);
      else if (differ(fixed, header_of(p, lowest, round).fixed)) atomicMin(&differing, rank);
      else if (fixed.fault.code == kFaultStray) atomicMin(&unready, rank);
    }
    __syncthreads();
    if (overwritten(p, round)) {
      if (threadIdx.x == 0) refusing = differing = unready = kMaxRanks;
      return kOverwritten;
    }
    if (min(refusing, min(differing, unready)) == kMaxRanks) return kAgreed;
    if (threadIdx.x != 0) return kRefused;
    const bool mismatch = refusing == kMaxRanks && differing < kMaxRanks && header_of(p, lowest, round).fixed.fault.code != kFaultUndispatched;
    call_state_of(p).stopped = 1;
    refuse(p, round, mismatch ? kWaitMismatch : kWaitRefused, mismatch ? differing : refusing < kMaxRanks ? refusing : unready, nullptr);
    return kRefused;
  }

  // refuse is for one thread. It reports a refusal with the header of a rank,
  // whose fault it replaces if it is given one.
  SHUNTER_INLINE static void refuse(const Params& p, uint32_t round, int result, int rank, const Fault* fault) {
    ControlBlock& control = *p.group.control_block;
    const uint32_t reported = ptx::load_relaxed(&control.refusals);
    // A host that refuses a call has its error already.
    if (reported != ptx::load_acquire(&control.collected) || p.call.header.fixed.fault.code == kFaultReason) return;
    describe(p, control.refusal, round, result, rank);
    const int lowest = lowest_included(p);
    control.refusal.lowest = lowest, control.refusal.first = header_of(p, lowest, round).fixed;
    const uint64_t* from = reinterpret_cast<const uint64_t*>(&header_of(p, rank, round));
#pragma unroll 1
    for (int i = 0; i < int(sizeof(Header) / 8); i++) reinterpret_cast<uint64_t*>(&control.refusal.header)[i] = from[i];
    if (fault) control.refusal.header.fixed.fault = *fault;
    ptx::store_release(&control.refusals, reported + 1);
  }

  // read_counts computes the offsets of the plan, and returns whether the output has room.
  SHUNTER_INLINE bool read_counts(const Params& p, const Progress& progress) {
    const Plan& plan = p.call.plan;
    const bool fits = compute_offsets(p, stagings, summary), dispatch = signature_of(p).kind == kKindDispatch;
    if (threadIdx.x == 0) {
      if (!progress.head.name) plan.head->name = kNamed | p.group.plan_prefix | progress.round;
      const bool truncated = opts(p, kTruncates) && summary.rows > plan.max_rows;
      if (fits && dispatch) plan.head->dispatched = truncated ? kTruncated : 1;
      if (p.call.count_outputs.overflow) *p.call.count_outputs.overflow = truncated;
      if (fits && !dispatch) p.group.control_block->summary = {summary.rows, summary.arrivals, summary.relayed, most_tokens};
      if (!fits) {
        plan.head->fault = {kFaultOverflow, int(plan.max_rows), summary.rows};
        refuse(p, progress.round, kWaitRefused, p.group.rank, &plan.head->fault);
      }
    }
    for (int i = threadIdx.x; i < plan.local_experts && !dispatch; i += blockDim.x) p.group.counts[i] = plan.totals[plan.first_expert + i];
    if (fits && !dispatch) {
      __syncthreads();
      if (threadIdx.x == 0) ptx::store_release(&p.group.control_block->counted, 1);
    }
    return fits;
  }

  // count_waves notes the waves that the ranks' tokens need. A call that will be refused needs one.
  SHUNTER_INLINE void count_waves(const Params& p, uint32_t round) {
    const FixedHeader first = header_of(p, lowest_included(p), round).fixed;
    bool odd = false;
#pragma unroll 1
    for (int rank = threadIdx.x; rank < p.group.ranks; rank += blockDim.x) {
      if (excluded(p, rank)) continue;
      const FixedHeader fixed = header_of(p, rank, round).fixed;
      odd |= fixed.fault.code != kFaultNone || differ(fixed, first);
      atomicMax(&most_tokens, int(fixed.tokens));
    }
    const int size = signature_of(p).wave_tokens;
    if (odd = __syncthreads_or(odd); threadIdx.x == 0) call_state_of(p).waves = odd ? 1 : max((most_tokens + size - 1) / size, 1);
    ptx::fence_device();
    __syncthreads();
  }

  // pass_early is for the wait of a combine that runs beside the kernels before it. It returns true, and lets
  // the sum go on, if all headers soon come and agree. It reports nothing, since an earlier wait may yet do so.
  SHUNTER_INLINE bool pass_early(const Params& p, const Progress& progress, const Reader& reader) {
    const auto soon = [&](bool whole) {
      bool late = false;
      const uint64_t since = ptx::now_ns();
#pragma unroll 1
      for (int i = threadIdx.x; i < sender_count(p) && !late; i += blockDim.x) {
        const Sender sender = sender_of(p, i);
        for (; !late && ptx::load_acquire(sender.word(p, progress.round, whole)) != tag_of(progress.round); ptx::pause()) {
          late = ptx::now_ns() - since > kEarlyPatienceNs, awaited = sender.rank;
        }
      }
      return !__syncthreads_or(late);
    };
    if (judges(p) && (!soon(false) || __syncthreads_or(reader.odd(p, progress, false)))) return false;
    ptx::release_successor();
    if (!soon(true)) return false;
    clear_successor(p, progress.round);
    if (threadIdx.x == 0) stamp(p, progress.round, awaited == p.group.rank ? -1 : awaited);
    return true;
  }

  // stream is the second part of a wait that streams, after run for a wait for all ranks and in its place for a relay's.
  SHUNTER_INLINE bool stream(const Params& p, const Progress& progress, FirstPoll first_poll, bool well, int64_t timeout_ns) {
    if (p.step.scope != kScopeAll) {
      reset_arriving(p);
      ptx::release_successor();
      watch_returns(p, progress.round, awaited);
    } else if (signature_of(p).kind == kKindDispatch) {
      clear_successor(p, progress.round);
      if (well) watch_packets(p, progress.round, awaited);
    }
    first_poll.word = 0;
    await(p, progress, first_poll, timeout_ns, true);
    __syncthreads();
    const bool failed = ending != kWaitNone;
    if (threadIdx.x == blockDim.x - 2 * kLanes) stamp(p, progress.round, awaited);
    if (failed) fail(p, progress.round);
    else if (shown) hide(p);
    end_arriving(p, failed);
    return well && !failed;
  }

  // run returns whether the call has gone well so far, on this rank.
  SHUNTER_INLINE bool run(const Params& p, const Progress& progress, FirstPoll first_poll, const Reader& reader, int64_t timeout_ns) {
    // Overwritten headers prove nothing, so this rank then lacks them as if it had come late.
#pragma unroll 1
    for (Outcome outcome = kOverwritten; outcome == kOverwritten; first_poll.word = 0) {
      await(p, progress, first_poll, timeout_ns, !p.tiling.streams);
      __syncthreads();
      const bool degraded = (p.group.shrinks && follow_mask(p, progress.round, timeout_ns)) || progress.degraded;
      // In a group that shrinks, the active mask and the routes are not final yet.
      // A kernel that runs beside this one must not miss a failure.
      if (p.step.scope == kScopeHeaders && ending == kWaitNone) count_waves(p, progress.round);
      if (!p.group.shrinks && !(p.tiling.beside && ending != kWaitNone)) ptx::release_successor();
      if (threadIdx.x == blockDim.x - 2 * kLanes && (!p.tiling.streams || ending != kWaitNone)) stamp(p, progress.round, awaited);
      if (ending != kWaitNone) return fail(p, progress.round), false;
      if (shown) hide(p);
      if (!judges(p)) break;
      const bool odd = reader.odd(p, progress, degraded);
      note_sources(p, progress.round, degraded);
      outcome = __syncthreads_or(odd) ? judge(p, progress.round) : kAgreed;
      if (outcome == kRefused) return false;
    }
    if (p.group.shrinks && p.call.plan.routes && p.step.scope == kScopeAll) {
      if (signature_of(p).kind != kKindCombine) {
        if (judges(p)) note_routes(p, progress.round, stagings);
      } else if (!check_returns(p, progress.round) && has(p, kNeedsAll)) {
        if (threadIdx.x == 0) ending = kWaitGone;
        return fail(p, progress.round), false;
      }
    }
    if (p.group.shrinks) ptx::release_successor();
    if (!judges(p)) return progress.fault(p).code == kFaultNone;
    return signature_of(p).kind == kKindCombine || read_counts(p, progress);
  }
};

// poison makes sure that nobody takes a failed call's outputs for results.
SHUNTER_INLINE void poison(const Params& p) {
  const Call& c = p.call;
  if (signature_of(p).kind == kKindDispatch) {
    retract(p);
    blank_ids(p, 0, threadIdx.x, blockDim.x);
  }
  if (signature_of(p).kind != kKindCombine) return;
  // In halves, a NaN of FP32 is one of all ones and then the NaN of the other types.
  const uint16_t half = signature_of(p).element == kElementFP32 && threadIdx.x % 2 == 0 ? uint16_t(kNaN32) : kNaN;
  for (int64_t i = threadIdx.x; i < int64_t(c.plan.tokens) * signature_of(p).row_bytes / 2; i += blockDim.x) at<uint16_t>(c.out, 2 * i) = half;
  for (int i = threadIdx.x; i < c.plan.tokens * signature_of(p).top_k && c.weights_out; i += blockDim.x) c.weights_out[i] = __uint_as_float(kNaN32);
}

// prefetch_choices asks for what the sum after this wait reads first.
SHUNTER_INLINE void prefetch_choices(const Params& p) {
  const int top_k = signature_of(p).top_k, first = wave_range(p).first * top_k, choices = wave_range(p).end * top_k - first;
  prefetch(p, p.call.plan.choices + first, choices * sizeof(Choice));
  if (p.call.weights) prefetch(p, p.call.weights + first, choices * sizeof(float));
}

// shut_gate shuts the gate behind the wait, and tells whether the host's wait expired.
SHUNTER_INLINE bool shut_gate(const Params& p) {
  uint32_t* open = &p.group.control_block->gate.open;
  const bool expired = threadIdx.x == 0 && ptx::load_relaxed(open) == kGateExpired;
  if (threadIdx.x == 0) ptx::store_relaxed(open, kGateShut);
  return __syncthreads_or(expired);
}

SHUNTER_USUAL_KERNEL(wait, kOffsetWarps* kLanes) {
  __shared__ Waiter waiter;
  if (!p.step.last && !p.group.gated && pass_over(p)) return;
  if (p.tiling.leads) ptx::release_successor();
  waiter.reset(p);
  // What only the host changes is looked up while the predecessor ends.
  const Reader reader(p);
  const Peer source = p.group.peers[min(int(blockDim.x - 1 - threadIdx.x), p.group.ranks - 1)];
  FirstPoll first_poll = {sender_count(p), {}, 0};
  if (threadIdx.x / kSlots < first_poll.senders) first_poll.sender = sender_of(p, threadIdx.x / kSlots);
  const uint32_t* word = first_poll.sender.mailbox ? first_poll.sender.word(p, threadIdx.x, !p.tiling.streams) : nullptr;
  for (int offset = 0; word && offset < offsetof(Mailbox, header.reason); offset += 32) {
    ptx::prefetch(reinterpret_cast<const char*>(&first_poll.sender.mailbox[slot_of(threadIdx.x)]) + offset);
  }
  prefetch_progress(p);
  prefetch_awaited(p);
  if (signature_of(p).kind == kKindDispatch && p.call.plan.head) prefetch_offsets(p);
  if (signature_of(p).kind == kKindCombine && p.call.plan.head) prefetch_choices(p);
  __syncthreads();
  follow_predecessor(p);
  const bool for_relay = p.step.scope == kScopeNode || p.step.scope == kScopeRelay;
  if (p.tiling.streams && p.tiling.beside && !for_relay) {
    note_begin();
    const Progress early = progress_of(p);
    const bool passed = !__syncthreads_or(!early.live() || early.degraded || left_out(p)) && waiter.pass_early(p, early, reader);
    ptx::await_predecessor();
    if (passed) return;
    ptx::fence_device();
  }
  const Progress progress = progress_of(p);
  if (p.tiling.streams && !for_relay) reset_arriving(p);
  note_begin();
  if (word) first_poll.word = ptx::load_acquire(word);
  if (p.group.gated && threadIdx.x == 0) waiter.awaited = note_gate(p);
  const bool expired = p.group.gated && shut_gate(p);
  waiter.find_stagings(p, progress.round, source);
  const int64_t timeout_ns = expired ? 0 : p.group.timeout_ns;
  bool runs = progress.live() && !left_out(p);
  if (for_relay) {
    // The proxy starts a relay only once all that it needs is there.
    const uint32_t owner = peek(p.group.state->relays[progress.round % kRelayBuffers].owner);
    runs = !__syncthreads_or(!runs || owner == progress.round * kRelayOwners + kRelayByProxy);
    if (runs && threadIdx.x == 0) ptx::store_relaxed(&p.group.control_block->relaying[slot_of(progress.round)], tag_of(progress.round));
  }
  bool well = runs || (progress.live() && progress.fault(p).code == kFaultNone);
  if (runs && !(p.tiling.streams && for_relay)) well = waiter.run(p, progress, first_poll, reader, timeout_ns);
  if (p.tiling.streams && runs && waiter.ending == kWaitNone) well = waiter.stream(p, progress, first_poll, well, timeout_ns);
  // The next step does not wait for this one's end, and must see a failure.
  if (p.tiling.streams && !for_relay && !left_out(p)) clear_successor(p, progress.round);
  outlast_predecessor(p);
  if (!well && p.step.last) poison(p);
}

// arm asks the host to open the gate before a wait once that will not spin.
SHUNTER_KERNEL(arm, kLanes) {
  ptx::await_predecessor();
  if (threadIdx.x != 0) return;
  const Progress progress = progress_of(p);
  p.group.recorder->armed_ns = ptx::now_ns();
  Gate& gate = p.group.control_block->gate;
  gate.round = progress.round, gate.scope = p.step.scope, gate.kind = signature_of(p).kind;
  ptx::store_release(progress.live() && !left_out(p) ? &gate.armed : &gate.open, 1);
}

}  // namespace shunter
