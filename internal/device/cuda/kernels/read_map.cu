// Turns a routing map of tokens by experts into ids, with a warp per token. It is the twin of plan.ReadMap.
#include "address.cuh"

namespace shunter {

extern "C" __global__ void __launch_bounds__(kMapWarps* kLanes, 1) shunter_read_map(const __grid_constant__ MapReading m) {
  const int64_t token = blockIdx.x * kMapWarps + warp_id(), first = token * m.top_k;
  ptx::await_predecessor();
  ptx::release_successor();
  if (token >= m.tokens) return;
  int count = 0;
  for (int base = 0; base < m.experts; base += kLanes) {
    const int expert = base + lane_id();
    const bool chosen = expert < m.experts && m.map[token * m.experts + expert];
    const uint32_t lanes = lanes_where(chosen);
    if (const int column = count + __popc(lanes & lanes_below(lane_id())); chosen && column < m.top_k) {
      m.ids[first + column] = expert;
      if (m.map_weights) m.weights[first + column] = m.map_weights[token * m.experts + expert];
    }
    count += __popc(lanes);
  }
  for (int column = count + lane_id(); column < m.top_k; column += kLanes) {
    m.ids[first + column] = -1;
    if (m.map_weights) m.weights[first + column] = 0;
  }
  __syncwarp();
  if (count > m.top_k && lane_id() == 0) m.ids[first] = kWideID + count;
}

}  // namespace shunter
