// Where things lie in slots and plans. These are the twins of the methods of
// package layout, and of the windows in package round.
#pragma once

#include "layout.cuh"
#include "warp.cuh"

namespace shunter {

SHUNTER_INLINE const Signature& signature_of(const Params& p) { return p.call.header.fixed.signature; }
#ifdef SHUNTER_SIMPLE
constexpr uint32_t kPossibleFlags = ~kNotSimple;
#else
constexpr uint32_t kPossibleFlags = ~0u;
#endif

SHUNTER_INLINE bool has(const Params& p, uint32_t flag) { return (signature_of(p).flags & flag & kPossibleFlags) != 0; }
SHUNTER_INLINE bool opts(const Params& p, uint32_t option) { return (p.call.options & option) != 0; }

SHUNTER_INLINE int slot_of(uint32_t round) { return round % kSlots; }
SHUNTER_INLINE uint32_t tag_of(uint32_t round) { return round | (kSlots - 1); }

SHUNTER_INLINE int first_of(uint32_t rank, uint32_t ranks, uint32_t n) { return rank * n / ranks; }
SHUNTER_INLINE int owner_of(uint32_t item, uint32_t ranks, uint32_t n) { return ((item + 1) * ranks - 1) / n; }
SHUNTER_INLINE int64_t other(int node, int from) { return node > from ? node - 1 : node; }

// On one node these three need no table, which saves a dependent load.
SHUNTER_INLINE int node_of(const Params& p, int rank) { return p.group.nodes == 1 ? 0 : p.group.peers[rank].node; }
SHUNTER_INLINE int local_of(const Params& p, int rank) { return p.group.nodes == 1 ? rank : p.group.peers[rank].local; }
SHUNTER_INLINE int member(const Params& p, int local) { return p.group.nodes == 1 ? local : p.group.members[local]; }

// A recovery changes these, so they cannot be among the arguments that a graph keeps.
SHUNTER_INLINE int link_count(const Params& p) { return p.group.nodes == 1 ? 0 : p.group.state->link_count; }
SHUNTER_INLINE int channel_count(const Params& p) { return p.group.nodes == 1 ? 0 : p.group.state->channel_count; }
SHUNTER_INLINE const ActiveMask& active_mask_of(const Params& p) { return p.group.state->active_mask; }
SHUNTER_INLINE bool excluded(const Params& p, int rank) { return active_mask_of(p).excluded[rank / 32] >> rank % 32 & 1; }
SHUNTER_INLINE bool unroutable(const Params& p, int rank) { return active_mask_of(p).unroutable[rank / 32] >> rank % 32 & 1; }

// peek is for a word of the State before await_predecessor. A plain load would
// leave its neighbours in the L1 cache, where the predecessor's stores miss them.
template <class Word>
SHUNTER_INLINE Word peek(const Word& word) {
  static_assert(sizeof(Word) == 4);
  return ptx::load_relaxed(reinterpret_cast<const uint32_t*>(&word));
}

SHUNTER_INLINE bool peek_excluded(const Params& p, int rank) { return peek(active_mask_of(p).excluded[rank / 32]) >> rank % 32 & 1; }

SHUNTER_INLINE bool has_revoked(const Params& p, int rank) { return ptx::load_acquire(&p.group.peers[rank].mailbox->intent) == kRevoked; }

SHUNTER_INLINE int relay_of(uint32_t route) { return int(route % (1 << kRouteChannelShift)) - 1; }
SHUNTER_INLINE int channel_of(uint32_t route) { return route >> kRouteChannelShift; }
SHUNTER_INLINE uint32_t& own_route(const Params& p, int node) { return p.call.plan.routes[p.group.ranks + node]; }

// serves tells whether a route has a relay that is not excluded, and a relay channel that the call has
// room for. The plan of a call that has failed may hold anything.
SHUNTER_INLINE bool serves(const Params& p, uint32_t route) {
  return uint32_t(relay_of(route)) < uint32_t(p.group.ranks) && !peek_excluded(p, relay_of(route)) && channel_of(route) < p.call.geometry.channels;
}

// source_of turns a rank's Peer into where this node has its tokens of the call. That
// has no slots if there are none. It may come before await_predecessor.
SHUNTER_INLINE Peer source_of(const Params& p, int rank, Peer peer) {
  if (!p.group.shrinks) return peer;
  const bool routed = p.call.plan.routes && peer.channel >= 0;
  const uint32_t route = routed ? peek(p.call.plan.routes[rank]) : 0;
  if (peek_excluded(p, rank) || (routed && !serves(p, route))) {
    peer.slots = nullptr, peer.channel = -1;
  } else if (routed) {
    peer.via = relay_of(route), peer.channel = channel_of(route);
    peer.slots = p.group.peers[peer.via].slots, peer.wire = p.group.peers[peer.via].wire;
  }
  return peer;
}

SHUNTER_INLINE const Header& header_of(const Params& p, int rank, uint32_t round) {
  return p.group.peers[rank].mailbox[slot_of(round)].header;
}

SHUNTER_INLINE int rank_bucket(const Params& p, int rank) { return signature_of(p).experts + rank; }
SHUNTER_INLINE int node_bucket(const Params& p, int node) { return rank_bucket(p, p.group.ranks) + node; }
SHUNTER_INLINE int return_bucket(const Params& p, int node) { return node_bucket(p, p.group.nodes) + node; }
SHUNTER_INLINE uint32_t return_index(uint32_t place) { return place >> kPlaceReturnShift & kPlaceReturnMask; }

SHUNTER_INLINE CallState& call_state_of(const Params& p) { return p.group.state->call_states[p.call.call_state]; }
SHUNTER_INLINE const Peer& self_of(const Params& p) { return p.group.peers[p.group.rank]; }

// first_peer returns the first peer of a thread in a block that goes through them all.
SHUNTER_INLINE Peer first_peer(const Params& p) { return p.group.peers[min(int(threadIdx.x), p.group.ranks - 1)]; }

SHUNTER_INLINE char* slot_in(const Params& p, const Peer& peer, uint32_t round) {
  return peer.slots + slot_of(round) * p.group.slot_bytes;
}

SHUNTER_INLINE char* wire_in(const Params& p, const Peer& peer, uint32_t round) {
  return peer.wire + slot_of(round) * p.group.wire_bytes;
}

// packet_of returns the staging buffer in which this node holds a source's tokens.
SHUNTER_INLINE char* packet_of(const Params& p, const Peer& source, uint32_t round) {
  if (source.channel < 0) return slot_in(p, source, round);
  return wire_in(p, source, round) + source.channel * p.call.geometry.staging_bytes;
}

// packet_for returns the staging buffer in which this rank packs its tokens for a node.
SHUNTER_INLINE char* packet_for(const Params& p, const Peer& self, int node, uint32_t round) {
  if (node == p.group.node) return slot_in(p, self, round);
  return wire_in(p, self, round) + p.call.geometry.out_at + other(node, p.group.node) * p.call.geometry.staging_bytes;
}

SHUNTER_INLINE const Entry& entry_parts(const Params& p, bool near) {
  return near ? p.call.geometry.near : p.call.geometry.far;
}

SHUNTER_INLINE char* entry_at(const Params& p, char* staging, const Entry& parts, int index) {
  return staging + p.call.geometry.entries_at + int64_t(index) * parts.stride;
}

// block_of returns the block in which this node collects a source's rows.
SHUNTER_INLINE char* block_of(const Params& p, const Peer& source, uint32_t round) {
  const Geometry& geometry = p.call.geometry;
  if (p.group.nodes == 1 || source.channel < 0) return slot_in(p, source, round);
  char* buffer = source.slots + kSlots * p.group.slot_bytes + round % kRelayBuffers * p.group.relay_bytes;
  if (has(p, kForward)) buffer = wire_in(p, source, round) + geometry.out_at;
  return buffer + int64_t(source.channel) * geometry.block_rows * geometry.return_stride;
}

// block_step returns how far a source's block for a round lies from that for round 0.
SHUNTER_INLINE int64_t block_step(const Params& p, int channel, uint32_t round) {
  if (p.group.nodes == 1 || channel < 0) return slot_of(round) * p.group.slot_bytes;
  return has(p, kForward) ? slot_of(round) * p.group.wire_bytes : round % kRelayBuffers * p.group.relay_bytes;
}

SHUNTER_INLINE bool relays_weigh(const Params& p) { return signature_of(p).kind == kKindCombine && !has(p, kForward | kSumRanks); }

SHUNTER_INLINE uint32_t& weight_at(const Params& p, char* staging, uint32_t position) {
  return at<uint32_t>(staging, p.call.geometry.lead_at + 4 * (position % p.call.geometry.block_rows));
}

// role_shift is 0 outside benchmarks, and otherwise the Role of a source.
SHUNTER_INLINE int role_shift(const Params& p, int source) { return p.group.mirrored ? p.group.peers[source].role : 0; }

SHUNTER_INLINE char* ring_row(const Params& p, char* ring, uint32_t position, uint32_t rows) {
  return ring + int64_t(position % rows) * p.call.geometry.return_stride;
}

SHUNTER_INLINE char* block_row(const Params& p, char* block, uint32_t position) {
  return ring_row(p, block, position, p.call.geometry.block_rows);
}

SHUNTER_INLINE char* row_at(const Params& p, char* rows, int row) { return rows + int64_t(row) * signature_of(p).row_bytes; }

SHUNTER_INLINE uint32_t* scales_at(const Scales& scales, int row, int local_expert) {
  if (scales.swizzled) {
    const uint32_t within = row - local_expert * scales.expert_rows;
    return scales.words + local_expert * scales.expert_stride + within / kTileRows * scales.row_stride + (within % 32 * 4 + within % kTileRows / 32);
  }
  return scales.words + row * scales.row_stride + local_expert * scales.expert_stride;
}

SHUNTER_INLINE int32_t* arrival_at(const Params& p, int index) {
  return p.call.plan.arrivals + int64_t(index) * p.call.plan.arrival_words;
}

// A choice is moved as two vectors, which its own alignment would not allow.
SHUNTER_INLINE Choice load_choice(const Params& p, int token, int turn) {
  const uint4* from = reinterpret_cast<const uint4*>(p.call.plan.choices + (token * signature_of(p).top_k + turn));
  const uint4 halves[2] = {from[0], from[1]};
  Choice choice;
  memcpy(&choice, halves, sizeof choice);
  return choice;
}

SHUNTER_INLINE void store_choice(const Params& p, int token, int turn, const Choice& choice) {
  uint4* to = reinterpret_cast<uint4*>(p.call.plan.choices + (token * signature_of(p).top_k + turn));
  uint4 halves[2];
  memcpy(halves, &choice, sizeof choice);
  to[0] = halves[0];
  to[1] = halves[1];
}

struct Range {
  int first, end;
};

// wave_range returns this rank's tokens in the step's wave.
SHUNTER_INLINE Range wave_range(const Params& p) {
  const int size = signature_of(p).wave_tokens, tokens = p.call.plan.tokens;
  return {min(p.step.wave * size, tokens), min((p.step.wave + 1) * size, tokens)};
}

// window returns the range of the step's wave among n entries that lie stride
// words apart and begin with ascending token numbers, counted from origin.
// Each turn of the search finds kBits of the result, and all its loads overlap.
template <int kBits = 1>
SHUNTER_INLINE Range window(const Params& p, const int32_t* entries, int n, int stride, int origin) {
  if (signature_of(p).kind == kKindCount) return {0, 0};
  if (p.call.waves == 1 || n == 0) return {0, n};
  const int from = origin + p.step.wave * signature_of(p).wave_tokens, to = from + signature_of(p).wave_tokens;
  Range found = {0, 0};
  for (int step = 1 << (31 - __clz(n)) / kBits * kBits; step > 0; step >>= kBits) {
    int before_from = 0, before_to = 0;
#pragma unroll
    for (int i = 1; i < 1 << kBits; i++) {
      const int low = found.first + i * step, high = found.end + i * step;
      before_from += entries[int64_t(min(low, n) - 1) * stride] < from && low <= n;
      before_to += entries[int64_t(min(high, n) - 1) * stride] < to && high <= n;
    }
    found = {found.first + before_from * step, found.end + before_to * step};
  }
  return found;
}

SHUNTER_INLINE Range packed_window(const Params& p, int node) {
  const Plan& plan = p.call.plan;
  return window<2>(p, plan.packed + int64_t(node) * plan.tokens, plan.counts[node_bucket(p, node)], 1, 0);
}

// relayed_window counts from the relay channel's first token, which channel_tokens returns.
SHUNTER_INLINE const Relayed* channel_tokens(const Params& p, int channel) {
  return p.call.plan.relayed + p.call.plan.channel_bases[channel];
}

SHUNTER_INLINE Range relayed_window(const Params& p, int channel) {
  const int32_t* bases = p.call.plan.channel_bases;
  return window<2>(p, &channel_tokens(p, channel)->token, bases[channel + 1] - bases[channel], sizeof(Relayed) / 4, 0);
}

template <int kBits>
SHUNTER_INLINE Range arrival_window(const Params& p, int source) {
  const Plan& plan = p.call.plan;
  const int base = plan.bases[source];
  const Range found = window<kBits>(p, arrival_at(p, base), plan.bases[source + 1] - base, plan.arrival_words, source * plan.pitch);
  return {base + found.first, base + found.end};
}

}  // namespace shunter
