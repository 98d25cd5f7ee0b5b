// The pack step: fills this rank's packets with a wave of tokens.
#include "cast.cuh"
#include "fan_out.cuh"
#include "maps.cuh"
#include "router.cuh"
#include "step.cuh"

namespace shunter {

// write_choice writes a choice's part of the routing in an entry.
SHUNTER_INLINE void write_choice(const Params& p, char* entry, int node, const Routed& it) {
  const Entry& parts = entry_parts(p, node == p.group.node);
  const Choice& choice = it.choice;
  at<uint16_t>(entry, parts.ids_at + 2 * choice.column) = choice.expert;
  at<uint32_t>(entry, parts.places_at + 4 * choice.column) = choice.place;
  if (has(p, kByExpert)) at<uint32_t>(entry, parts.rows_at + 4 * choice.column) = choice.row;
  if (has(p, kWeighted)) at<float>(entry, parts.weights_at + 4 * choice.column) = it.weight;
  if (choice.marks & kMarkFirstOfNode && choice.node == node) {
    at<Relayed>(entry, parts.record_at) = {it.token, int32_t(choice.return_at), choice.returns};
  }
}

// part_range returns the tokens that a pack takes.
SHUNTER_INLINE Range part_range(const Params& p) {
  const Range wave = wave_range(p);
  const int middle = min(wave.first + p.tiling.early_tokens, wave.end);
  return {p.step.part == kPartRest ? middle : wave.first, p.step.part == kPartEarly ? middle : wave.end};
}

// Packer knows this rank's packets, by node, in shared memory.
struct Packer {
  struct Staging {
    char* base;
    int first;
  };
  Staging stagings[kMaxRanks];

  // open fills the staging buffers, which the block may use once it has synchronized.
  SHUNTER_INLINE void open(const Params& p, const Peer& self, const Progress& progress) {
    for (int node = threadIdx.x; node < p.group.nodes && progress.live(); node += blockDim.x) {
      const Range range = node == p.group.node ? wave_range(p) : packed_window(p, node);
      stagings[node] = {packet_for(p, self, node, progress.round), range.first};
      if (blockIdx.x != 0 || p.step.part == kPartRest) continue;
      const int early = p.step.part == kPartEarly ? part_range(p).end : range.end;
      at<Packet>(stagings[node].base, p.call.geometry.packet_at) = {range.first, range.end - range.first, early - range.first};
    }
  }

  SHUNTER_INLINE char* own_entry(const Params& p, int token) const {
    const Staging& staging = stagings[p.group.node];
    return entry_at(p, staging.base, p.call.geometry.near, token - staging.first);
  }

  SHUNTER_INLINE char* far_entry(const Params& p, const Choice& choice) const {
    const Staging& staging = stagings[choice.node];
    return entry_at(p, staging.base, p.call.geometry.far, choice.packed - staging.first);
  }

  // write_routing writes the counts and the records, a thread for each value.
  SHUNTER_INLINE void write_routing(const Params& p) const {
    // Between nodes this takes longer than a row, so all blocks share it.
    const int warp = p.group.nodes > 1 ? warp_id() * gridDim.x + blockIdx.x : blockIdx.x * warp_count() + warp_id();
    const int thread = warp * kLanes + lane_id(), threads = gridDim.x * blockDim.x;
    const int buckets = p.call.plan.buckets, top_k = signature_of(p).top_k;
    for (int i = thread; i < p.group.nodes * buckets && p.step.wave == 0 && p.step.part != kPartRest; i += threads) {
      at<int32_t>(stagings[i / buckets].base, 4 * (i % buckets)) = p.call.plan.counts[i % buckets];
    }
    const Range tokens = part_range(p);
    write_maps(p, stagings[0].base, tokens);
    // A token has an entry for each of its nodes, and each has all its choices. So with several
    // nodes there is a thread for each pair of choices.
    const int pairs = p.group.nodes > 1 ? top_k : 1;
    for (int64_t pair = p.group.nodes > 1 ? threads - 1 - thread : thread; pair < int64_t(tokens.end - tokens.first) * top_k * pairs; pair += threads) {
      const int i = pairs == 1 ? pair : pair / pairs, turn = pair - int64_t(i) * pairs;
      Routed it = {{}, tokens.first + i / top_k};
      it.choice = load_choice(p, it.token, i % top_k);
      const Choice first = p.group.nodes > 1 ? load_choice(p, it.token, turn) : Choice{};
      if (has(p, kWeighted)) it.weight = p.call.weights[it.token * top_k + it.choice.column];
      if (turn == 0) write_choice(p, own_entry(p, it.token), p.group.node, it);
      if (first.marks & kMarkFirstOfNode && first.node != p.group.node) write_choice(p, far_entry(p, first), first.node, it);
    }
  }

  // target returns the entry that needs a token's row for one of its choices.
  SHUNTER_INLINE char* target(const Params& p, int token, int turn) const {
    if (turn >= signature_of(p).top_k) return nullptr;
    const Choice choice = load_choice(p, token, turn);
    if (!(choice.marks & kMarkFirstOfNode)) return nullptr;
    if (choice.node != p.group.node) return far_entry(p, choice);
    const bool read_here = !has(p, kDirect) && (!opts(p, kInPlace) || choice.marks & kMarkNeighbour);
    return read_here ? own_entry(p, token) : nullptr;
  }

  // fan_out gives a copier each piece that has a target.
  template <class Copier>
  SHUNTER_INLINE void fan_out(const Params& p, Copier copier) const {
    each_piece(p, part_range(p), blockIdx.x, gridDim.x, [&](int token, int number) {
      bool loaded = false;
      for (int base = 0; base < signature_of(p).top_k; base += kLanes) {
        char* entry = target(p, token, base + lane_id());
        if (!lanes_where(entry != nullptr)) continue;
        if (!loaded) copier.load(token, piece_of(p, number));
        loaded = true;
        copier.store(entry);
      }
    });
    copier.finish();
  }
};

// RowCopier copies a piece of a token, and its scales with the first, to the
// entry of every lane that gives one. Caster does the same with a cast.
template <class Mover>
class RowCopier {
 public:
  SHUNTER_INLINE explicit RowCopier(const Params& p) : p(p), rows_(p) {}

  SHUNTER_INLINE void load(int token, Piece piece) {
    offset_ = piece.offset;
    rows_.load(row_at(p, p.call.in, token) + offset_, piece.bytes);
    scales_.load(scales_at(p.call.in_scales, token, 0), p.call.in_scales.column_stride, offset_ ? 0 : signature_of(p).scale_words);
  }

  SHUNTER_INLINE void store(char* entry) {
    scales_.store(entry ? &at<uint32_t>(entry, p.call.geometry.far.scales_at) : nullptr, 1);
    rows_.store(entry ? entry + offset_ : nullptr);
  }

  SHUNTER_INLINE void finish() { rows_.finish(); }

 private:
  const Params& p;
  Mover rows_;
  WordMover scales_;
  int offset_;
};

SHUNTER_INLINE Progress begin_pack(const Params& p) {
  const Range tokens = part_range(p);
  const int64_t bytes = signature_of(p).cast == kCastNone ? signature_of(p).row_bytes : 2 * p.call.hidden;
  prefetch(p, p.call.in + tokens.first * bytes, (tokens.end - tokens.first) * bytes);
  if (const int first = tokens.first * signature_of(p).top_k, choices = tokens.end * signature_of(p).top_k - first; p.step.part == kPartEarly) {
    prefetch(p, p.call.plan.choices + first, choices * sizeof(Choice));
    if (has(p, kWeighted)) prefetch(p, p.call.weights + first, choices * sizeof(float));
  }
  return begin_move(p);
}

// pack runs the step for a plan that exists.
template <class Copier>
SHUNTER_INLINE void pack(const Params& p) {
  __shared__ Packer packer;
  if (pass_over(p)) return;
  const Peer self = self_of(p);
  const Progress progress = begin_pack(p);
  packer.open(p, self, progress);
  __syncthreads();
  if (progress.live()) {
    post_headers(p, progress);
    packer.write_routing(p);
    if (p.group.nodes > 1 || !has(p, kDirect)) packer.fan_out(p, Copier(p));
  }
  end_move(p, progress.round, progress.live());
}

// pack_rows is for the blocks that do not route. They have no plan yet, so they
// copy every token to this rank's slot, needed or not.
template <class Copier>
SHUNTER_INLINE void pack_rows(const Params& p) {
  Copier copier(p);
  const Peer self = self_of(p);
  const Progress progress = begin_pack(p);
  each_piece(p, wave_range(p), blockIdx.x - p.tiling.routers, gridDim.x - p.tiling.routers, [&](int token, int number) {
    copier.load(token, piece_of(p, number));
    const bool stores = progress.live() && lane_id() == 0;
    copier.store(stores ? entry_at(p, slot_in(p, self, progress.round), p.call.geometry.near, token) : nullptr);
  });
  end_move(p, progress.round, progress.live());
}

// route_and_pack makes the plan of a few tokens on one node, and writes all of
// the packet but its rows. The first block counts all tokens. Each other one
// routes a batch, and counts the tokens before that again to depend on no block.
SHUNTER_INLINE void route_and_pack(const Params& p) {
  __shared__ Faults faults;
  int32_t* counts = reinterpret_cast<int32_t*>(ptx::dynamic_shared());
  const Peer self = self_of(p);
  const int each = tokens_per_batch(p), tokens = p.call.plan.tokens, own = blockIdx.x == 0 ? tokens : (blockIdx.x - 1) * each;
  if (const int i = threadIdx.x * 16; blockIdx.x == 0 && i < tokens * signature_of(p).top_k) {
    if (p.call.ids) ptx::prefetch(p.call.ids + i);
    if (p.call.weights) ptx::prefetch(p.call.weights + i);
  }
  prepare_route(p, faults, 1);
  Progress progress = begin_move(p);
  // The headers' places come into the L1 cache while the tokens are counted.
  if (blockIdx.x == 0 && threadIdx.x < p.group.ranks) ptx::prefetch_near(&p.group.peers[threadIdx.x].post);
  Routed routed;
  for (int token = warp_id() * each; token <= own && token < tokens; token += warp_count() * each) {
    const Batch batch(p, batch_from(p, token), &faults.bad_id);
    if (token == own) routed = batch.route();
    else batch.count(counts);
  }
  __syncthreads();
  char* staging = slot_in(p, self, progress.round);
  if (routed.token >= 0) {
    add_counts(p, routed.choice, counts);
    store_choice(p, routed.token, routed.turn, routed.choice);
    if (progress.live()) write_choice(p, entry_at(p, staging, p.call.geometry.near, routed.token), 0, routed);
  }
  if (blockIdx.x == 0) {
    for (int bucket = threadIdx.x; bucket < p.call.plan.buckets; bucket += blockDim.x) {
      const int count = faults.total(p, bucket, counts[bucket]);
      if (progress.live()) at<int32_t>(staging, 4 * bucket) = count;
    }
    if (progress.live() && threadIdx.x == 0) at<Packet>(staging, p.call.geometry.packet_at) = {0, tokens, tokens};
    __syncthreads();
    faults.write_head(p);
    progress.head.fault = faults.first(p);
    post_headers(p, progress);
  }
  end_move(p, progress.round, progress.live());
}

SHUNTER_KERNEL(pack, kPlainWarps* kLanes) { pack<RowCopier<PlainMover>>(p); }
SHUNTER_KERNEL(pack_cast, kRouteWarps* kLanes) { pack<Caster<8>>(p); }
SHUNTER_KERNEL(pack_cast_fp4, kRouteWarps* kLanes) { pack<Caster<4>>(p); }

SHUNTER_USUAL_KERNEL(route_and_pack, kRouteWarps* kLanes) {
  if (blockIdx.x < p.tiling.routers) return route_and_pack(p);
  if (p.call.format.bits == 8) return pack_rows<Caster<8>>(p);
  p.call.format.bits == 4 ? pack_rows<Caster<4>>(p) : pack_rows<RowCopier<PlainMover>>(p);
}

#if SHUNTER_HOPPER
SHUNTER_KERNEL(pack_bulk, kCopyWarps* kLanes) { pack<RowCopier<BulkMover>>(p); }
#endif

}  // namespace shunter
