// The types of row that a fan-in sums. Each turns a 32-bit word of a row into two
// FP32 values, and rounds two into a word, in which any NaN has all bits but the sign.
#pragma once

#include "address.cuh"

namespace shunter {

struct BF16 {
  SHUNTER_INLINE explicit BF16(const Params&) {}

  SHUNTER_INLINE int bytes() const { return 2; }
  SHUNTER_INLINE float low(uint32_t word) const { return __uint_as_float(word << 16); }
  SHUNTER_INLINE float high(uint32_t word) const { return __uint_as_float(word & 0xFFFF0000); }
  SHUNTER_INLINE uint32_t pack(float low, float high) const { return ptx::pack_bf16(low, high); }
};

// IEEE is FP16 or FP32, as the call says. One set of kernels serves both, since the
// driver compiles every kernel at the first start, and a sum is bound by memory.
// A word of FP32 has only the low value, and its high one means nothing.
class IEEE {
 public:
  SHUNTER_INLINE explicit IEEE(const Params& p) : fp32_(signature_of(p).element == kElementFP32) {}

  SHUNTER_INLINE int bytes() const { return fp32_ ? 4 : 2; }
  SHUNTER_INLINE float low(uint32_t word) const { return __uint_as_float(either(word, __float_as_uint(ptx::widen_fp16(uint16_t(word))))); }
  SHUNTER_INLINE float high(uint32_t word) const { return ptx::widen_fp16(uint16_t(word >> 16)); }
  SHUNTER_INLINE uint32_t pack(float low, float high) const {
    return either(low == low ? __float_as_uint(low) : kNaN32, ptx::pack_fp16(low, high));
  }

 private:
  // either takes both results, since the compiler would branch around a conversion.
  SHUNTER_INLINE uint32_t either(uint32_t fp32, uint32_t fp16) const { return fp32_ ? fp32 : fp16; }

  const bool fp32_;
};

}  // namespace shunter
