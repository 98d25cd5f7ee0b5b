// The kernel by which set-up measures the link: it reads the slots of the node's other ranks in turn.
#include "address.cuh"

namespace shunter {

SHUNTER_KERNEL(measure_link, kPlainWarps* kLanes) {
  constexpr int kVectors = kPlainPieceBytes / (kLanes * 16);
  const int members = p.group.node_size;
  for (int piece = warp_id() * gridDim.x + blockIdx.x; piece < p.tiling.pieces * members; piece += warp_count() * gridDim.x) {
    const int rank = member(p, piece % members);
    const char* slots = p.group.peers[rank].slots;
    if (!slots || rank == p.group.rank) continue;
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kVectors; i++) {
      const uint4 loaded = ptx::load16(slots + int64_t(piece / members) * kPlainPieceBytes + (i * kLanes + lane_id()) * 16);
      bits ^= loaded.x ^ loaded.y ^ loaded.z ^ loaded.w;
    }
    // Nobody reads this word, but the compiler would drop loads whose values go nowhere.
    if (bits == kAbsenceFactor) p.group.state->link_clock = 0;
  }
}

}  // namespace shunter
