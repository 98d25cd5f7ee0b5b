// What kernels do in a group that shrinks: the twins of exclusion.go and standby.go
// in package round, which explain both. A whole block calls each function.
#pragma once

#include "address.cuh"

namespace shunter {

// heed tells whether a rank of the node has masked this one, and if so leaves it alone on the board.
SHUNTER_INLINE bool heed(const Params& p) {
  bool revoked = false;
#pragma unroll 1
  for (int local = threadIdx.x; local < p.group.node_size; local += blockDim.x) {
    const int rank = member(p, local);
    revoked |= !unheard(p, rank) && has_revoked(p, rank);
  }
  if (!__syncthreads_or(revoked)) return false;
  // The host only adds ranks, and these are all that there are.
  Roster& told = p.group.board->roster;
  if (const int first = 32 * threadIdx.x, ranks = p.group.ranks - first; ranks > 0) {
    const uint32_t all = ranks < 32 ? (1u << ranks) - 1 : ~0u, own = p.group.rank / 32 == threadIdx.x ? 1u << p.group.rank % 32 : 0;
    told.struck = told.shorthanded = told.alone = 1;
    ptx::store_release(&told.unheard[threadIdx.x], all & ~own);
  }
  __syncthreads();
  return true;
}

// revoke is for one thread. It tells a rank of the node that it is masked, and notes if it is writing.
SHUNTER_INLINE void revoke(const Params& p, int rank, const Peer& peer) {
  ptx::store_relaxed(&peer.post->intent, kRevoked);
  __threadfence_system();
  if (ptx::load_relaxed(&p.group.board->dead[rank / 32]) >> rank % 32 & 1) return;
#pragma unroll 1
  for (int slot = 0; slot < kSlots; slot++) {
    const uint32_t intent = ptx::load_acquire(&peer.mail[slot].intent), tag = ptx::load_acquire(&peer.mail[slot].tag);
    if (intent > kRevoked && (tag == 0 || intent == tag + kSlots)) p.group.state->writers[slot] = {1, rank, (intent & ~(kSlots - 1)) + slot};
  }
}

// amend hands the ranks that the board has struck off on to later steps. They
// peek at the roster as soon as they start, so it must be final by then.
SHUNTER_INLINE void amend(const Params& p) {
  Board& board = *p.group.board;
  Roster& roster = p.group.state->roster;
  if (threadIdx.x < kMaxRanks / 32) {
    roster.unheard[threadIdx.x] = ptx::load_acquire(&board.roster.unheard[threadIdx.x]);
    roster.unreached[threadIdx.x] = ptx::load_acquire(&board.roster.unreached[threadIdx.x]);
    if (ptx::load_relaxed(&board.roster.alone)) roster.alone = 1;
  }
  if (threadIdx.x == 0) roster.shorthanded = roster.struck = 1;
  __syncthreads();
#pragma unroll 1
  for (int local = threadIdx.x; local < p.group.node_size; local += blockDim.x) {
    const int rank = member(p, local);
    Peer& peer = p.group.peers[rank];
    if (!unheard(p, rank) || peer.post == board.bin) continue;
    if (!roster.alone) revoke(p, rank, peer);
    // That rank gets no more rows, so it must not think that it has.
    peer.post = board.bin;
  }
  ptx::fence_device();
  __syncthreads();
}

// note_routes copies the routes of other nodes' ranks from their letters to the plan.
SHUNTER_INLINE void note_routes(const Params& p, uint32_t round, char** boxes) {
#pragma unroll 1
  for (int i = threadIdx.x; i < link_count(p); i += blockDim.x) {
    const int rank = p.group.links[i].rank;
    p.call.plan.routes[rank] = unheard(p, rank) ? 0 : letter_of(p, rank, round).header.route;
    const Peer source = source_of(p, rank, p.group.peers[rank]);
    boxes[rank] = source.slots ? parcel_of(p, source, round) : nullptr;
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
    for (int rank = 0; roster_of(p).shorthanded && rank < p.group.ranks; rank++) {
      if (unheard(p, rank) && node_of(p, rank) == node) absence = (absence + rank + 1) * kAbsenceFactor;
    }
    if (!serves(p, route)) route = 0;
    else if (letter_of(p, relay_of(route), round).header.absence != absence) route = 0, differs = true;
  }
  return !__syncthreads_or(differs);
}

}  // namespace shunter
