// The relay step: sums the rows that this node has for each token of this rank's relay channels.
#include "fan_in.cuh"
#include "step.cuh"

namespace shunter {

template <class Summer>
SHUNTER_INLINE void relay(const Params& p) {
  __shared__ Work work;
  work.reset();
  const Progress progress = begin_move(p);
  if (progress.sound(p)) {
    const int links = link_count(p);
    work.gather(links, [&](int i) {
      const Link link = p.group.links[i];
      const Peer source = source_of(p, link.rank, p.group.peers[link.rank]);
      if (!source.slots || source.via != p.group.rank) return Source{};
      const Range range = relayed_window(p, link.channel);
      return Source{block_of(p, source, progress.round), range.first, range.end - range.first, int16_t(link.channel), 0};
    });
    Summer summer(p);
    char* stagings = wire_in(p, self_of(p), progress.round) + p.call.geometry.out_at;
    work.each(p, {0, links, links, p.tiling.pieces, 0}, [&](Item item) {
      const Source& from = work.sources[item.source];
      const Relayed token = channel_tokens(p, from.channel)[from.first + item.index];
      char* to = ring_row(p, stagings + from.channel * p.call.geometry.staging_bytes, from.first + item.index, signature_of(p).wave_tokens);
      const auto term_of = [&](int i) { return Term{block_row(p, from.base, token.return_at + i), 1, 0}; };
      summer.sum(to, piece_of(p, item.part), token.returns, term_of);
      if (has(p, kSumsWeights) && item.part == 0) sum_weights(p, &at<float>(to, p.call.geometry.weights_at), token.returns, term_of);
    });
  }
  end_move(p, progress.round, progress.live());
}

SHUNTER_KERNEL(relay, kPlainWarps* kLanes) { relay<PlainSummer<BF16, 1, false>>(p); }
SHUNTER_KERNEL(relay_ieee, kPlainWarps* kLanes) { relay<PlainSummer<IEEE, 1, false>>(p); }

#if SHUNTER_HOPPER
SHUNTER_KERNEL(relay_bulk, kSumWarps* kLanes) { relay<BulkSummer<BF16, 0>>(p); }
SHUNTER_KERNEL(relay_ieee_bulk, kSumWarps* kLanes) { relay<BulkSummer<IEEE, 0>>(p); }
#endif

}  // namespace shunter
