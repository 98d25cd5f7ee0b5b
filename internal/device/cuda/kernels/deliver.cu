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

  // preload starts to load the row of an entry, if this rank wants it. It reads nothing but the
  // packet. The next call of move must be for the same entry, unless the call fails.
  SHUNTER_INLINE void preload(const Source& from, Item item) {
    const Entry& parts = entry_parts(p, true);
    char* ids = entry_at(p, from.base, parts, item.index) + parts.ids_at;
    const bool wanted = p.call.geometry.map_words || (lane_id() < signature_of(p).top_k && local_expert(p, item.source, at<uint16_t>(ids, 2 * lane_id())) >= 0);
    if ((preloaded_ = lanes_where(wanted))) load(from, item);
  }

  SHUNTER_INLINE void move(const Source& from, Item item) {
    const bool near = from.channel < 0, pushed = near && has(p, kDirect);
    if (pushed && item.source != p.group.rank) return;
    const Entry& parts = entry_parts(p, near);
    const Piece piece = piece_of(p, item.part);
    const int top_k = signature_of(p).top_k, words = item.part ? 0 : signature_of(p).scale_words;
    char* entry = entry_at(p, from.base, parts, item.index);
    const int token = from.first + item.index;
    // An entry map has said already that the row is wanted.
    if (p.call.geometry.map_words && !preloaded_) load(from, item);
    bool loaded = p.call.geometry.map_words || preloaded_;
    preloaded_ = false;
    for (int base = 0; base < top_k; base += kLanes) {
      // Whether a row is wanted is known before where it goes, so its load
      // overlaps with finding that out.
      const int k = base + lane_id();
      Choice choice = {};
      int expert = -1;
      if (k < top_k && pushed) choice = load_choice(p, token, k);
      if (k < top_k && !pushed) expert = local_expert(p, item.source, at<uint16_t>(entry, parts.ids_at + 2 * k));
      const bool wanted = pushed ? choice.place & kPlaceFirst && choice.node == p.group.node : expert >= 0;
      if (k < top_k && from.remote) traffic.moved += 2;
      if (!lanes_where(wanted)) continue;
      if (!loaded) load(from, item);
      if (pushed && wanted && choice.rank != p.group.rank) traffic.moved += piece.bytes + 4 * words;
      loaded = true;
      Target to;
      if (wanted) to = pushed ? in_window(choice) : in_output(item.source, expert, entry, parts, k);
      if (from.remote) traffic.await(p);
      scales_.store(to.scales, p.call.out_scales.column_stride);
      rows_.store(to.row ? to.row + piece.offset : nullptr);
      if (pushed) traffic.book(p);
    }
  }

  SHUNTER_INLINE void finish() { rows_.finish(), traffic.end(p); }

  Traffic traffic;

 private:
  SHUNTER_INLINE void load(const Source& from, Item item) {
    const Entry& parts = entry_parts(p, from.channel < 0);
    const Piece piece = piece_of(p, item.part);
    const int token = from.first + item.index, words = item.part ? 0 : signature_of(p).scale_words;
    const bool in_place = item.source == p.group.rank && opts(p, kInPlace);
    char* entry = entry_at(p, from.base, parts, item.index);
    rows_.load((in_place ? row_at(p, p.call.in, token) : entry) + piece.offset, piece.bytes);
    if (from.remote && lane_id() == 0) traffic.moved += piece.bytes + 4 * words;
    scales_.load(in_place ? scales_at(p.call.in_scales, token, 0) : &at<uint32_t>(entry, parts.scales_at),
                 in_place ? p.call.in_scales.column_stride : 1, words);
    if (from.remote) traffic.book(p);
  }

  SHUNTER_INLINE Target in_output(int source, int expert, char* entry, const Entry& parts, int choice) const {
    int row;
    if (has(p, kByExpert)) {
      row = expert_row(p, source, expert, entry, parts, choice);
      if (row < 0) return {};
    } else {
      const uint32_t place = at<uint32_t>(entry, parts.places_at + 4 * choice);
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
  bool preloaded_ = false;
};

// prefetch_scales asks for the scales of each expert's first 64 rows in a small step. By column
// they are written a word at a time, and the cache must read the rest of each sector.
SHUNTER_INLINE void prefetch_scales(const Params& p) {
  constexpr int kBlocks = 4, kSectorRows = 8;
  const int local = blockIdx.x / kBlocks, i = threadIdx.x - 2 * kLanes, stride = signature_of(p).expert_stride;
  if (!p.tiling.small || !stride || local >= p.call.plan.local_experts || i < 0 || i >= 2 * signature_of(p).scale_words) return;
  const int row = min(int(blockIdx.x % kBlocks + i % 2 * kBlocks) * kSectorRows, stride - 1);
  ptx::prefetch(scales_at(p.call.out_scales, local * stride + row, local) + i / 2 * p.call.out_scales.column_stride);
}

// await_packets is for a deliver that has started before its wait has ended. It returns whether
// all packets of the node have come in the time that the block is willing to watch for them.
SHUNTER_INLINE bool await_packets(const Params& p, uint32_t round) {
  bool missing = false;
  const uint64_t since = ptx::now_ns();
  for (int rank = threadIdx.x; rank < p.group.ranks && !missing; rank += blockDim.x) {
    const Peer& peer = p.group.peers[rank];
    const uint32_t* tag = peer.slots ? &peer.mailbox[slot_of(round)].tag : nullptr;
    for (; tag && !missing && ptx::load_acquire(tag) != tag_of(round); ptx::pause()) missing = ptx::now_ns() - since > kEarlyPatienceNs;
  }
  return !__syncthreads_or(missing);
}

template <class Mover>
SHUNTER_INLINE void deliver(const Params& p) {
  __shared__ Work work;
  if (pass_over(p)) return;
  Deliverer<Mover> deliverer(p);
  const uint32_t round = ptx::load_relaxed(&call_state_of(p).rounds[p.step.wave & 1]);
  const Peer first = first_peer(p);
  work.reset();
  prefetch_scales(p);
  const bool preloads = Mover::kBulk && p.tiling.preloads && (p.tiling.streams || await_packets(p, round));
  if (p.tiling.streams) ptx::fence_device();
  else if (p.tiling.preloads && !preloads) ptx::await_predecessor();
  // Any other deliver starts only when its wait has the heads of all packets, or has failed. So the packets can be
  // read, past the L1 cache, while that wait reads their counts. They may hold anything if the
  // call fails, and then no row is stored.
  work.gather(p.group.ranks, [&](int source) {
    const Peer peer = source_of(p, source, source == threadIdx.x ? first : p.group.peers[source]);
    if (!peer.slots || peer.channel >= p.call.geometry.channels) return Source{};
    // What a rank has in its slots after it has masked this one may be anything.
    if (p.group.shrinks && has_revoked(p, peer.via)) return Source{};
    char* staging = packet_of(p, peer, round);
    // Without the end of the wait, only this load orders the rest's rows after their signal.
    if (p.tiling.beside && p.step.part == kPartRest) ptx::load_acquire(&peer.mailbox[slot_of(round)].settled);
    const volatile Packet& packet = at<Packet>(staging, p.call.geometry.packet_at);
    const int first = packet.first, skipped = p.step.part == kPartRest ? packet.early : 0;
    const uint32_t end = p.step.part == kPartEarly ? packet.early : packet.entries;
    return Source{staging, first, int(min(end, uint32_t(signature_of(p).wave_tokens))) - skipped, int16_t(peer.channel), peer.via != p.group.rank, skipped};
  });
  Work::Share share = {p.group.rank, has(p, kDirect) && p.group.nodes == 1 ? 1 : p.group.ranks, p.group.ranks, p.tiling.pieces, p.tiling.entry_shift};
  if (p.tiling.streams) share.start = p.group.node * p.group.node_size, share.some = p.group.node_size;
  if (Mover::kBulk && (preloads || p.tiling.beside)) ptx::fence_async();
  // Some warps write the recorder's loads and the metadata first, while the others keep memory busy.
  // If they follow the packets as those arrive, they move no rows.
  const int metadata_warps = p.tiling.streams ? 4 : 8, spare = p.tiling.streams ? metadata_warps : 0, index = warp_count() - 1 - warp_id();
  const Workers workers = workers_in(blockIdx.x, gridDim.x, warp_count() - spare);
  if (preloads && index >= spare) {
    work.one(share, workers.warp, [&](Item item) {
      // This rank's own rows are not on the link.
      const Source& from = work.sources[item.source];
      const uint32_t entries = from.remote ? entries_for(p, from, item.index, 1 << share.shift, deliverer.traffic.moved) : 0;
      if (entries) deliverer.preload(from, {item.source, item.index + first_lane(entries), item.part});
    });
  }
  if (p.tiling.streams) await_cleared(p, round);
  const Progress progress = begin_move(p);
  if (p.step.part == kPartEarly && blockIdx.x == 0 && threadIdx.x == 0) p.group.state->early.begin_ns = begin_ns();
  const bool once = p.step.wave == 0 && p.step.part != kPartEarly;
  // The wait beside this kernel may fail at any time, so the threads must agree on what they have seen.
  const bool live = p.tiling.streams ? !__syncthreads_or(!progress.live()) : progress.live(), moves = live && progress.fault(p).code == kFaultNone;
  if (live && once && blockIdx.x == gridDim.x - 1 && index == metadata_warps) note_load(p, round);
  if (moves && begin_reading(p)) {
    if (index < metadata_warps) {
      const int warp = index * gridDim.x + blockIdx.x, warps = metadata_warps * gridDim.x;
      if (once && p.call.out_ids) blank_ids(p, p.call.plan.bases[p.group.ranks], warp * kLanes + lane_id(), warps * kLanes);
      deliverer.traffic.moved += file_entries(p, work, warp, warps);
      if (once && opts(p, kZeroPadding)) zero_padding(p, warp, warps);
    }
    if (index >= spare) {
      work.each(p, share, workers, [&](Item item) {
        const Source& from = work.sources[item.source];
        if (!await_entry(p, item.source, from.channel, item.index)) return;
        for (uint32_t left = entries_for(p, from, item.index, 1 << share.shift, deliverer.traffic.moved); left; left &= left - 1) {
          deliverer.move(from, {item.source, from.skipped + item.index + first_lane(left), item.part});
        }
      });
    }
  }
  if (moves) end_reading(p);
  deliverer.finish();
  end_move(p, round, live);
}

SHUNTER_KERNEL(deliver, kPlainWarps* kLanes) { deliver<PlainMover>(p); }

#if SHUNTER_HOPPER
SHUNTER_USUAL_KERNEL(deliver_bulk, kCopyWarps* kLanes) { deliver<BulkMover>(p); }
#endif

}  // namespace shunter
