// What kernels do in a group that shrinks: the twins of exclusion.go and standby.go
// in package round, which explain both. A whole block calls each function.
#pragma once

#include "address.cuh"

namespace shunter {

// check_revoked tells whether a rank of the node has masked this one, and if so excludes all others on the control block.
SHUNTER_INLINE bool check_revoked(const Params& p) {
  bool revoked = false;
#pragma unroll 1
  for (int local = threadIdx.x; local < p.group.node_size; local += blockDim.x) {
    const int rank = member(p, local);
    revoked |= !excluded(p, rank) && has_revoked(p, rank);
  }
  if (!__syncthreads_or(revoked)) return false;
  // The host only adds ranks, and these are all that there are.
  ActiveMask& told = p.group.control_block->active_mask;
  if (const int first = 32 * threadIdx.x, ranks = p.group.ranks - first; ranks > 0) {
    const uint32_t all = ranks < 32 ? (1u << ranks) - 1 : ~0u, own = p.group.rank / 32 == threadIdx.x ? 1u << p.group.rank % 32 : 0;
    told.evicted = told.degraded = told.alone = 1;
    ptx::store_release(&told.excluded[threadIdx.x], all & ~own);
  }
  __syncthreads();
  return true;
}

// revoke is for one thread. It tells a rank of the node that it is masked, and notes if it is writing.
SHUNTER_INLINE void revoke(const Params& p, int rank, const Peer& peer) {
  ptx::store_relaxed(&peer.post->intent, kRevoked);
  __threadfence_system();
  if (ptx::load_relaxed(&p.group.control_block->dead[rank / 32]) >> rank % 32 & 1) return;
#pragma unroll 1
  for (int slot = 0; slot < kSlots; slot++) {
    const uint32_t intent = ptx::load_acquire(&peer.mailbox[slot].intent), tag = ptx::load_acquire(&peer.mailbox[slot].tag);
    if (intent > kRevoked && (tag == 0 || intent == tag + kSlots)) p.group.state->writers[slot] = {1, rank, (intent & ~(kSlots - 1)) + slot};
  }
}

// apply_evictions passes the evictions on the control block on to later steps. They
// peek at the active mask as soon as they start, so it must be final by then.
SHUNTER_INLINE void apply_evictions(const Params& p) {
  ControlBlock& control = *p.group.control_block;
  ActiveMask& active = p.group.state->active_mask;
  if (threadIdx.x < kMaxRanks / 32) {
    active.excluded[threadIdx.x] = ptx::load_acquire(&control.active_mask.excluded[threadIdx.x]);
    active.unroutable[threadIdx.x] = ptx::load_acquire(&control.active_mask.unroutable[threadIdx.x]);
    if (ptx::load_relaxed(&control.active_mask.alone)) active.alone = 1;
  }
  if (threadIdx.x == 0) active.degraded = active.evicted = 1;
  __syncthreads();
#pragma unroll 1
  for (int local = threadIdx.x; local < p.group.node_size; local += blockDim.x) {
    const int rank = member(p, local);
    Peer& peer = p.group.peers[rank];
    if (!excluded(p, rank) || peer.post == control.bin) continue;
    if (!active.alone) revoke(p, rank, peer);
    // That rank gets no more rows, so it must not think that it has.
    peer.post = control.bin;
  }
  ptx::fence_device();
  __syncthreads();
}

// note_routes copies the routes of other nodes' ranks from their headers to the plan.
SHUNTER_INLINE void note_routes(const Params& p, uint32_t round, char** stagings) {
#pragma unroll 1
  for (int i = threadIdx.x; i < link_count(p); i += blockDim.x) {
    const int rank = p.group.links[i].rank;
    p.call.plan.routes[rank] = excluded(p, rank) ? 0 : header_of(p, rank, round).fixed.route;
    const Peer source = source_of(p, rank, p.group.peers[rank]);
    stagings[rank] = source.slots ? packet_of(p, source, round) : nullptr;
  }
  ptx::fence_device();
  __syncthreads();
}

// check_returns clears this rank's route to each node whose rows of a combine have not all
// come. It returns false if a relay has gone without other ranks than this one does.
SHUNTER_INLINE bool check_returns(const Params& p, uint32_t round) {
  bool differs = false;
#pragma unroll 1
  for (int node = threadIdx.x; node < p.group.nodes; node += blockDim.x) {
    uint32_t absence = 0, &route = own_route(p, node);
#pragma unroll 1
    for (int rank = 0; active_mask_of(p).degraded && rank < p.group.ranks; rank++) {
      if (excluded(p, rank) && node_of(p, rank) == node) absence = (absence + rank + 1) * kAbsenceFactor;
    }
    if (!serves(p, route)) route = 0;
    else if (header_of(p, relay_of(route), round).fixed.absence != absence) route = 0, differs = true;
  }
  return !__syncthreads_or(differs);
}

}  // namespace shunter
