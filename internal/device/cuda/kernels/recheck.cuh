// How a combine that is given the ids again compares them with its plan's. It is
// the twin of ChangedID in package plan.
#pragma once

#include "step.cuh"

namespace shunter {

SHUNTER_INLINE void prefetch_ids(const Params& p) {
  if (!p.call.ids) return;
  const int choices = p.call.plan.tokens * signature_of(p).top_k;
  prefetch(p, p.call.plan.choices, choices * sizeof(Choice));
  prefetch(p, p.call.ids, choices * sizeof(int64_t));
}

// changed_id returns the index of a choice's id if that has changed to anything but -1, and otherwise -1.
SHUNTER_INLINE int changed_id(const Params& p, int i) {
  const Choice& choice = p.call.plan.choices[i];
  const int index = i - i % signature_of(p).top_k + choice.column;
  const int64_t id = p.call.ids[index];
  return id == int16_t(choice.id) || id == -1 ? -1 : index;
}

// recheck_ids notes in the call state the first id that has changed to anything but -1.
// The whole grid calls it before end_move, whose signal then refuses the call. It
// begins with the warps that are the last to be dealt rows, which in decode get none.
SHUNTER_INLINE void recheck_ids(const Params& p, const Progress& progress) {
  if (!p.call.ids || p.step.wave > 0 || !progress.sound(p)) return;
  const int top_k = signature_of(p).top_k, threads = gridDim.x * blockDim.x;
#pragma unroll 1
  for (int i = threads - (warp_id() * gridDim.x + blockIdx.x + 1) * kLanes + lane_id(); i < p.call.plan.tokens * top_k; i += threads) {
    const int index = changed_id(p, i);
    if (index < 0) continue;
    atomicMax(&call_state_of(p).changed, ~uint32_t(index));
    atomicOr(&call_state_of(p).finished, kIDChanged);
  }
}

}  // namespace shunter
