// The step that moves nothing and only signals.
#include "recheck.cuh"

namespace shunter {

SHUNTER_KERNEL(signal, kLanes) {
  prefetch_ids(p);
  const Progress progress = begin_move(p);
  post_headers(p, progress);
  recheck_ids(p, progress);
  end_move<true>(p, progress.round, progress.live());
}

}  // namespace shunter
