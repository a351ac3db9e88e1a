#pragma once

// The error bounds that make an fp16 round exact. docs/methods/bounds.md derives them.

#include "kernels/cuda/exact/filter/layout.h"

namespace torch_knn::cuda {

// Relative error of a packed value. The 5% covers the float32 steps before the rounding to fp16,
// and the second-order terms of every bound.
inline constexpr double kRounding = 1.05 * 0x1p-11;
// Relative error of the distance function.
inline constexpr double kMeasuring = 0x1p-18;
// The same for a squared length, without the slack that the line above leaves for other uses.
inline constexpr double kSquareMeasuring = 44 * 0x1p-24;
// Under the inner product, queries are packed at this length.
inline constexpr float kQueryLength = 16;

// Of a score, relative to the mean of the two squared norms.
__device__ inline float accumulation_error(int width) { return (3.0F * width + 32) * 0x1p-24F; }

// The length that a row can lose to fp16's subnormal range.
__device__ inline float underflow_error(int width) {
  return sqrtf(static_cast<float>(width)) * 0x1p-24F;
}

struct Biases {
  float lower;
  float upper;
};

// Excluded pairs score -inf, which no threshold may admit.
__device__ inline float round_threshold(double threshold) {
  return fmaxf(__double2float_rd(threshold), -kLargest<float>);
}

class Fp16Bounds {
 public:
  template <class T>
  __device__ Fp16Bounds(const Search<T>& search, int steps)
      : metric_(search.metric),
        largest_(search.largest),
        accumulation_(accumulation_error(kStepColumns * steps)),
        underflow_(underflow_error(kStepColumns * steps)) {}

  // Both arguments are squared norms: of the packed row, and of the scaled row before centring.
  __device__ Biases biases(float packed_square, float uncentred_square) const {
    if (metric_ == Metric::InnerProduct) {
      const float margin =
          kQueryLength * ((2 * float{kRounding} + accumulation_) * sqrtf(packed_square) +
                          2 * float{kMeasuring} * sqrtf(uncentred_square) + 2 * underflow_);
      return {-margin, margin};
    }
    const float bias = largest_ ? packed_square / 2 : -packed_square / 2;
    const float margin = accumulation_ * packed_square / 2;
    return {bias - margin, bias + margin};
  }

  // The least upper score of any pair that can precede or tie a pair with this lower score.
  __device__ float threshold_from_score(const Slot& slot, float lower_score) const {
    if (metric_ == Metric::InnerProduct) {
      return round_threshold(lower_score);
    }
    const double square = slot.self_term + sign() * (margin(slot) - 2.0 * lower_score);
    const double packed = sqrt(fmax(square, 0.0));
    return threshold_from_length(slot, (packed + sign() * drift(slot)) / (1 - sign() * kStretch));
  }

  // The same, or the least float. For a query far outside all the rows it is much tighter, because
  // the query's rounding counts only in its products with those short rows.
  __device__ float threshold_from_afar(const Slot& slot, float lower_score, float most_bias) const {
    const double square = 2.0 * most_bias * (1 + 2 * accumulation_);
    if (metric_ == Metric::InnerProduct || !(16 * square <= slot.self_term))
      return -kLargest<float>;
    const double longest = sqrt(square);
    const double length = (sqrt(slot.self_term) + longest) * (1 + accumulation_) + 2 * underflow_;
    const double error = ((2 * kRounding + accumulation_) * longest + 2 * underflow_) * length;
    return round_threshold(lower_score - 2 * error - kSquareMeasuring * length * length);
  }

  // The least upper score of any pair that can precede or tie a pair of this finite rank.
  __device__ float threshold_from_rank(const Slot& slot, double rank) const {
    const double distance = rank_of(rank, largest_);
    if (metric_ == Metric::InnerProduct) {
      return round_threshold(-sign() * slot.scale * (distance + slot.self_term));
    }
    return threshold_from_length(slot,
                                 slot.scale * sqrt(squared_difference_from(metric_, distance)));
  }

  // No pair that a threshold is meant to admit has a longer packed difference. The margin covers
  // the error of the gap that this is multiplied with.
  __device__ static float radius_from_threshold(const Slot& slot, float threshold) {
    return static_cast<float>(sqrt(fmax(slot.self_term - 2.0 * threshold, 0.0)) * (1 + 0x1p-10));
  }

  // The threshold's margins for error only lengthen the radius.
  __device__ Reach reach(const Slot& slot, float threshold) const {
    if (metric_ == Metric::InnerProduct || largest_ || slot.state != QueryState::Packed ||
        !(threshold > -kLargest<float>)) {
      return {kInfinity<float>, 0};
    }
    return {__double2float_ru(radius_from_threshold(slot, threshold) / slot.scale),
            static_cast<float>(sqrt(slot.self_term) / slot.scale)};
  }

  // The error of a row's product with a centre, for each unit of the centre's norm; doubled.
  __device__ float product_error(float packed_square) const {
    return 2 * accumulation_ * sqrtf(packed_square);
  }

  // Whether a pair with this lower score is far apart compared with the score's error.
  __device__ bool is_telling(const Slot& slot, float lower_score) const {
    const double square = slot.self_term - 2.0 * lower_score;
    return isfinite(square) && square > (0x1p-14 + 8 * accumulation_) * (slot.self_term + 0x1p-14);
  }

 private:
  // A returned length L and its packed counterpart differ by at most drift + kStretch * L.
  static constexpr double kStretch = kRounding + kMeasuring;

  __device__ double drift(const Slot& slot) const {
    return 2 * (kRounding * sqrt(slot.self_term) + underflow_);
  }

  // The query's share of the error in a squared packed length; the biases hold the corpus row's.
  __device__ double margin(const Slot& slot) const {
    return accumulation_ * (slot.self_term + 0x1p-26);
  }

  __device__ double sign() const { return largest_ ? -1 : 1; }

  __device__ float threshold_from_length(const Slot& slot, double length) const {
    const double packed = fmax(length * (1 + sign() * kStretch) + sign() * drift(slot), 0.0);
    return round_threshold((sign() * (slot.self_term - packed * packed) - margin(slot)) / 2);
  }

  Metric metric_;
  bool largest_;
  float accumulation_;
  float underflow_;
};

}  // namespace torch_knn::cuda
