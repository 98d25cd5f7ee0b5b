// How a return opens the messages of a round in which relays sum. Their headers and weights leave
// while the rows are still on their way to the relays.
#pragma once

#include "element.cuh"
#include "recheck.cuh"

namespace shunter {

// stage_weight writes a choice's weight for the relay that applies it.
SHUNTER_INLINE void stage_weight(const Params& p, char* wire, int i) {
  const int top_k = signature_of(p).top_k;
  const Choice choice = load_choice(p, i / top_k, i % top_k);
  if (choice.expert == kNoExpert || choice.node == p.group.node) return;
  const int index = i - i % top_k + choice.column;
  const float weight = p.call.weights ? p.call.weights[index] : 1;
  const uint32_t bits = p.call.ids && p.call.ids[index] == -1 ? kNoWeight : weight == weight ? __float_as_uint(weight) : kNaN32;
  weight_at(p, wire + other(choice.node, p.group.node) * p.call.geometry.staging_bytes, choice.return_at + return_index(choice.place)) = bits;
}

// open_messages is for a whole block, after post_headers.
SHUNTER_INLINE void open_messages(const Params& p, const Progress& progress) {
  __shared__ uint32_t changed;
  if (threadIdx.x == 0) changed = ~0u;
  __syncthreads();
  static_assert(sizeof(Params) <= sizeof(Relay::deferred) && sizeof(Params) % 8 == 0);
  for (int i = threadIdx.x; i < int(sizeof(Params) / 8) && p.step.signals & kSignalDeferred; i += blockDim.x) {
    p.group.state->relays[progress.round % kRelayBuffers].deferred[i] = reinterpret_cast<const uint64_t*>(&p)[i];
  }
  const int top_k = signature_of(p).top_k;
  const Range tokens = wave_range(p);
  // The last warp is busy with the descriptors.
  if (const int threads = blockDim.x - kLanes; progress.sound(p) && relays_weigh(p) && threadIdx.x < threads) {
    char* wire = wire_in(p, self_of(p), progress.round);
#pragma unroll 2
    for (int i = tokens.first * top_k + threadIdx.x; i < tokens.end * top_k; i += threads) stage_weight(p, wire, i);
#pragma unroll 2
    for (int i = threadIdx.x; i < p.call.plan.tokens * top_k && p.call.ids && p.step.wave == 0; i += threads) {
      if (const int index = changed_id(p, i); index >= 0) atomicMin(&changed, uint32_t(index));
    }
  }
  __syncthreads();
  if (warp_id() == 0 && changed != ~0u) refuse_on_links(p, progress.round, {kFaultChangedID, int(changed), p.call.ids[changed]});
  if (threadIdx.x == 0) {
    set_hold(p, progress.round);
    ptx::store_release(&p.group.control_block->doorbells[slot_of(progress.round)], tag_of(progress.round));
  }
  __syncwarp();
}

}  // namespace shunter
