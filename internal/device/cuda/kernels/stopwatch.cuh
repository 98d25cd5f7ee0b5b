// How a thread times a wait without counting the pauses of its job.
#pragma once

#include "address.cuh"

namespace shunter {

// A checkpointer stops a kernel, which then sees its timer jump. A signal stops only
// the host, whose clock on the control block then stands still. A wait expires by both.
class Stopwatch {
 public:
  // read returns the nanoseconds for which the thread has run since it first read.
  SHUNTER_INLINE int64_t read() {
    const uint64_t now = ptx::now_ns(), step = now - read_at_;
    if (read_at_) elapsed_ += step < kMaxStepNs ? step : kMaxStepNs;
    read_at_ = now;
    return elapsed_;
  }

  // expired goes by the latest reading. A short wait never looks at the host's clock.
  SHUNTER_INLINE bool expired(const Params& p, int64_t timeout_ns) {
    if (elapsed_ < kStallNs) return elapsed_ >= timeout_ns;
    const uint32_t host_ms = ptx::load_relaxed(&p.group.control_block->clock_ms);
    if (!stalled_) stalled_ = true, stalled_ms_ = host_ms;
    return elapsed_ >= timeout_ns && kStallNs + int64_t(host_ms - stalled_ms_) * 1000000 >= timeout_ns;
  }

 private:
  static constexpr uint64_t kMaxStepNs = 3 * kStallNs;

  uint64_t read_at_ = 0;
  int64_t elapsed_ = 0;
  // stalled_ms_ is the host's clock when the wait had lasted kStallNs.
  uint32_t stalled_ms_ = 0;
  bool stalled_ = false;
};

}  // namespace shunter
