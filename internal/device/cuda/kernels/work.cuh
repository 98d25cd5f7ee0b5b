// How the warps of a kernel share out pieces of rows.
#pragma once

#include "address.cuh"

namespace shunter {

// Source is a run of tokens that a step moves: those of one rank or lane.
struct Source {
  // base is the box or the block that the tokens lie in or go to.
  char* base;
  int first, count;
  // lane is as in a Peer, and remote tells whether base is another rank's memory.
  int lane, remote;
};

// Item is one part of one token, which one warp moves.
struct Item {
  int source, index, part;
};

// Work deals out the items of a step. It lies in shared memory.
//
// Each source's items go round the blocks, so that all blocks get equal shares
// of every source. A block takes the sources in turn, which spreads its reads
// over all links, and its warps take items as they come free.
struct Work {
  Source sources[kMaxRanks];
  uint32_t most, taken;

  // gather is called by the whole block, to describe n sources.
  template <class Describe>
  SHUNTER_INLINE void gather(int n, Describe describe) {
    if (threadIdx.x == 0) most = taken = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
      sources[i] = describe(i);
      atomicMax(&most, uint32_t(sources[i].count));
    }
    __syncthreads();
  }

  // each has every lane of a warp call move with the warp's next item, until
  // none is left. Tokens have that many parts, and the turn starts at a source.
  template <class Move>
  SHUNTER_INLINE void each(uint32_t n, uint32_t start, uint32_t parts, Move move) {
    const uint32_t blocks = gridDim.x, skew = max(blocks / n, 1u), units = most * parts;
    for (;;) {
      uint32_t number = 0;
      if (lane_id() == 0) number = atomicAdd(&taken, 1u);
      number = from_lane(number, 0);
      const uint32_t base = number / n * blocks, turn = number % n;
      if (base >= units) return;
      const uint32_t source = turn + start < n ? turn + start : turn + start - n;
      const uint32_t unit = base + (blockIdx.x + turn * skew) % blocks, index = unit / parts;
      if (index < uint32_t(sources[source].count)) move(Item{int(source), int(index), int(unit - index * parts)});
    }
  }
};

// each_piece is Work::each for one source, where every item is as large as the next.
template <class Move>
SHUNTER_INLINE void each_piece(const Params& p, Range tokens, int block, int blocks, Move move) {
  const uint32_t pieces = p.grain.pieces, units = (tokens.end - tokens.first) * pieces;
  for (uint32_t unit = warp_id() * blocks + block; unit < units; unit += warp_count() * blocks) {
    move(tokens.first + int(unit / pieces), int(unit % pieces));
  }
}

// Piece is a range of bytes in a row.
struct Piece {
  int offset, bytes;
};

SHUNTER_INLINE Piece piece_of(const Params& p, int piece) {
  const int offset = piece * p.grain.piece_bytes;
  return {offset, min(p.grain.piece_bytes, terms_of(p).row_bytes - offset)};
}

}  // namespace shunter
