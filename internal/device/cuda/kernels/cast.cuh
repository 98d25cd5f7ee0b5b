// The casts from BF16, as a copier for the pack, whose pieces count the bytes after the cast.
// ScaleType in package layout has the arithmetic.
#pragma once

#include "work.cuh"

namespace shunter {

// to_e2m1 rounds to nearest even. Adding a power of two whose spacing is E2M1's at the value makes
// the hardware round, and leaves the count of steps in the low bits of the sum.
SHUNTER_INLINE uint32_t to_e2m1(float value) {
  const float size = fminf(fabsf(value), 6);
  const uint32_t exponent = max(__float_as_uint(size) >> 23, 127u);
  const uint32_t steps = __float_as_uint(__fadd_rn(size, __uint_as_float((exponent + 22) << 23))) & 7;
  return (steps + 2 * (exponent - 127)) | (value == value ? __float_as_uint(value) >> 31 << 3 : 0);
}

SHUNTER_INLINE float widen_e4m3(uint32_t code) {
  return (code & 0x7F) == 0x7F ? __uint_as_float(kNaN32) : __fmul_rn(__uint_as_float((code & 0x80) << 24 | (code & 0x7F) << 20), 0x1p120f);
}

// Caster casts a piece to values of kBits as it loads it. Each lane takes 8 channels
// at a time, so a few neighbouring lanes hold the block of one scale.
template <int kBits>
class Caster {
 public:
  SHUNTER_INLINE explicit Caster(const Params& p) : p(p) {}

  SHUNTER_INLINE void load(int token, Piece piece) {
    first_ = piece.offset * (8 / kBits) + lane_id() * kChannels;
    const char* row = p.call.in + 2 * int64_t(token) * p.call.hidden;
    uint4 loaded[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; turn++) loaded[turn] = load_channels(row, channel(turn));
    const float global = p.call.format.scale == kScaleE4M3 ? *p.call.global_scale : 0;
#pragma unroll
    for (int turn = 0; turn < kTurns; turn++) cast(loaded[turn], turn, global);
  }

  // store writes the piece and its scales to the entry of every lane that gives one.
  SHUNTER_INLINE void store(char* entry) {
    for (uint32_t left = lanes_where(entry != nullptr); left; left &= left - 1) {
      char* to = from_lane(entry, first_lane(left));
#pragma unroll
      for (int turn = 0; turn < kTurns; turn++) {
        // An entry pads its row, so a short last vector fits.
        if (channel(turn) < p.call.hidden && kBits == 8) at<uint2>(to, channel(turn)) = values_[turn];
        if (channel(turn) < p.call.hidden && kBits == 4) at<uint32_t>(to, channel(turn) / 2) = values_[turn].x;
        if (!(channel(turn) & (block() - 1))) store_scale(to + p.call.geometry.far.scales_at, turn);
      }
    }
  }

  SHUNTER_INLINE void finish() {}

 private:
  static constexpr int kChannels = 8, kTurns = kCastPieceValues / (kLanes * kChannels), kLargestBlock = 128;
  static constexpr float kLargest = kBits == 8 ? 448 : 6, kLeastMaximum = 1e-4f;
  static_assert(kCastPieceValues % (4 * kLargestBlock) == 0, "a piece fills whole words of one-byte scales");

  SHUNTER_INLINE int channel(int turn) const { return first_ + turn * kLanes * kChannels; }
  SHUNTER_INLINE int block() const { return 1 << p.call.format.block_shift; }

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

  // scale_for sets the bits of a block's scale, and returns the factor of its values.
  SHUNTER_INLINE float scale_for(float maximum, float global, uint32_t& scale) const {
    const int type = p.call.format.scale;
    float above = kLargest, below = fmaxf(maximum, kLeastMaximum);
    scale = __float_as_uint(__fmul_rn(below, 1 / kLargest));
    if (type == kScaleE4M3) {
      scale = ptx::pack_e4m3(__fmul_rn(global, __fmul_rn(maximum, 1 / kLargest)), 0);
      if (!(scale & 0x7F)) return 0;
      above = global, below = widen_e4m3(scale);
    } else if (type != kScaleFP32) {
      scale = (scale + 0x7FFFFF) & 0xFF800000;
      above = 1, below = __uint_as_float(scale);
      if (type == kScaleUE8M0) scale >>= 23;
    }
    return __fdiv_rn(above, below);
  }

  SHUNTER_INLINE void cast(uint4 loaded, int turn, float global) {
    const uint32_t pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
    float x[kChannels], maximum = 0;
#pragma unroll
    for (int i = 0; i < kChannels; i++) {
      x[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16);
      if (const float size = fabsf(x[i]); size > maximum) maximum = size;
    }
#pragma unroll
    for (int step = 1; step < kLargestBlock / kChannels; step *= 2) {
      if (step * kChannels < block()) maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, step));
    }
    const float factor = scale_for(maximum, global, scales_[turn]);
    uint32_t two[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float low = __fmul_rn(x[2 * i], factor), high = __fmul_rn(x[2 * i + 1], factor);
      two[i] = kBits == 8 ? ptx::pack_e4m3(low, high) : to_e2m1(low) | to_e2m1(high) << 4;
    }
    values_[turn] = kBits == 8 ? make_uint2(two[0] | two[1] << 16, two[2] | two[3] << 16) : make_uint2(two[0] | two[1] << 8 | two[2] << 16 | two[3] << 24, 0);
  }

  SHUNTER_INLINE void store_scale(char* scales, int turn) const {
    const int number = channel(turn) >> p.call.format.block_shift;
    const bool exists = channel(turn) < p.call.hidden;
    if (p.call.format.scale < kScaleUE8M0) {
      if (exists) at<uint32_t>(scales, 4 * number) = scales_[turn];
    } else if (number < 4 * signature_of(p).scale_words) {
      at<uint8_t>(scales, number) = exists ? scales_[turn] : 0;
    }
  }

  const Params& p;
  int first_;
  uint2 values_[kTurns];
  uint32_t scales_[kTurns];
};

}  // namespace shunter
