// What a kernel learns from the steps before it, and the header that follows from that.
#pragma once

#include "address.cuh"

namespace shunter {

// planned is false for a call that the host refuses, and in a pack that makes the plan.
SHUNTER_INLINE bool planned(const Params& p) { return p.call.plan.head && !p.tiling.routers; }

// Progress is what a kernel learns from the steps before it. It keeps the words
// as they were read, so that other loads can start before these have landed. Even
// a copy of one word into another would hold those up.
struct Progress {
  uint32_t round, broken, stopped;
  Head head;
  // These are the active mask's.
  uint32_t number, degraded;
  int channels;

  // live is false once the call or the group has failed.
  SHUNTER_INLINE bool live() const { return !(broken | stopped); }

  // fault returns this rank's reason to refuse the call, if it has one.
  SHUNTER_INLINE Fault fault(const Params& p) const {
    int code = head.fault.code;
    if (code == kFaultNone && planned(p) && head.active_mask != number) code = kFaultStale;
    if (code == kFaultNone && p.call.geometry.channels < channels) code = kFaultCramped;
    if (code == kFaultNone && !head.dispatched && signature_of(p).kind == kKindCombine) code = kFaultUndispatched;
    return {code, head.fault.where, head.fault.value};
  }

  // sound tells whether the plan can be trusted to send the step's wave.
  SHUNTER_INLINE bool sound(const Params& p) const { return live() && (p.step.wave > 0 || fault(p).code == kFaultNone); }
};

SHUNTER_INLINE Progress progress_of(const Params& p) {
  const State& state = *p.group.state;
  const CallState& call_state = call_state_of(p);
  const bool sends = (p.step.signals & kSignalNode) != 0;
  const ActiveMask& active = state.active_mask;
  Progress progress = {*(sends ? &state.next : &call_state.rounds[p.step.wave & 1]), state.broken, 0,
                       {0, p.call.header.fixed.fault, 0, 0}, active.number, active.degraded, active.channels};
  if (!sends || p.step.wave > 0) progress.stopped = call_state.stopped;
  if (planned(p)) progress.head = *p.call.plan.head;
  return progress;
}

// header_of completes the call's header.
SHUNTER_INLINE FixedHeader header_of(const Params& p, const Progress& progress) {
  FixedHeader fixed = p.call.header.fixed;
  fixed.fault = progress.fault(p);
  fixed.plan = progress.head.name;
  return fixed;
}

SHUNTER_INLINE void write_header(const Params& p, Header& to, const FixedHeader& fixed) {
  to.fixed = fixed;
  if (fixed.fault.code != kFaultReason) return;
#pragma unroll 1
  for (int i = 0; i < kReasonBytes; i++) to.reason[i] = p.call.header.reason[i];
}

// left_out tells whether the call has turned out not to need the step. The wait that finds
// that lets no kernel start before, so this may come before await_predecessor.
SHUNTER_INLINE bool left_out(const Params& p) {
  if (!(p.step.min_waves | p.step.max_waves)) return false;
  const int waves = peek(call_state_of(p).waves);
  return waves < p.step.min_waves || (p.step.max_waves && waves > p.step.max_waves);
}

// pass_over begins a kernel, which must return at once if it returns true.
SHUNTER_INLINE bool pass_over(const Params& p) {
  if (!left_out(p)) return false;
  if (p.tiling.hurries) ptx::release_successor();
  if (blockIdx.x == 0) ptx::await_predecessor();
  return true;
}

}  // namespace shunter
