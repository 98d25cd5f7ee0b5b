// Fan-out: a warp reads a piece of a row once, and writes copies of it.
//
// A mover is used by a whole warp. After load, each call of store writes the
// piece to the address of every lane that gives one, and finish ends the warp's
// last stores.
#pragma once

#include "work.cuh"

namespace shunter {

// PlainMover moves a piece through registers, at any alignment.
class PlainMover {
 public:
  static constexpr bool kBulk = false;

  SHUNTER_INLINE explicit PlainMover(const Params& p) : width_(p.tiling.width) {}

  SHUNTER_INLINE void load(const char* from, int bytes) {
    from_ = from;
    bytes_ = bytes;
    if (width_ == 16) fetch(0);
  }

  SHUNTER_INLINE void store(char* to) {
    const uint32_t targets = lanes_where(to != nullptr);
    if (!targets) return;
    if (width_ < 4) return store_narrow<uint8_t>(to, targets);
    if (width_ < 16) return store_narrow<uint32_t>(to, targets);
    for (int base = 0; base < bytes_; base += kPlainPieceBytes) {
      if (base != held_at_) fetch(base);
      for (uint32_t left = targets; left; left &= left - 1) {
        char* row = from_lane(to, first_lane(left));
#pragma unroll
        for (int i = 0; i < kVectors; i++) {
          if (offset(base, i) < bytes_) at<uint4>(row, offset(base, i)) = held_[i];
        }
      }
    }
  }

  SHUNTER_INLINE void finish() {}

 private:
  static constexpr int kVectors = kPlainPieceBytes / (kLanes * 16);

  SHUNTER_INLINE static int offset(int base, int i) { return base + (i * kLanes + lane_id()) * 16; }

  SHUNTER_INLINE void fetch(int base) {
    held_at_ = base;
#pragma unroll
    for (int i = 0; i < kVectors; i++) {
      if (offset(base, i) < bytes_) held_[i] = ptx::load16(from_ + offset(base, i));
    }
  }

  template <class T>
  SHUNTER_INLINE void store_narrow(char* to, uint32_t targets) {
    constexpr int kBatch = 4;
    const int n = bytes_ / sizeof(T);
    for (int base = 0; base < n; base += kBatch * kLanes) {
      T values[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; i++) {
        if (const int k = base + i * kLanes + lane_id(); k < n) values[i] = reinterpret_cast<const T*>(from_)[k];
      }
      for (uint32_t left = targets; left; left &= left - 1) {
        T* row = reinterpret_cast<T*>(from_lane(to, first_lane(left)));
#pragma unroll
        for (int i = 0; i < kBatch; i++) {
          if (const int k = base + i * kLanes + lane_id(); k < n) row[k] = values[i];
        }
      }
    }
  }

  const int width_;
  const char* from_;
  int bytes_, held_at_;
  uint4 held_[kVectors];
};

#if SHUNTER_HOPPER

// BulkMover has the copy engine move a piece through the warp's stage in shared
// memory. No thread touches the bytes, so no proxy fence is needed on the way.
class BulkMover {
 public:
  static constexpr bool kBulk = true;

  SHUNTER_INLINE explicit BulkMover(const Params& p)
      : stage_(ptx::dynamic_shared() + warp_id() * kBulkPieceBytes),
        // The output would drive out the rows that other ranks have yet to read,
        stores_once_(p.step.op == kOpDeliver),
        // and the experts' rows would drive out their own copies.
        loads_once_(p.step.op == kOpReturn && p.tiling.small),
        signals_(p.step.signals) {
    __shared__ uint64_t barriers[kCopyWarps];
    barrier_ = &barriers[warp_id()];
    if (lane_id() == 0) ptx::barrier_init(barrier_, 1);
    __syncwarp();
  }

  SHUNTER_INLINE void load(const char* from, int bytes) {
    await_load();
    ptx::bulk_wait_read<0>();
    __syncwarp();
    if (lane_id() == 0 && loads_once_) ptx::bulk_load_once(stage_, from, bytes, barrier_);
    else if (lane_id() == 0) ptx::bulk_load(stage_, from, bytes, barrier_);
    bytes_ = bytes;
    loading_ = true;
  }

  SHUNTER_INLINE void store(char* to) {
    await_load();
    if (!to) return;
    stores_once_ ? ptx::bulk_store_once(to, stage_, bytes_) : ptx::bulk_store(to, stage_, bytes_);
    ptx::bulk_commit();
  }

  SHUNTER_INLINE void finish() {
    await_load();
    // The kernel's end completes the stores too, but a signal comes before that.
    if (!signals_) return ptx::bulk_wait_read<0>();
    ptx::bulk_wait<0>();
    ptx::fence_async();
  }

 private:
  SHUNTER_INLINE void await_load() {
    if (!loading_) return;
    ptx::barrier_wait(barrier_, parity_);
    parity_ ^= 1;
    loading_ = false;
  }

  unsigned char* const stage_;
  const bool stores_once_, loads_once_, signals_;
  uint64_t* barrier_;
  uint32_t parity_ = 0;
  int bytes_ = 0;
  bool loading_ = false;
};

#endif  // SHUNTER_HOPPER

// WordMover does the same for a row's scale words, which lie a stride apart.
class WordMover {
 public:
  SHUNTER_INLINE void load(const uint32_t* from, int64_t stride, int words) {
    from_ = from;
    stride_ = stride;
    words_ = words;
    fetch(0);
  }

  SHUNTER_INLINE void store(uint32_t* to, int64_t stride) {
    if (!words_) return;
    const uint32_t targets = lanes_where(to != nullptr);
    for (int base = 0; base < words_; base += kHeld * kLanes) {
      if (base != held_at_) fetch(base);
      for (uint32_t left = targets; left; left &= left - 1) {
        uint32_t* row = from_lane(to, first_lane(left));
#pragma unroll
        for (int i = 0; i < kHeld; i++) {
          if (const int word = base + i * kLanes + lane_id(); word < words_) row[word * stride] = held_[i];
        }
      }
    }
  }

 private:
  static constexpr int kHeld = 4;

  SHUNTER_INLINE void fetch(int base) {
    held_at_ = base;
#pragma unroll
    for (int i = 0; i < kHeld; i++) {
      if (const int word = base + i * kLanes + lane_id(); word < words_) held_[i] = from_[word * stride_];
    }
  }

  const uint32_t* from_;
  int64_t stride_;
  int words_, held_at_;
  uint32_t held_[kHeld];
};

}  // namespace shunter
