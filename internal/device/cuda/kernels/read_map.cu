// Converts between tables of tokens by experts and those of tokens by choices, with a warp per token.
// The kernels are the twins of plan.ReadMap and plan.WriteMap.
#include "address.cuh"

namespace shunter {

// A lane takes this many experts at once, so that it waits only once for their loads.
constexpr int kMapBatch = 8;

SHUNTER_INLINE void read_row(const MapReading& m, int64_t token) {
  const int64_t first = token * m.top_k, row = token * m.experts;
  int count = 0;
  for (int base = lane_id(); base - lane_id() < m.experts; base += kMapBatch * kLanes) {
    bool chosen[kMapBatch];
    float weights[kMapBatch];
#pragma unroll
    for (int i = 0; i < kMapBatch; i++) chosen[i] = base + i * kLanes < m.experts && m.map[row + base + i * kLanes];
#pragma unroll
    for (int i = 0; i < kMapBatch; i++) weights[i] = chosen[i] && m.map_weights ? m.map_weights[row + base + i * kLanes] : 0;
#pragma unroll
    for (int i = 0; i < kMapBatch; i++) {
      const uint32_t lanes = lanes_where(chosen[i]);
      if (const int column = count + __popc(lanes & lanes_below(lane_id())); chosen[i] && column < m.top_k) {
        m.ids[first + column] = base + i * kLanes;
        if (m.map_weights) m.weights[first + column] = weights[i];
      }
      count += __popc(lanes);
    }
  }
  for (int column = count + lane_id(); column < m.top_k; column += kLanes) {
    m.ids[first + column] = -1;
    if (m.map_weights) m.weights[first + column] = 0;
  }
  __syncwarp();
  if (count > m.top_k && lane_id() == 0) m.ids[first] = kWideID + count;
}

template <class ID>
SHUNTER_INLINE void read_given(const MapReading& m, int64_t token) {
  for (int64_t i = token * m.top_k + lane_id(); i < (token + 1) * m.top_k; i += kLanes) {
    const int64_t id = reinterpret_cast<const ID*>(m.given)[i];
    if (m.map_weights) m.weights[i] = id >= 0 && id < m.experts ? m.map_weights[token * m.experts + id] : 0;
    m.ids[i] = id;
  }
}

// begin_token returns the warp's token, once the kernel before has ended.
SHUNTER_INLINE int64_t begin_token() {
  ptx::await_predecessor();
  ptx::release_successor();
  return blockIdx.x * kMapWarps + warp_id();
}

extern "C" __global__ void __launch_bounds__(kMapWarps* kLanes, 4) shunter_read_map(const __grid_constant__ MapReading m) {
  const int64_t token = begin_token();
  if (token >= m.tokens) return;
  if (m.given_size == 0) read_row(m, token);
  else if (m.given_size == 2) read_given<int16_t>(m, token);
  else if (m.given_size == 4) read_given<int32_t>(m, token);
  else read_given<int64_t>(m, token);
}

extern "C" __global__ void __launch_bounds__(kMapWarps* kLanes, 4) shunter_write_map(const __grid_constant__ MapReading m) {
  const int64_t token = begin_token();
  if (token >= m.tokens) return;
  for (int base = lane_id(); base - lane_id() < m.experts; base += kMapBatch * kLanes) {
    float sums[kMapBatch] = {};
    for (int column = lane_id(); column - lane_id() < m.top_k; column += kLanes) {
      const int64_t id = column < m.top_k ? m.ids[token * m.top_k + column] : -1;
      const float weight = column < m.top_k ? m.weights[token * m.top_k + column] : 0;
      for (uint32_t lanes = lanes_where(id >= 0 && id < m.experts); lanes; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1, expert = from_lane(int(id), lane);
        const float term = from_lane(weight, lane);
#pragma unroll
        for (int i = 0; i < kMapBatch; i++) sums[i] = expert == base + i * kLanes ? sums[i] + term : sums[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kMapBatch; i++) {
      if (base + i * kLanes < m.experts) m.map_weights[token * m.experts + base + i * kLanes] = sums[i];
    }
  }
}

}  // namespace shunter
