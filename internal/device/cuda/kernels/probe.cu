// The kernel with which set-up finds out whether bytes cross a path to another GPU's memory.
// It has PTX of its own, since only set-up loads it.
#include "ptx.cuh"

namespace shunter {

// Transfer and kProbeBytes are as in probe.go.
struct Transfer {
  char* to;
  const char* from;
};

constexpr int kProbeBytes = 4096, kProbeThreads = 32;

// shunter_probe copies kProbeBytes with each kind of access that the steps use: a bulk copy
// where the GPU has those, plain vectors, and the words that signal.
extern "C" __global__ void __launch_bounds__(kProbeThreads, 1) shunter_probe(const __grid_constant__ Transfer p) {
  constexpr int kBulkBytes = SHUNTER_HOPPER ? kProbeBytes / 2 : 0, kWordsAt = kProbeBytes - 4 * kProbeThreads;
#if SHUNTER_HOPPER
  __shared__ uint64_t barrier;
  if (threadIdx.x == 0) {
    ptx::barrier_init(&barrier, 1);
    ptx::bulk_load(ptx::dynamic_shared(), p.from, kBulkBytes, &barrier);
    ptx::barrier_wait(&barrier, 0);
    ptx::bulk_store(p.to, ptx::dynamic_shared(), kBulkBytes);
    ptx::bulk_commit();
    ptx::bulk_wait<0>();
    ptx::fence_async();
  }
#endif
  for (int at = kBulkBytes + 16 * threadIdx.x; at < kWordsAt; at += 16 * kProbeThreads) {
    *reinterpret_cast<uint4*>(p.to + at) = ptx::load16(p.from + at);
  }
  const int at = kWordsAt + 4 * threadIdx.x;
  ptx::store_release(reinterpret_cast<uint32_t*>(p.to + at), ptx::load_acquire(reinterpret_cast<const uint32_t*>(p.from + at)));
}

}  // namespace shunter
