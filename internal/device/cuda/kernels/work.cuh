// How the warps of a kernel share out pieces of rows.
#pragma once

#include "address.cuh"

namespace shunter {

// Source is a run of tokens that a step moves: those of one rank or relay channel.
struct Source {
  // base is the staging buffer or the block that the tokens lie in or go to.
  char* base;
  int first, count;
  // channel is as in a Peer, and remote tells whether base is another rank's memory.
  int16_t channel, remote;
  // skipped counts the entries of a packet that come before those of the step.
  int skipped;
};

// Item is one part of one token, which one warp moves.
struct Item {
  int source, index, part;
};

// Workers are the warps that share some items, and which of them this one is.
struct Workers {
  uint32_t warp, warps;
};

// workers_in returns the first warps of that many blocks, of which this is the given one.
SHUNTER_INLINE Workers workers_in(int block, int blocks, int warps = warp_count()) { return {uint32_t(warp_id() * blocks + block), uint32_t(warps * blocks)}; }

// taken_of returns a counter that no kernel beside this one uses.
SHUNTER_INLINE uint32_t* taken_of(const Params& p) {
  if (p.tiling.streams) return &call_state_of(p).taken[1 + (p.step.wave & 1)];
  return &call_state_of(p).taken[p.step.part != kPartRest ? 0 : p.step.op == kOpPack ? 1 : 2];
}

// each_number deals out the numbers below n. Every lane of a warp calls move with its numbers.
//
// A warp's first number is fixed, and it draws the others as it comes free,
// since SMs get unequal shares of the memory's bandwidth. Each number that is
// begun draws once, so the counter ends at zero again.
template <class Move>
SHUNTER_INLINE void each_number(uint32_t* taken, uint32_t n, Workers workers, Move move) {
  for (uint32_t number = workers.warp; number < n;) {
    uint32_t drawn = n;
    if (n > workers.warps && lane_id() == 0) drawn = atomicInc(taken, n - 1);
    move(number);
    number = workers.warps + from_lane(drawn, 0);
  }
}

// each_piece deals out the pieces of some of this rank's tokens.
template <class Move>
SHUNTER_INLINE void each_piece(const Params& p, Range tokens, int block, int blocks, Move move) {
  const uint32_t pieces = p.tiling.pieces;
  each_number(taken_of(p), (tokens.end - tokens.first) * pieces, workers_in(block, blocks),
              [&](uint32_t number) { move(tokens.first + int(number / pieces), int(number % pieces)); });
}

// Work deals out the items of several sources. It lies in shared memory.
struct Work {
  Source sources[kMaxRanks];
  // most is the count of the largest source, and most_far that of the largest that has a relay channel.
  uint32_t most, most_far;

  // The whole block calls reset, and then gather to describe n sources.
  SHUNTER_INLINE void reset() {
    if (threadIdx.x == 0) most = most_far = 0;
    __syncthreads();
  }

  template <class Describe>
  SHUNTER_INLINE void gather(int n, Describe describe) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
      sources[i] = describe(i);
      atomicMax(&most, uint32_t(sources[i].count));
#ifndef SHUNTER_ONE_NODE
      if (sources[i].channel >= 0) atomicMax(&most_far, uint32_t(sources[i].count));
#endif
    }
    __syncthreads();
  }

  // Share says which items a step moves: that many parts of the tokens of some of
  // the n sources, from start on. An item stands for 1 << shift tokens.
  struct Share {
    int start, some, n, parts, shift;
  };

  SHUNTER_INLINE static uint32_t items(const Share& share, uint32_t tokens) { return (tokens + (1 << share.shift) - 1 >> share.shift) * share.parts * share.some; }

  // each takes the sources in turn, which spreads the traffic over all links. In a step that streams, the
  // share is this node, and the other nodes' sources come after it.
  template <class Move>
  SHUNTER_INLINE void each(const Params& p, const Share& share, Workers workers, Move move) const {
    const Share far = {share.start + share.some, share.n - share.some, share.n, share.parts, share.shift};
    const uint32_t near = items(share, most);
    each_number(taken_of(p), near + (p.tiling.streams ? items(far, most_far) : 0), workers, [&](uint32_t number) {
      const bool first = !p.tiling.streams || number < near;
      one(first ? share : far, first ? number : number - near, move);
    });
  }

  // each_by_node is for nodes of one size. It takes one after another, from the next to this rank's own, and
  // the sources of each in turn. With one node it is the same as each. Before an item, it calls reach with
  // the number of nodes that it has passed times most, plus the item's index.
  template <class Reach, class Move>
  SHUNTER_INLINE void each_by_node(const Params& p, int nodes, int parts, Workers workers, Reach reach, Move move) const {
    const uint32_t size = p.group.ranks / nodes, per_node = most * parts * size;
    each_number(taken_of(p), per_node * nodes, workers, [&](uint32_t number) {
      const uint32_t passed = nodes > 1 ? number / per_node : 0, unit = (number - passed * per_node) / size;
      const uint32_t source = (p.group.node + 1 + passed) % nodes * size + (p.group.rank + number) % size;
      if (unit / parts >= uint32_t(sources[source].count)) return;
      reach(passed * most + unit / parts);
      move(Item{int(source), int(unit / parts), int(unit % parts)});
    });
  }

  // one calls move with the item that has a number, if there is one.
  template <class Move>
  SHUNTER_INLINE void one(const Share& share, uint32_t number, Move move) const {
    const uint32_t turn = share.start + number % share.some, source = turn < uint32_t(share.n) ? turn : turn - share.n;
    const uint32_t unit = number / share.some, index = unit / share.parts << share.shift;
    if (index < uint32_t(sources[source].count)) move(Item{int(source), int(index), int(unit % share.parts)});
  }
};

// Piece is a range of bytes in a row.
struct Piece {
  int offset, bytes;
};

SHUNTER_INLINE Piece piece_of(const Params& p, int piece) {
  const int offset = piece * p.tiling.piece_bytes;
  return {offset, min(p.tiling.piece_bytes, signature_of(p).row_bytes - offset)};
}

}  // namespace shunter
