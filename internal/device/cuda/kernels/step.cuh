// How a kernel learns its round, and signals once all its blocks are done. These
// are the twins of signal.go in package round.
#pragma once

#include "address.cuh"

namespace shunter {

SHUNTER_INLINE Ticket& ticket_of(const Params& p) { return p.group.state->tickets[p.call.ticket]; }

// fault_of returns this rank's reason to refuse the call, if it has one.
SHUNTER_INLINE Fault fault_of(const Params& p) {
  if (p.call.letter.header.fault.code != kFaultNone) return p.call.letter.header.fault;
  const Head head = *p.call.plan.head;
  if (head.fault.code == kFaultNone && !head.dispatched && terms_of(p).kind == kKindCombine) return {kFaultUndispatched, 0, 0};
  return head.fault;
}

// sound tells whether the plan can be trusted to send the step's wave.
SHUNTER_INLINE bool sound(const Params& p) { return p.step.wave > 0 || fault_of(p).code == kFaultNone; }

struct Progress {
  uint32_t round;
  // live is false once the call or the group has failed.
  bool live;
};

SHUNTER_INLINE Progress progress_of(const Params& p) {
  const State& state = *p.group.state;
  const Ticket& ticket = ticket_of(p);
  const bool sends = (p.step.signals & kSignalNode) != 0;
  const uint32_t* round = sends ? &state.next : &ticket.rounds[p.step.wave & 1];
  const uint32_t stopped = sends && p.step.wave == 0 ? 0 : ticket.stopped;
  return {*round, (state.broken | stopped) == 0};
}

// begin_move starts a kernel that never waits for a peer, so that the next one
// may as well get ready.
SHUNTER_INLINE Progress begin_move(const Params& p) {
  ptx::await_predecessor();
  ptx::release_successor();
  return progress_of(p);
}

// header_of completes the call's header.
SHUNTER_INLINE Header header_of(const Params& p) {
  Header header = p.call.letter.header;
  if (header.fault.code == kFaultReason) return header;
  header.fault = fault_of(p);
  header.plan = p.call.plan.head->name;
  return header;
}

SHUNTER_INLINE void write_letter(const Params& p, Letter& to, const Header& header) {
  to.header = header;
  if (header.fault.code != kFaultReason) return;
#pragma unroll 1
  for (int i = 0; i < kReasonBytes; i++) to.reason[i] = p.call.letter.reason[i];
}

SHUNTER_INLINE Run parcel_run(const Params& p, const Link& link) {
  const Geometry& geometry = p.call.geometry;
  const Range packed = packed_window(p, link.node);
  const int64_t skip = p.step.wave > 0 ? geometry.parcel_at : 0;
  return {geometry.out_at + other(link.node, p.group.node) * geometry.box_bytes + skip, link.my_lane * geometry.box_bytes + skip,
          geometry.entries_at + int64_t(packed.end - packed.first) * geometry.far.stride - skip};
}

SHUNTER_INLINE void return_runs(const Params& p, const Link& link, Run (&runs)[2]) {
  const Geometry& geometry = p.call.geometry;
  const Range range = relayed_window(p, link.lane);
  if (range.first == range.end) return;
  int start = range.first, rows = range.end - range.first, ring = terms_of(p).wave_tokens;
  if (has(p, kForward)) {
    const Relayed* tokens = lane_tokens(p, link.lane);
    start = tokens[range.first].return_at;
    rows = tokens[range.end - 1].return_at + tokens[range.end - 1].returns - start;
    ring = geometry.block_rows;
  }
  start %= ring;
  const int64_t from = geometry.out_at + link.lane * geometry.box_bytes, to = other(p.group.node, link.node) * geometry.box_bytes;
  const int64_t stride = geometry.return_stride, before = min(rows, ring - start);
  runs[0] = {from + start * stride, to + start * stride, before * stride};
  runs[1] = {from, to, (rows - before) * stride};
}

// ring writes a waybill for every link and rings the proxy's bell.
SHUNTER_INLINE void ring(const Params& p, uint32_t round, const Header& header) {
  const bool sends = p.step.wave > 0 || header.fault.code == kFaultNone, combine = header.terms.kind == kKindCombine;
  const int64_t slot = slot_of(round) * p.group.wire_bytes;
  for (int i = lane_id(); i < p.group.link_count; i += kLanes) {
    const Link link = p.group.links[i];
    Run runs[2] = {};
    if (sends && !combine && link.my_lane >= 0) runs[0] = parcel_run(p, link);
    if (sends && combine && link.lane >= 0) return_runs(p, link, runs);
    Waybill& bill = p.group.waybills[i * kSlots + slot_of(round)];
    write_letter(p, bill.letter, header);
    for (int j = 0; j < 2; j++) bill.runs[j] = {runs[j].from + slot, runs[j].to + slot, runs[j].bytes};
  }
  __syncwarp();
  if (lane_id() != 0) return;
  p.group.board->after_node[slot_of(round)] = header.terms.flags & kForward;
  ptx::store_release(&p.group.board->bells[slot_of(round)], tag_of(round));
}

// signal gives the step's signals. One warp calls it, after it has observed the
// end of all the step's writes; the releases then carry those to the system.
SHUNTER_INLINE void signal(const Params& p, uint32_t round) {
  const uint32_t signals = p.step.signals;
  const Header header = header_of(p);
  if (signals & kSignalNode && lane_id() == 0) {
    p.group.state->next = round + 1;
    ticket_of(p).rounds[p.step.wave & 1] = round;
    ticket_of(p).stopped = 0;
    atomicAdd(reinterpret_cast<unsigned long long*>(&p.group.state->peer_bytes), (p.group.node_size - 1ull) * sizeof(Header));
  }
  for (int local = lane_id(); local < p.group.node_size && signals & (kSignalNode | kSignalSettled); local += kLanes) {
    Mail& mail = p.group.peers[member(p, local)].post[slot_of(round)];
    if (signals & kSignalNode) {
      write_letter(p, mail.letter, header);
      mail.settled = 0;
    }
    ptx::store_release(signals & kSignalNode ? &mail.tag : &mail.settled, tag_of(round));
  }
  __syncwarp();
  if (signals & kSignalLinks) ring(p, round, header);
}

// end_move ends a kernel whose stores, bulk ones too, have all completed. Each
// thread says how many bytes it moved to or from other ranks. The block that
// ends last gives the step's signals.
SHUNTER_INLINE void end_move(const Params& p, const Progress& progress, unsigned long long moved) {
  __shared__ unsigned long long moved_by_warp[kLanes];
  moved = running_sum(moved);
  if (lane_id() == kLanes - 1) moved_by_warp[warp_id()] = moved;
  __syncthreads();
  if (warp_id() == warp_count() - 1) {
    moved = running_sum(lane_id() < warp_count() ? moved_by_warp[lane_id()] : 0);
    if (lane_id() == kLanes - 1 && moved) atomicAdd(reinterpret_cast<unsigned long long*>(&p.group.state->peer_bytes), moved);
  }
  if (warp_id() != 0 || !p.step.signals || !progress.live) return;
  int last = 1;
  if (lane_id() == 0 && gridDim.x > 1) {
    ptx::fence_device();
    last = atomicInc(&ticket_of(p).finished, gridDim.x - 1) == gridDim.x - 1;
    if (last) ptx::fence_device();
  }
  __syncwarp();
  if (from_lane(last, 0)) signal(p, progress.round);
}

}  // namespace shunter
