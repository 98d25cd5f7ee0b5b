// The relay step: sums the rows that this node has for each token of this rank's relay channels.
#include "arriving.cuh"
#include "fan_in.cuh"

namespace shunter {

// take_relay tells a whole block whether a round's relay is its kernel's to run.
SHUNTER_INLINE bool take_relay(Relay& state, uint32_t round, int taker) {
  const uint32_t free = round * kRelayOwners + kRelayByNone, mine = round * kRelayOwners + taker;
  const uint32_t owner = threadIdx.x == 0 ? atomicCAS(&state.owner, free, mine) : 0;
  return __syncthreads_or(threadIdx.x == 0 && (owner == free || owner == mine));
}

// release_chunk counts a piece that a warp has summed, and lets the proxy send its chunk if that was the last.
SHUNTER_INLINE void release_chunk(const Params& p, Relay& state, uint32_t round, int link, int index, int rows) {
  __syncwarp();
  if (lane_id() != 0) return;
  const int size = chunk_rows(p, rows), chunk = index / size;
  uint32_t* summed = &state.summed[link * message_chunks(p) + chunk];
  if (ptx::count_in(summed) + 1 != uint32_t(min(size, rows - chunk * size) * p.tiling.pieces)) return;
  *summed = 0;
  ptx::store_release(&descriptor_of(p, link, round).released[chunk], tag_of(round));
}

// sum_channels takes one link after another, in the order in which the returns fill their blocks.
template <class Summer>
SHUNTER_INLINE void sum_channels(const Params& p, Work& work, Relay& state, uint32_t round) {
  const int links = link_count(p);
  work.reset();
  work.gather(links, [&](int i) {
    const Link link = p.group.links[i];
    const Peer source = source_of(p, link.rank, p.group.peers[link.rank]);
    if (!source.slots || source.via != p.group.rank) return Source{};
    const Range range = relayed_window(p, link.channel);
    return Source{block_of(p, source, round), range.first, range.end - range.first, int16_t(link.channel), 0};
  });
  Summer summer(p);
  char* stagings = wire_in(p, self_of(p), round) + p.call.geometry.out_at;
  const uint32_t pieces = p.tiling.pieces, per_link = work.most * pieces;
  // After a recovery the links are no longer one for each node, and the relay waits for whole returns.
  const bool regular = !active_mask_of(p).degraded;
  each_number(&state.taken, per_link * links, workers_in(blockIdx.x, gridDim.x), [&](uint32_t number) {
    const int passed = number / per_link, link = (p.group.node + passed) % links, index = number % per_link / pieces, part = number % pieces;
    const Source& from = work.sources[link];
    if (index >= from.count) return;
    const Relayed token = channel_tokens(p, from.channel)[from.first + index];
    if (p.tiling.streams && !await_returned(p, regular ? (passed << kProgressShift) + token.token : kReadyAll - 1)) return;
    char* staging = stagings + from.channel * p.call.geometry.staging_bytes;
    char* to = ring_row(p, staging, from.first + index, signature_of(p).wave_tokens);
    const auto term_of = [&](int i) {
      const uint32_t weight = relays_weigh(p) ? ptx::load_relaxed(&weight_at(p, staging, token.return_at + i)) : __float_as_uint(1);
      return weight == kNoWeight ? Term{} : Term{block_row(p, from.base, token.return_at + i), __uint_as_float(weight), 0};
    };
    summer.sum(to, piece_of(p, part), token.returns, term_of);
    if (has(p, kSumsWeights) && part == 0) sum_weights(p, &at<float>(to, p.call.geometry.weights_at), token.returns, term_of);
    if (p.tiling.streams) release_chunk(p, state, round, link, index, from.count);
    __syncwarp();
  });
}

// signal_relayed gives SignalRelayed if this block is the last to end.
SHUNTER_INLINE void signal_relayed(const Params& p, Relay& state, uint32_t round, int taker) {
  __syncthreads();
  if (warp_id() != 0 || !lanes_where(lane_id() == 0 && ptx::count_in(&state.finished) == gridDim.x - 1)) return;
  if (lane_id() == 0) state.finished = 0;
  ptx::fence_system();
  if (lane_id() == 0) ptx::store_relaxed(&state.ended, round * kRelayOwners + taker);
  if (lane_id() == 0) ptx::store_relaxed(&p.group.control_block->relayed[slot_of(round)], tag_of(round));
  for (int local = lane_id(); local < p.group.node_size; local += kLanes) ptx::store_relaxed(&post_to(p, local, round)->tag, tag_of(round));
}

template <class Summer>
SHUNTER_INLINE void relay(const Params& p) {
  __shared__ Work work;
  if (pass_over(p)) return;
  const Progress progress = begin_move(p);
  Relay& state = p.group.state->relays[progress.round % kRelayBuffers];
  // The wait beside this kernel may fail at any time, so the threads must agree on what they have seen.
  const bool live = !__syncthreads_or(!progress.live()), mine = live && take_relay(state, progress.round, kRelayByStep);
  if (mine && (p.step.wave > 0 || progress.fault(p).code == kFaultNone)) sum_channels<Summer>(p, work, state, progress.round);
  // The tag also says that all kernels before this one have ended, unless the proxy's relay has given it.
  if (mine) ptx::release_successor();
  ptx::await_predecessor();
  if (live && blockIdx.x == 0 && threadIdx.x == 0) stamp(p, progress.round);
  if (mine && !__syncthreads_or(peek(p.group.state->broken))) signal_relayed(p, state, progress.round, kRelayByStep);
}

SHUNTER_KERNEL(relay, kPlainWarps* kLanes) { relay<PlainSummer<BF16, 1, false>>(p); }
SHUNTER_KERNEL(relay_ieee, kPlainWarps* kLanes) { relay<PlainSummer<IEEE, 1, false>>(p); }

#if SHUNTER_HOPPER
SHUNTER_KERNEL(relay_bulk, kSumWarps* kLanes) { relay<BulkSummer<BF16, 0>>(p); }
SHUNTER_KERNEL(relay_ieee_bulk, kSumWarps* kLanes) { relay<BulkSummer<IEEE, 0>>(p); }
#endif

// shunter_relay_deferred is the relay that the proxy starts. It takes its call from the return.
extern "C" __global__ void __launch_bounds__(kSumWarps* kLanes, 1) shunter_relay_deferred(const __grid_constant__ DeferredRelay deferred) {
  __shared__ Work work;
  __shared__ Params p;
  Relay& state = deferred.state->relays[deferred.round % kRelayBuffers];
  if (!take_relay(state, deferred.round, kRelayByProxy)) return;
  for (int i = threadIdx.x; i < int(sizeof(Params) / 8); i += blockDim.x) reinterpret_cast<uint64_t*>(&p)[i] = state.deferred[i];
  __syncthreads();
  if (threadIdx.x == 0) {
    const int bytes = signature_of(p).row_bytes;
    p.step = {kOpRelay, kSignalRelayed};
    p.tiling = {kPlainPieceBytes, (bytes + kPlainPieceBytes - 1) / kPlainPieceBytes, bytes % 16 ? 2 : 16};
  }
  __syncthreads();
  const bool sound = progress_of(p).fault(p).code == kFaultNone, bf16 = signature_of(p).element == kElementBF16;
  if (sound && bf16) sum_channels<PlainSummer<BF16, 1, false>>(p, work, state, deferred.round);
  if (sound && !bf16) sum_channels<PlainSummer<IEEE, 1, false>>(p, work, state, deferred.round);
  signal_relayed(p, state, deferred.round, kRelayByProxy);
}

}  // namespace shunter
