// The claim step, which keeps a masked rank from writing to the slots of its node.
#include "active_mask.cuh"

namespace shunter {

SHUNTER_INLINE void announce_intent(const Params& p, uint32_t round, uint32_t intent) {
  for (int local = threadIdx.x; local < p.group.node_size; local += blockDim.x) {
    ptx::store_relaxed(&p.group.peers[member(p, local)].post[slot_of(round)].intent, intent);
  }
}

// It does not release its successor early, which reads the active mask as soon as it starts.
SHUNTER_KERNEL(claim, kLanes) {
  ptx::await_predecessor();
  const uint32_t round = p.group.state->next;
  if (p.group.state->broken || (p.step.wave > 0 && call_state_of(p).stopped)) return;
  announce_intent(p, round, tag_of(round));
  // Only this fence, which is sequentially consistent, keeps a load behind a store.
  __threadfence_system();
  if (!check_revoked(p)) return;
  announce_intent(p, round, 0);
  apply_evictions(p);
}

}  // namespace shunter
