// The step that moves nothing and only signals.
#include "step.cuh"

namespace shunter {

SHUNTER_KERNEL(signal, kLanes) {
  const Progress progress = begin_move(p);
  __syncwarp();
  if (progress.live) signal(p, progress.round);
}

}  // namespace shunter
