// The deliver step: copies a wave's tokens for this rank from its node's packets
// into the output, or this rank's own into the shared buffers of its node.
#include "metadata.cuh"
#include "fan_out.cuh"
#include "step.cuh"

namespace shunter {

// Target is where one lane wants a token's row and scales, if anywhere.
struct Target {
  char* row = nullptr;
  uint32_t* scales = nullptr;
};

template <class Mover>
class Deliverer {
 public:
  SHUNTER_INLINE explicit Deliverer(const Params& p) : p(p), rows_(p) {}

  SHUNTER_INLINE void move(const Source& from, Item item) {
    const bool near = from.channel < 0, own = item.source == p.group.rank, pushed = near && has(p, kDirect);
    if (pushed && !own) return;
    const Entry& parts = entry_parts(p, near);
    const Piece piece = piece_of(p, item.part);
    const int top_k = signature_of(p).top_k, words = item.part ? 0 : signature_of(p).scale_words;
    char* entry = entry_at(p, from.base, parts, item.index);
    const int token = from.first + item.index;
    bool loaded = false;
    for (int base = 0; base < top_k; base += kLanes) {
      // Whether a row is wanted is known before where it goes, so its load
      // overlaps with finding that out.
      const int k = base + lane_id();
      Choice choice = {};
      int expert = -1;
      if (k < top_k && pushed) choice = load_choice(p, token, k);
      if (k < top_k && !pushed) expert = local_expert(p, at<uint16_t>(entry, parts.ids_at + 2 * k));
      const bool wanted = pushed ? choice.place & kPlaceFirst && choice.node == p.group.node : expert >= 0;
      if (k < top_k && from.remote) moved += 2;
      if (!lanes_where(wanted)) continue;
      if (!loaded) {
        const bool in_place = own && opts(p, kInPlace);
        rows_.load((in_place ? row_at(p, p.call.in, token) : entry) + piece.offset, piece.bytes);
        scales_.load(in_place ? scales_at(p.call.in_scales, token, 0) : &at<uint32_t>(entry, parts.scales_at),
                     in_place ? p.call.in_scales.column_stride : 1, words);
      }
      if (pushed ? wanted && choice.rank != p.group.rank : !loaded && from.remote && lane_id() == 0) moved += piece.bytes + 4 * words;
      if (!loaded && from.remote) book_link(p, moved);
      loaded = true;
      Target to;
      if (wanted) to = pushed ? in_window(choice) : in_output(item.source, expert, entry, parts, k);
      if (from.remote) await_link(p);
      scales_.store(to.scales, p.call.out_scales.column_stride);
      rows_.store(to.row ? to.row + piece.offset : nullptr);
      if (pushed) book_link(p, moved);
    }
  }

  SHUNTER_INLINE void finish() { rows_.finish(); }

  uint32_t moved = 0;

 private:
  SHUNTER_INLINE Target in_output(int source, int expert, char* entry, const Entry& parts, int slot) const {
    int row;
    if (has(p, kByExpert)) {
      row = expert_row(p, source, expert, entry, parts, slot);
    } else {
      const uint32_t place = at<uint32_t>(entry, parts.places_at + 4 * slot);
      row = p.call.plan.bases[source] + (place & kPlaceOrdinal);
      if (!(place & kPlaceFirst)) return {};
    }
    return {row_at(p, p.call.out, row), scales_at(p.call.out_scales, row, expert)};
  }

  SHUNTER_INLINE Target in_window(const Choice& choice) const {
    const Window window = p.group.windows[local_of(p, choice.rank)];
    const int row = p.call.plan.mine[rank_bucket(p, choice.rank)] + (choice.place & kPlaceOrdinal);
    return {row_at(p, window.rows, row), &at<uint32_t>(window.scales, 4 * int64_t(row) * signature_of(p).scale_words)};
  }

  const Params& p;
  Mover rows_;
  WordMover scales_;
};

// prefetch_scales asks for the scales of each expert's first 64 rows in a brief step. By column
// they are written a word at a time, and the cache must read the rest of each sector.
SHUNTER_INLINE void prefetch_scales(const Params& p) {
  constexpr int kBlocks = 4, kSectorRows = 8;
  const int local = blockIdx.x / kBlocks, i = threadIdx.x - 2 * kLanes, stride = signature_of(p).expert_stride;
  if (!p.tiling.small || !stride || local >= p.call.plan.local_experts || i < 0 || i >= 2 * signature_of(p).scale_words) return;
  const int row = min(int(blockIdx.x % kBlocks + i % 2 * kBlocks) * kSectorRows, stride - 1);
  ptx::prefetch(scales_at(p.call.out_scales, local * stride + row, local) + i / 2 * p.call.out_scales.column_stride);
}

template <class Mover>
SHUNTER_INLINE void deliver(const Params& p) {
  __shared__ Work work;
  Deliverer<Mover> deliverer(p);
  // No kernel starts before the wait in front of it has all its mailbox, or has
  // failed. So the packets can be read, past the L1 cache, while that wait reads
  // their counts. After a failure they may hold anything, and are not used.
  const uint32_t round = ptx::load_relaxed(&call_state_of(p).rounds[p.step.wave & 1]);
  const Peer first = first_peer(p);
  work.reset();
  prefetch_scales(p);
  work.gather(p.group.ranks, [&](int source) {
    const Peer peer = source_of(p, source, source == threadIdx.x ? first : p.group.peers[source]);
    if (!peer.slots || peer.channel >= p.call.geometry.channels) return Source{};
    // What a rank has in its slots after it has masked this one may be anything.
    if (p.group.shrinks && has_revoked(p, peer.via)) return Source{};
    char* staging = packet_of(p, peer, round);
    const volatile Packet& packet = at<Packet>(staging, p.call.geometry.packet_at);
    return Source{staging, packet.first, packet.entries, peer.channel, peer.via != p.group.rank};
  });
  const Work::Share share = {p.group.rank, has(p, kDirect) && p.group.nodes == 1 ? 1 : p.group.ranks, p.group.ranks, p.tiling.pieces};
  const Progress progress = begin_move(p);
  // Some warps do the recorder's and the warp's work first, while the others keep memory busy.
  constexpr int kMetadataWarps = 8;
  if (progress.live() && p.step.wave == 0 && blockIdx.x == gridDim.x - 1 && warp_id() == warp_count() - 1 - kMetadataWarps) note_load(p, round);
  if (progress.live() && progress.fault(p).code == kFaultNone) {
    if (const int index = warp_count() - 1 - warp_id(); index < kMetadataWarps) {
      const int warp = index * gridDim.x + blockIdx.x, warps = kMetadataWarps * gridDim.x;
      deliverer.moved = file_entries(p, work, warp, warps);
      if (p.step.wave == 0 && p.call.out_ids) blank_ids(p, p.call.plan.bases[p.group.ranks], warp * kLanes + lane_id(), warps * kLanes);
      if (p.step.wave == 0 && opts(p, kZeroPadding)) zero_padding(p, warp, warps);
    }
    work.each(p, share, [&](Item item) { deliverer.move(work.sources[item.source], item); });
    deliverer.finish();
  }
  end_move(p, round, progress.live(), deliverer.moved);
}

SHUNTER_KERNEL(deliver, kPlainWarps* kLanes) { deliver<PlainMover>(p); }

#if SHUNTER_HOPPER
SHUNTER_KERNEL(deliver_bulk, kCopyWarps* kLanes) { deliver<BulkMover>(p); }
#endif

}  // namespace shunter
