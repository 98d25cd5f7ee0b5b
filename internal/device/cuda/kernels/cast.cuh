// The cast from BF16 to FP8, as a copier for the pack, whose pieces count FP8 bytes.
#pragma once

#include "work.cuh"

namespace shunter {

// Caster casts a piece as it loads it. Each lane takes 8 channels at a time,
// so half a warp holds the block of one scale.
class Caster {
 public:
  SHUNTER_INLINE explicit Caster(const Params& p) : p(p) {}

  SHUNTER_INLINE void load(int token, Piece piece) {
    first_ = piece.offset + lane_id() * kChannels;
    const char* row = p.call.in + 2 * int64_t(token) * p.call.hidden;
    uint4 loaded[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; turn++) loaded[turn] = load_channels(row, channel(turn));
#pragma unroll
    for (int turn = 0; turn < kTurns; turn++) cast(loaded[turn], turn);
  }

  // store writes the piece and its scales to the entry of every lane that gives one.
  SHUNTER_INLINE void store(char* entry) {
    for (uint32_t left = lanes_where(entry != nullptr); left; left &= left - 1) {
      char* to = from_lane(entry, first_lane(left));
#pragma unroll
      for (int turn = 0; turn < kTurns; turn++) {
        // An entry pads its row, so a short last vector fits.
        if (channel(turn) < p.call.hidden) at<uint2>(to, channel(turn)) = values_[turn];
        if (channel(turn) % kScaleBlock == 0) store_scale(to + p.call.geometry.far.scales_at, turn);
      }
    }
  }

  SHUNTER_INLINE void finish() {}

 private:
  static constexpr int kChannels = 8, kTurns = kCastPieceBytes / (kLanes * kChannels);
  static constexpr float kLargest = 448, kLeastMaximum = 1e-4f;
  static_assert(kCastPieceBytes % (4 * kScaleBlock) == 0, "a piece fills whole words of UE8M0 scales");

  SHUNTER_INLINE int channel(int turn) const { return first_ + turn * kLanes * kChannels; }

  // load_channels gives zeros beyond the row's end.
  SHUNTER_INLINE uint4 load_channels(const char* row, int first) const {
    if (first >= p.call.hidden) return make_uint4(0, 0, 0, 0);
    if (p.tiling.width == 16) return ptx::load16(row + 2 * first);
    uint32_t pairs[4] = {};
#pragma unroll
    for (int i = 0; i < kChannels; i++) {
      if (first + i < p.call.hidden) pairs[i / 2] |= uint32_t(reinterpret_cast<const uint16_t*>(row)[first + i]) << i % 2 * 16;
    }
    return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
  }

  SHUNTER_INLINE void cast(uint4 loaded, int turn) {
    const uint32_t pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
    float x[kChannels], maximum = kLeastMaximum;
#pragma unroll
    for (int i = 0; i < kChannels; i++) {
      x[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16);
      if (const float size = fabsf(x[i]); size > maximum) maximum = size;
    }
#pragma unroll
    for (int step = 1; step < kScaleBlock / kChannels; step *= 2) maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, step));
    uint32_t scale = __float_as_uint(__fmul_rn(maximum, 1 / kLargest));
    if (signature_of(p).cast != kCastPlain) scale = (scale + 0x7FFFFF) & 0xFF800000;
    const float factor = signature_of(p).cast == kCastPlain ? __fdiv_rn(kLargest, maximum) : __fdiv_rn(1, __uint_as_float(scale));
    uint32_t bytes[4];
#pragma unroll
    for (int i = 0; i < 4; i++) bytes[i] = ptx::pack_e4m3(__fmul_rn(x[2 * i], factor), __fmul_rn(x[2 * i + 1], factor));
    values_[turn] = make_uint2(bytes[0] | bytes[1] << 16, bytes[2] | bytes[3] << 16);
    scales_[turn] = scale;
  }

  SHUNTER_INLINE void store_scale(char* scales, int turn) const {
    const int block = channel(turn) / kScaleBlock;
    const bool exists = channel(turn) < p.call.hidden;
    if (signature_of(p).cast != kCastUE8M0) {
      if (exists) at<uint32_t>(scales, 4 * block) = scales_[turn];
    } else if (block < 4 * signature_of(p).scale_words) {
      at<uint8_t>(scales, block) = exists ? scales_[turn] >> 23 : 0;
    }
  }

  const Params& p;
  int first_;
  uint2 values_[kTurns];
  uint32_t scales_[kTurns];
};

}  // namespace shunter
