// The bytes that kernels move to and from other ranks: their count, and the paced
// link on which a benchmark times a rank that has no real peers.
//
// A paced link is a clock in device memory that says until when the link is busy. A
// warp first raises it to the present, so that idle time earns nothing, and then adds
// the time that its bytes take. Without a pace, each method is one branch.
#pragma once

#include "address.cuh"

namespace shunter {

SHUNTER_INLINE void count_moved(const Params& p, unsigned long long bytes) {
  atomicAdd(reinterpret_cast<unsigned long long*>(&p.group.state->peer_bytes[blockIdx.x % kCounters]), bytes);
}

// Traffic is what a warp moves to and from other ranks. The whole warp calls its methods.
class Traffic {
 public:
  // moved counts this lane's bytes that have not been booked.
  uint32_t moved = 0;

  // book puts the bytes that the lanes have moved on a paced link, once that has carried their earlier ones.
  SHUNTER_INLINE void book(const Params& p) {
    if (!p.group.link_pace || !lanes_where(moved)) return;
    await(p);
    bytes_ = count(p);
    if (lane_id() != 0) return;
    unsigned long long* clock = reinterpret_cast<unsigned long long*>(&p.group.state->link_clock);
    atomicMax(clock, now());
    start_ = atomicAdd(clock, ticks(p));
  }

  // await waits until a paced link has carried the bytes that were booked last.
  SHUNTER_INLINE void await(const Params& p) const {
    if (!p.group.link_pace) return;
    while (lane_id() == 0 && bytes_ && int64_t(now() - start_ - ticks(p)) < 0) ptx::pause();
    __syncwarp();
  }

  // end counts the bytes that are left, and waits for the link.
  SHUNTER_INLINE void end(const Params& p) { book(p), await(p), count(p); }

 private:
  SHUNTER_INLINE static unsigned long long now() { return ptx::now_ns() << kLinkTickShift; }
  SHUNTER_INLINE unsigned long long ticks(const Params& p) const { return bytes_ * p.group.link_pace / kPaceBytes; }

  SHUNTER_INLINE uint32_t count(const Params& p) {
    const uint32_t bytes = __reduce_add_sync(kAllLanes, moved);
    if (lane_id() == 0 && bytes) count_moved(p, bytes);
    return moved = 0, bytes;
  }

  unsigned long long start_ = 0;
  uint32_t bytes_ = 0;
};

}  // namespace shunter
