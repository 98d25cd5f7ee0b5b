// Fan-in: a warp reads the same piece of several rows, sums them in FP32 and
// writes one piece of the same type.
//
// A summer is used by a whole warp. Its sum takes a function that gives the
// term with each number below n, or a term without a row to leave it out.
#pragma once

#include "element.cuh"
#include "work.cuh"

namespace shunter {

struct Term {
  const char* row = nullptr;
  float weight = 1;
  // brackets counts the groups that open before the term, and from kClose those
  // that close after it. A group's sum is rounded to the rows' type.
  uint32_t brackets = 0;
};

constexpr uint32_t kClose = 4;

// Sums holds the running sums of that many pairs of values. Without kNested the
// terms have no brackets, which saves two thirds of the registers.
template <class Type, int kPairs, bool kNested>
class Sums {
 public:
  SHUNTER_INLINE explicit Sums(Type type) : type_(type) {}

  SHUNTER_INLINE void add(const uint32_t (&pairs)[kPairs], float weight, uint32_t brackets) {
    if constexpr (kNested) {
#pragma unroll 1
      for (uint32_t opens = brackets % kClose; opens; opens--) open();
    }
#pragma unroll
    for (int i = 0; i < kPairs; i++) {
      sum_[2 * i] = __fmaf_rn(weight, type_.low(pairs[i]), sum_[2 * i]);
      sum_[2 * i + 1] = __fmaf_rn(weight, type_.high(pairs[i]), sum_[2 * i + 1]);
    }
    if constexpr (kNested) {
#pragma unroll 1
      for (uint32_t closes = brackets / kClose; closes; closes--) close();
    }
  }

  // add_group adds another sum, once that is rounded to the rows' type.
  SHUNTER_INLINE void add_group(const Sums& group) {
#pragma unroll
    for (int i = 0; i < kPairs; i++) {
      const uint32_t rounded = group.pair(i);
      sum_[2 * i] = __fadd_rn(sum_[2 * i], type_.low(rounded));
      sum_[2 * i + 1] = __fadd_rn(sum_[2 * i + 1], type_.high(rounded));
    }
  }

  SHUNTER_INLINE uint32_t pair(int i) const { return type_.pack(sum_[2 * i], sum_[2 * i + 1]); }
  SHUNTER_INLINE uint4 vector(int i) const { return make_uint4(pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3)); }

 private:
  SHUNTER_INLINE void open() {
#pragma unroll
    for (int i = 0; i < 2 * kPairs; i++) {
      outer_[i] = inner_[i];
      inner_[i] = sum_[i];
      sum_[i] = 0;
    }
  }

  SHUNTER_INLINE void close() {
#pragma unroll
    for (int i = 0; i < kPairs; i++) {
      const uint32_t rounded = pair(i);
      sum_[2 * i] = __fadd_rn(inner_[2 * i], type_.low(rounded));
      sum_[2 * i + 1] = __fadd_rn(inner_[2 * i + 1], type_.high(rounded));
      inner_[2 * i] = outer_[2 * i];
      inner_[2 * i + 1] = outer_[2 * i + 1];
    }
  }

  const Type type_;
  float sum_[2 * kPairs] = {}, inner_[2 * kPairs] = {}, outer_[2 * kPairs] = {};
};

SHUNTER_INLINE void spread(uint4 vector, uint32_t* pairs) {
  pairs[0] = vector.x, pairs[1] = vector.y, pairs[2] = vector.z, pairs[3] = vector.w;
}

// PlainSummer loads into registers, for any alignment and any number of terms.
// A lane takes kVectors of 16 bytes from each row, and starts the loads of
// several terms before it adds the first.
template <class Type, int kVectors, bool kNested>
class PlainSummer {
 public:
  static constexpr bool kBulk = false;

  SHUNTER_INLINE explicit PlainSummer(const Params& p) : type_(p), wide_(p.tiling.width == 16) {}

  template <class TermOf>
  SHUNTER_INLINE void sum(char* to, Piece piece, int n, TermOf term_of) {
    const int end = piece.offset + piece.bytes, step = wide_ ? kVectors * kLanes * 16 : kLanes * type_.bytes();
    Term mine;
    for (int base = piece.offset; base < end; base += step) {
      Sums<Type, 4 * kVectors, kNested> sums(type_);
      const int offset = base + lane_id() * (wide_ ? 16 : type_.bytes());
      for (int first = 0; first < n; first += kLanes) {
        if (base == piece.offset || n > kLanes) mine = first + lane_id() < n ? term_of(first + lane_id()) : Term{};
        for (uint32_t left = lanes_where(mine.row != nullptr); left;) left = add_batch(sums, mine, left, offset, end);
      }
      if (!wide_ && offset < end) store_one(to + offset, sums.pair(0));
#pragma unroll
      for (int v = 0; v < kVectors; v++) {
        if (wide_ && offset + v * kLanes * 16 < end) at<uint4>(to, offset + v * kLanes * 16) = sums.vector(v);
      }
    }
  }

 private:
  static constexpr int kBatch = 8 / kVectors;

  SHUNTER_INLINE uint32_t load_one(const char* from) const {
    return type_.bytes() == 4 ? *reinterpret_cast<const uint32_t*>(from) : *reinterpret_cast<const uint16_t*>(from);
  }

  SHUNTER_INLINE void store_one(char* to, uint32_t word) const {
    if (type_.bytes() == 4) at<uint32_t>(to, 0) = word;
    else at<uint16_t>(to, 0) = uint16_t(word);
  }

  // add_batch adds the terms of the first lanes in left, and returns the others.
  SHUNTER_INLINE uint32_t add_batch(Sums<Type, 4 * kVectors, kNested>& sums, const Term& mine, uint32_t left, int offset, int end) {
    uint32_t pairs[kBatch][4 * kVectors] = {}, loading = left;
#pragma unroll
    for (int i = 0; i < kBatch; i++, loading &= loading - 1) {
      if (!loading) break;
      const char* from = from_lane(mine.row, first_lane(loading)) + offset;
      if (!wide_ && offset < end) pairs[i][0] = load_one(from);
#pragma unroll
      for (int v = 0; v < kVectors; v++) {
        if (wide_ && offset + v * kLanes * 16 < end) spread(ptx::load16(from + v * kLanes * 16), &pairs[i][4 * v]);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; i++, left &= left - 1) {
      if (!left) break;
      sums.add(pairs[i], from_lane(mine.weight, first_lane(left)), kNested ? from_lane(mine.brackets, first_lane(left)) : 0);
    }
    return left;
  }

  const Type type_;
  const bool wide_;
};

#if SHUNTER_HOPPER

// BulkSummer has the copy engine fill the warp's ring of stages in shared
// memory, a chunk of one term in each. It takes at most a term per lane, in
// groups that nest at most kDepth deep.
template <class Type, int kDepth>
class BulkSummer {
 public:
  static constexpr bool kBulk = true;

  SHUNTER_INLINE explicit BulkSummer(const Params& p) : type_(p), ring_(ptx::dynamic_shared() + warp_id() * kStages * kChunkBytes) {
    __shared__ uint64_t barriers[kSumWarps][kStages];
    barriers_ = barriers[warp_id()];
    if (lane_id() < kStages) ptx::barrier_init(&barriers_[lane_id()], 1);
    __syncwarp();
  }

  template <class TermOf>
  SHUNTER_INLINE void sum(char* to, Piece piece, int n, TermOf term_of) {
    const Term mine = lane_id() < n ? term_of(lane_id()) : Term{};
    const uint32_t terms = lanes_where(mine.row != nullptr);
    const int end = piece.offset + piece.bytes;
    uint32_t unloaded = terms;
    int loading = terms ? piece.offset : end;
    // Each term is loaded by its own lane, in the order in which it is added.
    const auto load_into = [&](int stage) {
      if (loading >= end) return;
      if (lane_id() == first_lane(unloaded)) {
        ptx::bulk_load(ring_ + stage * kChunkBytes, mine.row + loading, min(kChunkBytes, end - loading), &barriers_[stage]);
      }
      unloaded &= unloaded - 1;
      if (!unloaded) unloaded = terms, loading += kChunkBytes;
    };
#pragma unroll 1
    for (int ahead = 0; ahead < kStages; ahead++) load_into((stage_ + ahead) % kStages);

    for (int base = piece.offset; base < end; base += kChunkBytes) {
      Cursor cursor = {terms, opens_of(mine, terms), 0};
      const auto add_next = [&](Chunk& to) {
        const float weight = from_lane(mine.weight, first_lane(cursor.left));
        if (kDepth > 0) cursor.closes = from_lane(mine.brackets, first_lane(cursor.left)) / kClose;
        cursor.left &= cursor.left - 1;
        cursor.opens = opens_of(mine, cursor.left);
        ptx::barrier_wait(&barriers_[stage_], parity_);
        const uint4* chunk = reinterpret_cast<const uint4*>(ring_ + stage_ * kChunkBytes);
        uint32_t pairs[4 * kVectors];
#pragma unroll
        for (int v = 0; v < kVectors; v++) spread(chunk[v * kLanes + lane_id()], &pairs[4 * v]);
        to.add(pairs, weight, 0);
        // Without this fence the next load can overtake the reads above.
        ptx::fence_async_shared();
        __syncwarp();
        load_into(stage_);
        if (++stage_ == kStages) stage_ = 0, parity_ ^= 1;
      };
      Chunk sums(type_);
      while (cursor.left) add_terms<kDepth>(sums, cursor, add_next);
#pragma unroll
      for (int v = 0; v < kVectors; v++) {
        if (const int offset = base + (v * kLanes + lane_id()) * 16; offset < end) at<uint4>(to, offset) = sums.vector(v);
      }
    }
  }

 private:
  // Three levels of sums fit in the registers only if the chunks are smaller.
  static constexpr int kChunkBytes = kDepth > 1 ? kSumChunkBytes / 2 : kSumChunkBytes, kStages = (kDepth > 0 ? kNestedSumRingBytes : kSumRingBytes) / kChunkBytes;
  static constexpr int kVectors = kChunkBytes / (kLanes * 16);
  using Chunk = Sums<Type, 4 * kVectors, false>;

  // Cursor has the lanes whose terms are left, the groups that open before the next
  // of them, and those that close after the previous one.
  struct Cursor {
    uint32_t left, opens, closes;
  };

  SHUNTER_INLINE static uint32_t opens_of(const Term& mine, uint32_t left) {
    return kDepth > 0 ? from_lane(mine.brackets, first_lane(left | 1u << 31)) % kClose : 0;
  }

  // add_terms adds terms until their group closes. Each level has a loop and registers of
  // its own, so that no sum is ever moved.
  template <int kLevels, class AddNext>
  SHUNTER_INLINE void add_terms(Chunk& sums, Cursor& cursor, AddNext add_next) const {
    do {
      if constexpr (kLevels > 0) {
        if (cursor.opens) {
          cursor.opens--;
          Chunk group(type_);
          add_terms<kLevels - 1>(group, cursor, add_next);
          sums.add_group(group);
          continue;
        }
      }
      add_next(sums);
    } while (cursor.left && !cursor.closes);
    cursor.closes -= cursor.closes != 0;
  }

  const Type type_;
  unsigned char* const ring_;
  uint64_t* barriers_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

#endif  // SHUNTER_HOPPER

// sum_weights adds up the weights beside the terms' rows. It follows the
// brackets, which are at most one deep here, but neither weights nor rounds.
template <class TermOf>
SHUNTER_INLINE void sum_weights(const Params& p, float* to, int n, TermOf term_of) {
  constexpr int kBatch = 8;
  const int top_k = signature_of(p).top_k;
  for (int base = 0; base < top_k; base += kLanes) {
    const int choice = base + lane_id();
    float outer = 0, sum = 0;
    for (int first = 0; first < n; first += kLanes) {
      const Term mine = first + lane_id() < n ? term_of(first + lane_id()) : Term{};
      for (uint32_t left = lanes_where(mine.row != nullptr); left;) {
        // The loads of several terms start before the first is added.
        float weights[kBatch] = {};
        uint32_t loading = left;
#pragma unroll
        for (int i = 0; i < kBatch; i++, loading &= loading - 1) {
          if (!loading) break;
          const char* row = from_lane(mine.row, first_lane(loading));
          if (choice < top_k) weights[i] = reinterpret_cast<const float*>(row + p.call.geometry.weights_at)[choice];
        }
#pragma unroll
        for (int i = 0; i < kBatch; i++, left &= left - 1) {
          if (!left) break;
          const uint32_t brackets = from_lane(mine.brackets, first_lane(left));
          if (brackets % kClose) outer = sum, sum = 0;
          sum = __fadd_rn(sum, weights[i]);
          if (brackets / kClose) sum = __fadd_rn(outer, sum);
        }
      }
    }
    if (choice < top_k) to[choice] = sum == sum ? sum : __uint_as_float(kNaN32);
  }
}

}  // namespace shunter
