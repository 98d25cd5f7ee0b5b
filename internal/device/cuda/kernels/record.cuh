// The flight recorder: the twin of record.go in package cpu. Kernels write it with
// plain stores and additions that nothing waits for.
#pragma once

#include "address.cuh"

namespace shunter {

// begin_ns is when the block began its step. Its first thread writes it.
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
  return int(ptx::load_relaxed(&p.group.control_block->gate.awaited)) - 1;
}

SHUNTER_INLINE void add_total(uint64_t& total, uint64_t n) { atomicAdd(reinterpret_cast<unsigned long long*>(&total), static_cast<unsigned long long>(n)); }

SHUNTER_INLINE int phase_of(const Params& p) { return p.step.op + (p.step.scope == kScopeRelay ? kScopeNode : p.step.scope); }

SHUNTER_INLINE Stamp& stamp_of(const Params& p, uint32_t round) {
  return p.group.recorder->stamps[round % kRecordedRounds * kPhases + phase_of(p)];
}

// A kernel does not end before its additions have, so their totals are fetched
// beforehand. One thread calls prefetch_stamp, and a whole wait prefetch_awaited.
SHUNTER_INLINE void prefetch_stamp(const Params& p) {
  const Totals& totals = p.group.recorder->totals;
  ptx::prefetch(&totals.steps[phase_of(p)]), ptx::prefetch(&totals.step_ns[phase_of(p)]);
}

SHUNTER_INLINE void prefetch_awaited(const Params& p) {
  if (const int rank = threadIdx.x * 4; rank < p.group.ranks) ptx::prefetch(&p.group.recorder->totals.awaited_ns[rank]);
}

// stamp_part does what a part of a wave adds to a stamp, and returns whether the step leaves
// one, as Stamped in package layout does. The early deliver and the rest count as one step.
// So do the wait of a combine and that part of its early sum which outlasts the return.
SHUNTER_INLINE bool stamp_part(const Params& p, int& awaited) {
  Early& early = p.group.state->early;
  Totals& totals = p.group.recorder->totals;
  if (p.step.part == kPartEarly) {
    if (p.step.op == kOpDeliver || p.step.op == kOpSum) add_total(p.step.op == kOpSum ? totals.early_sums : totals.early_delivers, 1);
    return p.step.op == kOpPack || p.step.op == kOpReturn;
  }
  if (p.step.op == kOpPack || p.step.scope == kScopeSettled) return false;
  if (p.step.op == kOpDeliver || (p.step.op == kOpWait && !p.tiling.beside)) begin_ns() = early.begin_ns;
  if (p.step.op == kOpWait && awaited < 0) awaited = early.awaited;
  return true;
}

// stamp notes the end of the step. One thread calls it, in the first block.
SHUNTER_INLINE void stamp(const Params& p, uint32_t round, int awaited = -1) {
  if (p.step.part != kPartWhole && !stamp_part(p, awaited)) return;
  int64_t begin = begin_ns();
  const int64_t end = ptx::now_ns();
  if (p.tiling.opens) p.group.state->early.begin_ns = end;
  if (p.step.op == kOpWait && p.tiling.beside && (p.group.nodes == 1 || p.step.scope != kScopeAll)) {
    // This rank has not been waiting while its own return ran.
    begin = min(max(begin, static_cast<volatile int64_t&>(p.group.state->early.begin_ns)), end);
    if (awaited == p.group.rank) awaited = -1;
  }
  stamp_of(p, round) = {begin, end, p.step.wave, signature_of(p).kind, uint16_t(signature_of(p).experts), int16_t(awaited), round};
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

// note_load is for one warp. It notes the rows that a dispatch has counted for each of
// this rank's experts, and the tokens that it brings from each source.
SHUNTER_INLINE void note_load(const Params& p, uint32_t round) {
  const Plan& plan = p.call.plan;
  Recorder& recorder = *p.group.recorder;
  const int experts = min(plan.local_experts, kRecordedExperts), bytes = signature_of(p).row_bytes + 4 * signature_of(p).scale_words;
  if (lane_id() == 0) recorder.labels[round % kRecordedRounds] = {uint16_t(p.call.options >> kLayerShift), signature_of(p).placer};
#pragma unroll 1
  for (int i = lane_id(); i < max(experts, p.group.ranks); i += kLanes) {
    const int rows = i < experts ? plan.totals[plan.first_expert + i] : 0;
    if (i < p.group.ranks) add_total(recorder.totals.received[i], int64_t(plan.bases[i + 1] - plan.bases[i]) * bytes);
    if (i >= experts) continue;
    recorder.loads[round % kRecordedRounds * kRecordedExperts + i] = rows;
    add_total(recorder.totals.expert_rows[i], rows);
  }
}

}  // namespace shunter
