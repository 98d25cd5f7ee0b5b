// How a kernel learns its round, and signals once all its blocks are done. These
// are the twins of signal.go in package round.
#pragma once

#include "descriptors.cuh"
#include "link.cuh"
#include "record.cuh"

namespace shunter {

// sums_in_place tells whether a combine reads the rows of this rank's own tokens where they lie.
// Only a return knows which rows were dropped, so a truncated plan sends all through the slot.
SHUNTER_INLINE bool sums_in_place(const Params& p, const Head& head) { return opts(p, kInPlace) && head.dispatched != kTruncated; }

// plan_is_sound is for a combine, before await_predecessor. Any other plan may hold anything.
SHUNTER_INLINE bool plan_is_sound(const Params& p) {
  const ActiveMask& active = active_mask_of(p);
  const Progress progress = {0, peek(p.group.state->broken), 0, *p.call.plan.head, peek(active.number), 0, peek(active.channels)};
  return progress.live() && progress.fault(p).code == kFaultNone;
}

SHUNTER_INLINE void prefetch_progress(const Params& p) {
  if (threadIdx.x != 0) return;
  ptx::prefetch(p.group.state), ptx::prefetch(&call_state_of(p));
  if (p.call.plan.head) ptx::prefetch(p.call.plan.head);
  prefetch_stamp(p);
}

// prefetch has the whole grid of a small step ask for some bytes, if they exist.
SHUNTER_INLINE void prefetch(const Params& p, const void* from, int64_t bytes) {
  if (!p.tiling.small || !from) return;
  for (int64_t i = (threadIdx.x * gridDim.x + blockIdx.x) * 128; i < bytes; i += gridDim.x * blockDim.x * 128) {
    ptx::prefetch(static_cast<const char*>(from) + i);
  }
}

// follow_predecessor ends the part of a kernel that only prepares. A kernel that runs beside
// its predecessor has been started by it, so all kernels before that one have ended.
SHUNTER_INLINE void follow_predecessor(const Params& p) {
  p.tiling.beside ? ptx::fence_device() : ptx::await_predecessor();
}

// outlast_predecessor makes sure that whoever waits for the end of this kernel has waited for all before it.
SHUNTER_INLINE void outlast_predecessor(const Params& p) {
  if (p.tiling.beside && blockIdx.x == 0) ptx::await_predecessor();
}

// unsummed returns the tokens that a sum has left, up to the end of the step's wave. Those of
// the wave before may be among them, but a sum has finished all earlier waves.
SHUNTER_INLINE Range unsummed(const Params& p) {
  const Range wave = wave_range(p);
  if (p.step.part == kPartWhole) return wave;
  const int earlier = min(max(p.step.wave - p.tiling.earlier_waves, 0) * signature_of(p).wave_tokens, wave.first);
  return {min(max(int(p.group.state->early.unsummed), earlier), wave.end), wave.end};
}

// open_round is for the first thread of each block of a step that sends. It writes what later
// kernels need if they start before the signal, and only then lets the next one start.
SHUNTER_INLINE void open_round(const Params& p, const Progress& progress) {
  if (blockIdx.x == 0 && progress.live()) {
    call_state_of(p).rounds[p.step.wave & 1] = progress.round;
    call_state_of(p).stopped = 0;
    if (p.group.nodes > 1 && p.step.signals & kSignalOpened) {
      p.group.state->relays[progress.round % kRelayBuffers].owner = progress.round * kRelayOwners + kRelayByNone;
    } else if (Early& early = p.group.state->early; p.tiling.chunks) {
      early.first = p.step.wave > 0 ? unsummed(p).first : 0;
      // A rank that refuses the call sums nothing early.
      early.unsummed = progress.sound(p) ? wave_range(p).end : 0;
      early.taken = 0, early.awaited = -1;
    }
    ptx::fence_device();
  }
  if (p.tiling.leads) ptx::release_successor();
}

SHUNTER_INLINE Progress begin_move(const Params& p) {
  prefetch_progress(p);
  follow_predecessor(p);
  if (p.tiling.leads && !p.tiling.opens) ptx::release_successor();
  const Progress progress = progress_of(p);
  note_begin();
  if (p.tiling.opens && threadIdx.x == 0) open_round(p, progress);
  return progress;
}

SHUNTER_INLINE Mailbox* post_to(const Params& p, int local, uint32_t round) {
  return local < p.group.node_size ? &p.group.peers[member(p, local)].post[slot_of(round)] : nullptr;
}

// post_headers has the last warp of the first block write the headers and the descriptors of a step
// that sends. Nobody reads them before end_move adds the tags.
SHUNTER_INLINE void post_headers(const Params& p, const Progress& progress) {
  if (blockIdx.x != 0 || warp_id() != warp_count() - 1 || !progress.live() || !(p.step.signals & kSignalNode)) return;
  for (int local = lane_id(); local < p.group.node_size; local += kLanes) {
    Mailbox* mailbox = post_to(p, local, progress.round);
    write_header(p, mailbox->header, header_of(p, progress));
    mailbox->settled = p.step.signals & kSignalSettled ? tag_of(progress.round) : 0;
  }
  if (p.group.nodes > 1 && p.step.signals & kSignalLinks) describe(p, progress);
}

// kIDChanged is set in a call state's count of finished blocks by a block that has found a
// changed id. The last block thus learns of it with no load of its own.
constexpr uint32_t kIDChanged = 1u << 31;

// refuse_changed_id is for the warp that signals. It clears the changed id in the
// call state, adds the fault to the headers that are about to be tagged, and returns it.
SHUNTER_INLINE Fault refuse_changed_id(const Params& p, uint32_t round) {
  const int index = ~from_lane(lane_id() == 0 ? atomicExch(&call_state_of(p).changed, 0) : 0, 0);
  const Fault fault = {kFaultChangedID, index, p.call.ids[index]};
#pragma unroll 1
  for (int local = lane_id(); local < p.group.node_size; local += kLanes) post_to(p, local, round)->header.fixed.fault = fault;
  return fault;
}

// signal gives the step's signals if this block is the last to end. One warp
// calls it, after the block's last store. Each block releases its stores to the
// last one, which releases them all to the system. kRechecks is set for a kernel
// that calls recheck_ids.
template <bool kRechecks>
SHUNTER_INLINE void signal(const Params& p, uint32_t round) {
  const uint32_t signals = p.step.signals;
  Mailbox* mailbox = post_to(p, lane_id(), round);
  const bool counts = gridDim.x > 1 || (kRechecks && p.call.ids);
  const uint32_t before = lane_id() == 0 && counts ? ptx::count_in(&call_state_of(p).finished) : 0;
  const bool last = lane_id() == 0 && (kRechecks ? before & ~kIDChanged : before) == gridDim.x - 1;
  __syncwarp();
  if (!lanes_where(last)) return;
  const Fault found = kRechecks && lanes_where(before & kIDChanged) ? refuse_changed_id(p, round) : Fault{};
  const bool rings = p.group.nodes > 1 && (signals & (kSignalLinks | kSignalOpened)) == kSignalLinks;
  if (rings && found.code != kFaultNone) refuse_on_links(p, round, found);
  if (p.tiling.chunks) {
    for (int local = lane_id(); local < p.group.node_size; local += kLanes) ptx::store_relaxed(&post_to(p, local, round)->ready, 0);
  }
  if (rings && lane_id() == 0) set_hold(p, round);
  // One fence serves the doorbell and all mailboxes.
  ptx::fence_system();
  if (rings && lane_id() == 0) ptx::store_relaxed(&p.group.control_block->doorbells[slot_of(round)], tag_of(round));
  for (int local = lane_id(); mailbox && signals & (kSignalNode | kSignalSettled); mailbox = post_to(p, local += kLanes, round)) {
    if (p.group.nodes > 1 && signals & kSignalNode) ptx::store_relaxed(&mailbox->opened, tag_of(round));
    if (p.group.nodes == 1 || !(signals & kSignalOpened)) ptx::store_relaxed(signals & kSignalNode ? &mailbox->tag : &mailbox->settled, tag_of(round));
  }
  if (last) call_state_of(p).finished = 0;
  if (!(signals & kSignalNode) || lane_id() != 0) return;
  p.group.state->next = round + 1;
  call_state_of(p).rounds[p.step.wave & 1] = round;
  call_state_of(p).stopped = 0;
  count_moved(p, (p.group.node_size - 1) * sizeof(FixedHeader));
}

// end_move ends a kernel whose stores, bulk ones too, have all completed.
template <bool kRechecks = false>
SHUNTER_INLINE void end_move(const Params& p, uint32_t round, bool live) {
  // Warps draw their work, so one ends within a piece of the last.
  if (!p.step.signals && live && blockIdx.x == 0 && threadIdx.x == 0) stamp(p, round);
  if (p.step.signals) __syncthreads();
  ptx::release_successor();
  if (!p.step.signals) return outlast_predecessor(p);
  // The stamp costs nothing while another warp waits for its fences.
  if (live && blockIdx.x == 0 && threadIdx.x == blockDim.x - kLanes) stamp(p, round);
  if (warp_id() == 0 && live) signal<kRechecks>(p, round);
  outlast_predecessor(p);
}

}  // namespace shunter
