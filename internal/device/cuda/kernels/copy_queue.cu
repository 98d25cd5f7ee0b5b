// The kernel that stands in for a NIC in a benchmark. It makes the copies that the host lists, for as
// long as the host lets it run. It has PTX of its own, since only the benchmark loads it.
#include "layout.cuh"
#include "warp.cuh"

namespace shunter {

struct CopyQueueArgument {
  CopyQueue* queue;
};

SHUNTER_INLINE void copy_bytes(char* to, const char* from, int bytes) {
  constexpr int kVectors = kQueuedCopyBytes / (kLanes * 16);
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes) % 16) {
    for (int at = 4 * lane_id(); at < bytes; at += 4 * kLanes) {
      *reinterpret_cast<uint32_t*>(to + at) = ptx::load_relaxed(reinterpret_cast<const uint32_t*>(from + at));
    }
    return;
  }
  uint4 vectors[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; i++) {
    if (const int at = (i * kLanes + lane_id()) * 16; at < bytes) vectors[i] = ptx::load16(from + at);
  }
#pragma unroll
  for (int i = 0; i < kVectors; i++) {
    if (const int at = (i * kLanes + lane_id()) * 16; at < bytes) *reinterpret_cast<uint4*>(to + at) = vectors[i];
  }
}

// One warp of each block watches the host's count, and the others take the copies in turn.
extern "C" __global__ void __launch_bounds__(kQueuedCopyWarps* kLanes, 1) shunter_copy_queue(const __grid_constant__ CopyQueueArgument p) {
  __shared__ volatile uint32_t listed;
  if (threadIdx.x == 0) listed = 0;
  __syncthreads();
  if (warp_id() == 0) {
    if (lane_id() == 0) ptx::store_release(&p.queue->running[blockIdx.x], 1);
    for (; lane_id() == 0 && listed != kQueueClosed; ptx::pause()) listed = ptx::load_acquire(&p.queue->listed);
    return;
  }
  for (uint32_t number = (warp_id() - 1) * gridDim.x + blockIdx.x;; number += (warp_count() - 1) * gridDim.x) {
    uint32_t known;
    while (known = from_lane(uint32_t(listed), 0), known <= number) ptx::doze();
    if (known == kQueueClosed) return;
    ptx::fence_device();
    const uint32_t* words = reinterpret_cast<const uint32_t*>(&p.queue->copies[number % kQueuedCopies]);
    const uint64_t word = lane_id() < int(sizeof(QueuedCopy) / 4) ? ptx::load_relaxed(words + lane_id()) : 0;
    const auto address = [&](int first) { return reinterpret_cast<char*>(from_lane(word, first) | from_lane(word, first + 1) << 32); };
    copy_bytes(address(0), address(2), int(from_lane(word, 4)));
    __syncwarp();
    // Only this GPU reads the bytes. A fence for the whole system would hold up those of the rank's kernels.
    if (lane_id() == 0) ptx::fence_device(), ptx::store_relaxed(&p.queue->done[number % kQueuedCopies], number + 1);
  }
}

}  // namespace shunter
