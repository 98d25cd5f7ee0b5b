// The entry maps of a packet, which tell each rank which entries are for it. Without
// them it reads the ids of every entry, across the link.
#pragma once

#include "work.cuh"

namespace shunter {

SHUNTER_INLINE uint32_t* map_of(const Params& p, char* staging, int rank) {
  return &at<uint32_t>(staging, p.call.geometry.maps_at) + rank * p.call.geometry.map_words;
}

// write_maps is for a whole grid. It writes the bits of some tokens, which begin at a whole word.
SHUNTER_INLINE void write_maps(const Params& p, char* staging, Range tokens) {
  if (!p.call.geometry.map_words) return;
  const int top_k = signature_of(p).top_k, origin = wave_range(p).first;
  // The last warps begin, since the first write the routing.
  const int warp = (warp_count() - 1 - warp_id()) * gridDim.x + blockIdx.x;
  for (int first = tokens.first + warp * kLanes; first < tokens.end; first += warp_count() * gridDim.x * kLanes) {
#pragma unroll 1
    for (int base = 0; base < p.group.ranks; base += kLanes) {
      // Each lane finds the ranks of one token, and ends up with the tokens of one rank.
      uint32_t ranks = 0, word = 0;
      for (int turn = 0; turn < top_k && first + lane_id() < tokens.end; turn++) {
        const Choice& choice = p.call.plan.choices[(first + lane_id()) * top_k + turn];
        if (choice.expert != kNoExpert && choice.rank / kLanes == base / kLanes) ranks |= 1u << choice.rank % kLanes;
      }
#pragma unroll 1
      for (int lane = 0; lane < kLanes; lane++) {
        if (const uint32_t going = lanes_where(ranks >> lane & 1); lane == lane_id()) word = going;
      }
      if (base + lane_id() < p.group.ranks) map_of(p, staging, base + lane_id())[(first - origin) / kLanes] = word;
    }
  }
}

// entries_for returns a bit for each of n entries of a source, from the given one of the step,
// that may be for this rank. They must lie in one word of a map. It adds the bytes of
// another rank's memory that it reads to moved.
SHUNTER_INLINE uint32_t entries_for(const Params& p, const Source& from, int first, int n, uint32_t& moved) {
  if (first >= from.count) return 0;
  const uint32_t all = kAllLanes >> (kLanes - min(n, from.count - first)), entry = from.skipped + first;
  if (!p.call.geometry.map_words) return all;
  if (from.remote && lane_id() == 0) moved += 4;
  return map_of(p, from.base, p.group.rank)[entry / kLanes] >> entry % kLanes & all;
}

}  // namespace shunter
