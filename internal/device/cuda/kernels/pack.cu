// The pack step: fills this rank's parcels with a wave of tokens.
#include "cast.cuh"
#include "fan_out.cuh"
#include "router.cuh"
#include "step.cuh"

namespace shunter {

// write_choice writes a choice's part of the routing in an entry.
SHUNTER_INLINE void write_choice(const Params& p, char* entry, const Entry& parts, int node, int token, const Choice& choice) {
  at<uint16_t>(entry, parts.ids_at + 2 * choice.slot) = choice.expert;
  at<uint32_t>(entry, parts.places_at + 4 * choice.slot) = choice.place;
  if (has(p, kByExpert)) at<uint32_t>(entry, parts.rows_at + 4 * choice.slot) = choice.row;
  if (has(p, kWeighted)) at<float>(entry, parts.weights_at + 4 * choice.slot) = p.call.weights[token * terms_of(p).top_k + choice.slot];
  if (choice.marks & kMarkFirstOfNode && choice.node == node) {
    at<Relayed>(entry, parts.record_at) = {token, int32_t(choice.return_at), choice.returns};
  }
}

// Packer knows this rank's parcels, by node, in shared memory.
struct Packer {
  struct Box {
    char* base;
    int first;
  };
  Box boxes[kMaxRanks];

  SHUNTER_INLINE void open(const Params& p, uint32_t round) {
    for (int node = threadIdx.x; node < p.group.nodes; node += blockDim.x) {
      const Range range = node == p.group.node ? wave_range(p) : packed_window(p, node);
      boxes[node] = {parcel_for(p, self_of(p), node, round), range.first};
      if (blockIdx.x == 0) at<Parcel>(boxes[node].base, p.call.geometry.parcel_at) = {range.first, range.end - range.first};
    }
    __syncthreads();
  }

  SHUNTER_INLINE char* own_entry(const Params& p, int token) const {
    const Box& box = boxes[p.group.node];
    return entry_at(p, box.base, p.call.geometry.near, token - box.first);
  }

  SHUNTER_INLINE char* far_entry(const Params& p, const Choice& choice) const {
    const Box& box = boxes[choice.node];
    return entry_at(p, box.base, p.call.geometry.far, choice.packed - box.first);
  }

  // write_routing writes the counts and the records, a thread for each value.
  SHUNTER_INLINE void write_routing(const Params& p) const {
    const int thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
    const int buckets = p.call.plan.buckets, top_k = terms_of(p).top_k;
    for (int i = thread; i < p.group.nodes * buckets && p.step.wave == 0; i += threads) {
      at<int32_t>(boxes[i / buckets].base, 4 * (i % buckets)) = p.call.plan.counts[i % buckets];
    }
    const Range tokens = wave_range(p);
    for (int i = thread; i < (tokens.end - tokens.first) * top_k; i += threads) {
      const int token = tokens.first + i / top_k;
      const Choice choice = load_choice(p, token, i % top_k);
      write_choice(p, own_entry(p, token), p.call.geometry.near, p.group.node, token, choice);
      for (int turn = 0; turn < top_k && p.group.nodes > 1; turn++) {
        const Choice first = load_choice(p, token, turn);
        if (!(first.marks & kMarkFirstOfNode) || first.node == p.group.node) continue;
        write_choice(p, far_entry(p, first), p.call.geometry.far, first.node, token, choice);
      }
    }
  }

  // target returns the entry that needs a token's row for one of its choices.
  SHUNTER_INLINE char* target(const Params& p, int token, int turn) const {
    // While the first block routes, the others copy every token, needed or not.
    if (p.grain.route_warps) return turn == 0 ? own_entry(p, token) : nullptr;
    if (turn >= terms_of(p).top_k) return nullptr;
    const Choice choice = load_choice(p, token, turn);
    if (!(choice.marks & kMarkFirstOfNode)) return nullptr;
    if (choice.node != p.group.node) return far_entry(p, choice);
    const bool read_here = !has(p, kDirect) && (!opts(p, kInPlace) || choice.marks & kMarkNeighbour);
    return read_here ? own_entry(p, token) : nullptr;
  }

  // fan_out calls load(token, piece) for each piece that has a target, and then
  // store(entry, piece) with a target or null in each lane.
  template <class Load, class Store>
  SHUNTER_INLINE void fan_out(const Params& p, Load load, Store store) const {
    if (p.group.nodes == 1 && has(p, kDirect)) return;
    const int routing = p.grain.route_warps ? 1 : 0;
    each_piece(p, wave_range(p), blockIdx.x - routing, gridDim.x - routing, [&](int token, int number) {
      const Piece piece = piece_of(p, number);
      bool loaded = false;
      for (int base = 0; base < terms_of(p).top_k; base += kLanes) {
        char* entry = target(p, token, base + lane_id());
        if (!lanes_where(entry != nullptr)) continue;
        if (!loaded) load(token, piece);
        loaded = true;
        store(entry, piece);
      }
    });
  }

  template <class Mover>
  SHUNTER_INLINE void copy_rows(const Params& p) const {
    Mover rows(p);
    WordMover scales;
    const auto load = [&](int token, Piece piece) {
      rows.load(row_at(p, p.call.in, token) + piece.offset, piece.bytes);
      scales.load(scales_at(p.call.in_scales, token, 0), p.call.in_scales.column_stride, piece.offset ? 0 : terms_of(p).scale_words);
    };
    fan_out(p, load, [&](char* entry, Piece piece) {
      scales.store(entry ? &at<uint32_t>(entry, p.call.geometry.far.scales_at) : nullptr, 1);
      rows.store(entry ? entry + piece.offset : nullptr);
    });
    rows.finish();
  }

  SHUNTER_INLINE void cast_rows(const Params& p) const {
    CastMover rows(p);
    fan_out(p, [&](int token, Piece piece) { rows.load(token, piece); }, [&](char* entry, Piece) { rows.store(entry); });
  }
};

SHUNTER_KERNEL(pack, kRouteWarps* kLanes) {
  __shared__ Packer packer;
  const Progress progress = begin_move(p);
  if (progress.live) {
    packer.open(p, progress.round);
    if (p.grain.route_warps && blockIdx.x == 0) {
      route_alone(
          p, [&](int bucket, int count) { at<int32_t>(packer.boxes[0].base, 4 * bucket) = count; },
          [&](int token, const Choice& choice) { write_choice(p, packer.own_entry(p, token), p.call.geometry.near, 0, token, choice); });
    } else {
      if (!p.grain.route_warps) packer.write_routing(p);
      terms_of(p).cast == kCastNone ? packer.copy_rows<PlainMover>(p) : packer.cast_rows(p);
    }
  }
  end_move(p, progress, 0);
}

#if SHUNTER_HOPPER
SHUNTER_KERNEL(pack_bulk, kCopyWarps* kLanes) {
  __shared__ Packer packer;
  const Progress progress = begin_move(p);
  if (progress.live) {
    packer.open(p, progress.round);
    packer.write_routing(p);
    packer.copy_rows<BulkMover>(p);
  }
  end_move(p, progress, 0);
}
#endif

}  // namespace shunter
