// The flight recorder: the twin of record.go in package cpu. Kernels write it with
// plain stores and additions that nothing waits for.
#pragma once

#include "address.cuh"

namespace shunter {

// begin_ns is when the block began its step. Only its first thread uses it, and
// keeps it in shared memory to spare the registers.
SHUNTER_INLINE uint64_t& begin_ns() {
  __shared__ uint64_t time;
  return time;
}

SHUNTER_INLINE void note_begin() {
  if (threadIdx.x == 0) begin_ns() = ptx::now_ns();
}

// note_gate has a wait begin when its gate was armed, and returns the rank that the
// host saw missing last. The first thread calls it.
SHUNTER_INLINE int note_gate(const Params& p) {
  begin_ns() = p.group.recorder->armed_ns;
  return int(ptx::load_relaxed(&p.group.board->gate.awaited)) - 1;
}

SHUNTER_INLINE void add_total(uint64_t& total, uint64_t n) { atomicAdd(reinterpret_cast<unsigned long long*>(&total), static_cast<unsigned long long>(n)); }

SHUNTER_INLINE int phase_of(const Params& p) { return p.step.op + p.step.scope; }

SHUNTER_INLINE Stamp& stamp_of(const Params& p, uint32_t round) {
  return p.group.recorder->stamps[round % kRecordedRounds * kPhases + phase_of(p)];
}

// A kernel does not end before its additions have, so their totals are fetched
// beforehand. One thread calls prefetch_stamp, and a whole wait prefetch_counts.
SHUNTER_INLINE void prefetch_stamp(const Params& p) {
  const Totals& totals = p.group.recorder->totals;
  ptx::prefetch(&totals.steps[phase_of(p)]), ptx::prefetch(&totals.step_ns[phase_of(p)]);
}

SHUNTER_INLINE void prefetch_counts(const Params& p) {
  const Totals& totals = p.group.recorder->totals;
  const int i = threadIdx.x * 4;
  if (i < p.group.ranks) ptx::prefetch(&totals.awaited_ns[i]), ptx::prefetch(&totals.received[i]);
  if (i < min(p.call.plan.local_experts, kRecordedExperts)) ptx::prefetch(&totals.expert_rows[i]);
}

// stamp notes the end of the step. The first thread of one block calls it.
SHUNTER_INLINE void stamp(const Params& p, uint32_t round, int awaited = -1) {
  const int64_t begin = begin_ns(), end = ptx::now_ns();
  stamp_of(p, round) = {begin, end, p.step.wave, terms_of(p).kind, uint16_t(terms_of(p).experts), int16_t(awaited), round};
  Totals& totals = p.group.recorder->totals;
  add_total(totals.steps[phase_of(p)], 1);
  add_total(totals.step_ns[phase_of(p)], end - begin);
  if (awaited >= 0) add_total(totals.awaited_ns[awaited], end - begin);
}

// stamp_route ends a route, which belongs to the next round. A second kernel
// prolongs the stamp of the first.
SHUNTER_INLINE void stamp_route(const Params& p, bool second) {
  if (blockIdx.x != 0 || threadIdx.x != 0 || p.group.state->broken) return;
  if (!second) return stamp(p, p.group.state->next);
  const int64_t end = stamp_of(p, p.group.state->next).end_ns = ptx::now_ns();
  add_total(p.group.recorder->totals.step_ns[kOpRoute], end - begin_ns());
}

// note_load notes the rows that a dispatch has counted for one of this rank's experts.
SHUNTER_INLINE void note_load(const Params& p, uint32_t round, int local, int rows) {
  if (terms_of(p).kind != kKindDispatch || local >= kRecordedExperts) return;
  p.group.recorder->loads[round % kRecordedRounds * kRecordedExperts + local] = rows;
  add_total(p.group.recorder->totals.expert_rows[local], rows);
}

// note_received notes the tokens that a dispatch brings this rank from a source.
SHUNTER_INLINE void note_received(const Params& p, int source, int tokens) {
  if (terms_of(p).kind != kKindDispatch) return;
  add_total(p.group.recorder->totals.received[source], int64_t(tokens) * (terms_of(p).row_bytes + 4 * terms_of(p).scale_words));
}

}  // namespace shunter
