// How a deliver or a relay moves rows while others are still on their way, and a sum starts without delay.
//
// Its wait runs beside it. The mailboxes lie in host memory, which is too slow for many warps to
// watch, so the wait copies what they say to the State. It stops doing so if nothing moves for a while,
// and goes on as any wait does. When it ends, it says that all has come or that it has failed.
#pragma once

#include "step.cuh"

namespace shunter {

SHUNTER_INLINE Arriving& arriving_of(const Params& p) { return p.group.state->arriving; }

// await_count has a warp wait until a word is above a number, and returns false if the wait has failed.
SHUNTER_INLINE bool await_count(const uint32_t* word, uint32_t number) {
  uint32_t count;
  while (count = from_lane(lane_id() == 0 ? ptx::load_acquire(word) : 0, 0), count <= number) ptx::doze();
  __syncwarp();
  // Bulk copies will read the rows.
  ptx::fence_async();
  return count != kArrivingFailed;
}

SHUNTER_INLINE bool await_returned(const Params& p, uint32_t position) { return await_count(&arriving_of(p).returned, position); }

// await_entry is for a deliver, and returns at once unless that streams.
SHUNTER_INLINE bool await_entry(const Params& p, int source, int channel, int index) {
  return !p.tiling.streams || channel < 0 || await_count(&arriving_of(p).entries[source], index);
}

// await_cleared is for a whole block of a deliver or a sum that streams, before it reads its Progress.
SHUNTER_INLINE void await_cleared(const Params& p, uint32_t round) {
  while (threadIdx.x == 0 && ptx::load_acquire(&arriving_of(p).cleared) != 2 * round + 1) ptx::pause();
  __syncthreads();
  ptx::fence_async();
}

// begin_reading tells a block of a deliver whether it may write outputs, which it may until end_reading.
SHUNTER_INLINE bool begin_reading(const Params& p) {
  return !p.tiling.streams || !__syncthreads_or(threadIdx.x == 0 && atomicAdd(&arriving_of(p).readers, 1) & kArrivingFailed);
}

SHUNTER_INLINE void end_reading(const Params& p) {
  if (!p.tiling.streams) return;
  __syncthreads();
  if (threadIdx.x == 0) ptx::fence_device(), atomicAdd(&arriving_of(p).readers, ~0u);
}

// The rest is for the whole block of the wait.

SHUNTER_INLINE void clear_successor(const Params& p, uint32_t round) {
  __syncthreads();
  if (threadIdx.x == 0) ptx::store_release_device(&arriving_of(p).cleared, 2 * round + 1);
}

// entries_in returns the whole entries in the part of a message that has come.
SHUNTER_INLINE uint32_t entries_in(const Params& p, uint32_t ready) {
  const Geometry& geometry = p.call.geometry;
  const int64_t bytes = int64_t(ready) * 1024 - geometry.entries_at + (p.step.wave > 0 ? geometry.packet_at : 0);
  return ready == kReadyAll ? kReadyAll : bytes < 0 ? 0 : uint32_t(bytes / geometry.far.stride);
}

// reset_arriving comes before the wait lets the next kernel start.
SHUNTER_INLINE void reset_arriving(const Params& p) {
  for (int rank = threadIdx.x; rank < p.group.ranks; rank += blockDim.x) arriving_of(p).entries[rank] = 0;
  if (threadIdx.x == 0) arriving_of(p).readers = arriving_of(p).returned = 0;
  ptx::fence_device();
  __syncthreads();
}

// watch_packets follows the messages of a dispatch, which have all been opened. Like watch_returns, it
// notes a rank that it has seen missing last.
SHUNTER_INLINE void watch_packets(const Params& p, uint32_t round, volatile int& awaited) {
  uint64_t since = ptx::now_ns();
  for (bool all = false; !all && ptx::now_ns() - since < kEarlyPatienceNs; ptx::pause()) {
    all = true;
#pragma unroll 1
    for (int rank = threadIdx.x; rank < p.group.ranks; rank += blockDim.x) {
      const Peer& peer = p.group.peers[rank];
      uint32_t* word = &arriving_of(p).entries[rank];
      if (peer.channel < 0 || *word == kReadyAll) continue;
      const uint32_t entries = entries_in(p, ptx::load_acquire(&peer.mailbox[slot_of(round)].ready));
      if (entries != kReadyAll) all = false, awaited = rank;
      if (entries > *word) ptx::store_release_device(word, entries), since = ptx::now_ns();
    }
  }
  __syncthreads();
}

// watch_returns follows the returns of the node's ranks, once the weights have come if the relay needs those.
SHUNTER_INLINE void watch_returns(const Params& p, uint32_t round, volatile int& awaited) {
  uint64_t since = ptx::now_ns();
  bool late = false;
  for (int i = threadIdx.x; i < link_count(p) && p.step.scope == kScopeRelay; i += blockDim.x) {
    const uint32_t* opened = &p.group.link_mailbox[i * kSlots + slot_of(round)].opened;
    for (; !late && ptx::load_acquire(opened) != tag_of(round); ptx::pause()) {
      late = ptx::now_ns() - since > kEarlyPatienceNs, awaited = p.group.links[i].rank;
    }
  }
  late = __syncthreads_or(late);
  for (uint32_t known = 0; warp_id() == 0 && !late && known < kReadyAll; ptx::pause()) {
    uint32_t least = kReadyAll;
    // Two lanes look at each rank: the first at whether it has ended, and the second at how far it has got.
#pragma unroll 1
    for (int i = lane_id(); i - lane_id() < 2 * p.group.node_size; i += kLanes) {
      const Mailbox* mailbox = i < 2 * p.group.node_size ? &p.group.peers[member(p, i / 2)].mailbox[slot_of(round)] : nullptr;
      const uint32_t value = mailbox ? ptx::load_acquire(i % 2 ? &mailbox->ready : &mailbox->opened) : 0, opened = __shfl_xor_sync(kAllLanes, value, 1);
      if (mailbox && i % 2 && opened != tag_of(round)) least = min(least, value), awaited = member(p, i / 2);
    }
    __syncwarp();
    if (least = __reduce_min_sync(kAllLanes, least); least > known) {
      if (lane_id() == 0) ptx::store_release_device(&arriving_of(p).returned, least);
      known = least, since = ptx::now_ns();
    }
    late = lanes_where(ptx::now_ns() - since > kEarlyPatienceNs);
  }
  __syncthreads();
}

// end_arriving follows the wait. After a failure it returns once the deliver writes no more.
SHUNTER_INLINE void end_arriving(const Params& p, bool failed) {
  Arriving& arriving = arriving_of(p);
  const uint32_t count = failed ? kArrivingFailed : kReadyAll;
  for (int rank = threadIdx.x; rank < p.group.ranks; rank += blockDim.x) ptx::store_release_device(&arriving.entries[rank], count);
  if (threadIdx.x == 0) ptx::store_release_device(&arriving.returned, count);
  __syncthreads();
  if (failed && threadIdx.x == 0) {
    atomicOr(&arriving.readers, kArrivingFailed);
    while (ptx::load_acquire(&arriving.readers) != kArrivingFailed) ptx::pause();
  }
  __syncthreads();
}

}  // namespace shunter
