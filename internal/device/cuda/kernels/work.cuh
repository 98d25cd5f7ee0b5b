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

// each_number deals out the numbers below n to the warps of that many blocks, of
// which this is the given one. Every lane of a warp calls move with its numbers.
//
// A warp's first number is fixed, and it draws the others as it comes free,
// since SMs get unequal shares of the memory's bandwidth. Each number that is
// begun draws once, so the counter ends at zero again.
template <class Move>
SHUNTER_INLINE void each_number(const Params& p, uint32_t n, int block, int blocks, Move move) {
  const uint32_t warps = warp_count() * blocks;
  uint32_t* taken = &call_state_of(p).taken[p.step.part != kPartRest ? 0 : p.step.op == kOpPack ? 1 : 2];
  for (uint32_t number = warp_id() * blocks + block; number < n;) {
    uint32_t drawn = n;
    if (n > warps && lane_id() == 0) drawn = atomicInc(taken, n - 1);
    move(number);
    number = warps + from_lane(drawn, 0);
  }
}

// each_piece deals out the pieces of some of this rank's tokens.
template <class Move>
SHUNTER_INLINE void each_piece(const Params& p, Range tokens, int block, int blocks, Move move) {
  const uint32_t pieces = p.tiling.pieces;
  each_number(p, (tokens.end - tokens.first) * pieces, block, blocks,
              [&](uint32_t number) { move(tokens.first + int(number / pieces), int(number % pieces)); });
}

// Work deals out the items of several sources. It lies in shared memory.
struct Work {
  Source sources[kMaxRanks];
  uint32_t most;

  // The whole block calls reset, and then gather to describe n sources.
  SHUNTER_INLINE void reset() {
    if (threadIdx.x == 0) most = 0;
    __syncthreads();
  }

  template <class Describe>
  SHUNTER_INLINE void gather(int n, Describe describe) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
      sources[i] = describe(i);
      atomicMax(&most, uint32_t(sources[i].count));
    }
    __syncthreads();
  }

  // Share says which items a step moves: that many parts of the tokens of some of
  // the n sources, from start on. An item stands for 1 << shift tokens.
  struct Share {
    int start, some, n, parts, shift;
  };

  // each takes the sources in turn, which spreads the traffic over all links.
  template <class Move>
  SHUNTER_INLINE void each(const Params& p, const Share& share, Move move) const {
    const uint32_t n = (most + (1 << share.shift) - 1 >> share.shift) * share.parts * share.some;
    each_number(p, n, blockIdx.x, gridDim.x, [&](uint32_t number) { one(share, number, move); });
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
