#pragma once

// Farthest points of one item in few dimensions. Its rows lie in buckets, under levels of boxes
// that know their greatest gap. A sample changes no gap in a box that is farther away than that.

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/common/points/farthest.h"
#include "kernels/common/spatial/tree.h"
#include "kernels/cpu/core/simd.h"

namespace torch_knn::cpu {

inline constexpr unsigned kBucketBits = 6;

template <class T, int kAxes>
class FarthestBuckets {
 public:
  // The points are in the order of a tree's leaves, whose cuts lie at aligned places.
  FarthestBuckets(const Point<T, kAxes>* points, Span places, InstructionSet instructions)
      : instructions_(instructions), places_(places.size) {
    const int64_t lead = places.begin % kBucketSize;
    buckets_.resize(ceil_div(lead + places.size, kBucketSize));
    for (auto count = std::ssize(buckets_); levels_.empty() || count > 1;) {
      count = ceil_div(count, kFan);
      levels_.emplace_back(count);
    }
    for (int64_t i = 0; i < places.size; ++i) add(points[places.begin + i], lead + i);
    for (size_t level = 1; level < levels_.size(); ++level) {
      for (int64_t node = 0; node < std::ssize(levels_[level - 1]); ++node) {
        const Node& inner = levels_[level - 1][node];
        for (int axis = 0; axis < kAxes; ++axis) {
          levels_[level][node / kFan].extend(node % kFan, axis, std::ranges::min(inner.low[axis]),
                                             std::ranges::max(inner.high[axis]));
        }
        levels_[level][node / kFan].set(node % kFan, farthest_of(inner));
      }
    }
  }

  // Takes a row, and returns the one that is then the farthest.
  Candidate<T> take(uint32_t index) {
    taken_place_ = places_[index];
    Bucket& bucket = buckets_[taken_place_ / kBucketSize];
    for (int axis = 0; axis < kAxes; ++axis) {
      taken_[axis] = bucket.values[axis][taken_place_ % kBucketSize];
    }
    bucket.gaps[taken_place_ % kBucketSize] = -1;
    const FarthestRow farthest = update(std::ssize(levels_) - 1, 0);
    return Farthest<T>::candidate(farthest.gap, farthest.index);
  }

 private:
  static constexpr int64_t kBucketSize = 1U << kBucketBits;
  static constexpr unsigned kFanBits = 4;
  static constexpr int64_t kFan = 1U << kFanBits;

  template <class Value, size_t kCount>
  static constexpr std::array<Value, kCount> filled(Value value) {
    std::array<Value, kCount> values = {};
    values.fill(value);
    return values;
  }

  struct FarthestRow {
    T gap;
    uint32_t index;
  };

  struct Bucket {
    std::array<T, kBucketSize> values[kAxes] = {};
    std::array<T, kBucketSize> gaps = filled<T, kBucketSize>(-1);
    std::array<uint32_t, kBucketSize> indices = {};
  };

  // The boxes of its children, and their farthest rows.
  struct Node {
    using Sides = std::array<std::array<T, kFan>, kAxes>;

    Sides low = filled<std::array<T, kFan>, kAxes>(filled<T, kFan>(kLargest<T>));
    Sides high = filled<std::array<T, kFan>, kAxes>(filled<T, kFan>(-kLargest<T>));
    std::array<T, kFan> gaps = filled<T, kFan>(-1);
    std::array<uint32_t, kFan> indices = {};

    void extend(int64_t child, int axis, T least, T greatest) {
      low[axis][child] = std::min(low[axis][child], least);
      high[axis][child] = std::max(high[axis][child], greatest);
    }

    void set(int64_t child, FarthestRow farthest) {
      gaps[child] = farthest.gap;
      indices[child] = farthest.index;
    }
  };

  void add(const Point<T, kAxes>& point, int64_t place) {
    if (!point.takes_part()) return;
    const int64_t number = place / kBucketSize;
    Bucket& bucket = buckets_[number];
    Node& node = levels_[0][number / kFan];
    const int64_t child = number % kFan;
    for (int axis = 0; axis < kAxes; ++axis) {
      bucket.values[axis][place % kBucketSize] = point.values[axis];
      node.extend(child, axis, point.values[axis], point.values[axis]);
    }
    bucket.gaps[place % kBucketSize] = kInfinity<T>;
    bucket.indices[place % kBucketSize] = point.index();
    if (node.gaps[child] < 0 || point.index() < node.indices[child]) {
      node.set(child, {kInfinity<T>, point.index()});
    }
    places_[point.index()] = static_cast<uint32_t>(place);
  }

  // Gaps are -1 or not negative, so they compare as signed integers, which compilers vectorise.
  template <class Part>
  TORCH_KNN_INLINE static FarthestRow farthest_of(const Part& part) {
    using Bits = std::make_signed_t<BitsOf<T>>;
    auto greatest = std::bit_cast<Bits>(T(-1));
    for (const T gap : part.gaps) greatest = std::max(greatest, std::bit_cast<Bits>(gap));
    uint32_t least = UINT32_MAX;
    for (size_t i = 0; i < part.gaps.size(); ++i) {
      const uint32_t unless = std::bit_cast<Bits>(part.gaps[i]) == greatest ? 0 : UINT32_MAX;
      least = std::min(least, part.indices[i] | unless);
    }
    return {std::bit_cast<T>(greatest), least};
  }

  TORCH_KNN_INLINE static FarthestRow lower_gaps(Bucket& bucket, std::array<T, kAxes> taken) {
    TORCH_KNN_SIMD
    for (int64_t i = 0; i < kBucketSize; ++i) {
      T square = 0;
      for (int axis = 0; axis < kAxes; ++axis) {
        square = add_term<Term::Difference>(square, bucket.values[axis][i], taken[axis]);
      }
      bucket.gaps[i] = square < bucket.gaps[i] ? square : bucket.gaps[i];
    }
    return farthest_of(bucket);
  }

  // A bit for each child. Rounding is monotone, so no row is nearer than its box.
  TORCH_KNN_INLINE static uint32_t near_children(const Node& node, std::array<T, kAxes> taken) {
    std::array<T, kFan> squares = {};
    for (int axis = 0; axis < kAxes; ++axis) {
      TORCH_KNN_SIMD
      for (int64_t i = 0; i < kFan; ++i) {
        const T above = taken[axis] > node.low[axis][i] ? taken[axis] : node.low[axis][i];
        const T nearest = above < node.high[axis][i] ? above : node.high[axis][i];
        squares[i] = add_term<Term::Difference>(squares[i], nearest, taken[axis]);
      }
    }
    uint32_t near = 0;
    for (uint32_t i = 0; i < kFan; ++i) near |= (squares[i] < node.gaps[i] ? 1U : 0U) << i;
    return near;
  }

  FarthestRow update(int64_t level, int64_t number) {  // NOLINT(misc-no-recursion)
    Node& node = levels_[level][number];
    uint32_t children = run_with<near_children>(instructions_, node, taken_);
    const auto holder = static_cast<int64_t>(
        taken_place_ >> (kBucketBits + kFanBits * static_cast<unsigned>(level)));
    if (holder / kFan == number) children |= 1U << static_cast<unsigned>(holder % kFan);
    for (; children != 0; children &= children - 1) {
      const int child = std::countr_zero(children);
      const int64_t inner = number * kFan + child;
      node.set(child, level > 0 ? update(level - 1, inner)
                                : run_with<lower_gaps>(instructions_, buckets_[inner], taken_));
    }
    return run_with<farthest_of<Node>>(instructions_, node);
  }

  InstructionSet instructions_;
  std::vector<Bucket> buckets_;
  std::vector<std::vector<Node>> levels_;  // From the one above the buckets, up to a single node.
  std::vector<uint32_t> places_;           // By index.
  std::array<T, kAxes> taken_ = {};
  uint64_t taken_place_ = 0;
};

}  // namespace torch_knn::cpu
