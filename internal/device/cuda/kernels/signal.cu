// The step that moves nothing and only signals.
#include "step.cuh"

namespace shunter {

SHUNTER_KERNEL(signal, kLanes) {
  const Progress progress = begin_move(p);
  post_letters(p, progress);
  end_move(p, progress.round, progress.live(), 0);
}

}  // namespace shunter
