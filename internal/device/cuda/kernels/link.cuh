// The bytes that kernels move to and from other ranks: their count, and the paced
// link on which a benchmark times a rank that has no real peers.
//
// A paced link is a clock in device memory that says until when the link is busy. A
// warp first raises it to the present, so that idle time earns nothing, and then adds
// the time that its bytes take. Without a pace, each function here is one branch.
#pragma once

#include "address.cuh"

namespace shunter {

SHUNTER_INLINE void count_moved(const Params& p, unsigned long long bytes) {
  atomicAdd(reinterpret_cast<unsigned long long*>(&p.group.state->peer_bytes[blockIdx.x % kCounters]), bytes);
}

SHUNTER_INLINE unsigned long long link_time() { return ptx::now_ns() << kLinkTickShift; }

// booked_until is when the link will have carried the warp's latest bytes.
SHUNTER_INLINE unsigned long long& booked_until() {
  __shared__ unsigned long long ends[kLanes];
  return ends[warp_id()];
}

// A whole warp calls each of the next three functions, and open_link first.
SHUNTER_INLINE void open_link(const Params& p) {
  if (p.group.link_pace && lane_id() == 0) booked_until() = link_time();
}

SHUNTER_INLINE void await_link(const Params& p) {
  if (!p.group.link_pace) return;
  while (lane_id() == 0 && int64_t(link_time() - booked_until()) < 0) ptx::pause();
  __syncwarp();
}

// book_link puts the bytes that the lanes have moved on the link, once it has carried
// their earlier ones. It counts them too, so it sets moved to 0.
SHUNTER_INLINE void book_link(const Params& p, uint32_t& moved) {
  if (!p.group.link_pace) return;
  const unsigned long long bytes = __reduce_add_sync(kAllLanes, moved), ticks = bytes * p.group.link_pace / kPaceBytes;
  moved = 0;
  if (!bytes) return;
  await_link(p);
  if (lane_id() != 0) return;
  unsigned long long* clock = reinterpret_cast<unsigned long long*>(&p.group.state->link_clock);
  count_moved(p, bytes);
  atomicMax(clock, link_time());
  booked_until() = atomicAdd(clock, ticks) + ticks;
}

}  // namespace shunter
