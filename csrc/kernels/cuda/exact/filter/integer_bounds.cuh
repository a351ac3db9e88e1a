#pragma once

// The error bounds that make a round in int8 or in bits exact. docs/methods/bounds.md derives them.

#include "kernels/cuda/exact/filter/fp16_bounds.cuh"
#include "kernels/cuda/exact/filter/scores.cuh"

namespace torch_knn::cuda {

inline constexpr float kInt8Range = 127;

// What packing in int8 made of a row, in packed units.
struct Int8Summary {
  double packed_square;
  float error;           // At least the length of what rounding and clipping took.
  float rounding;        // The same for rounding alone.
  float uncentred_norm;  // Under the inner product.
  bool is_on_lattice;
};

// Hamming's bits count as int8 rows that all lie on a lattice.
class Int8Bounds {
 public:
  template <class T>
  __device__ Int8Bounds(const Search<T>& search, const QuantParams& params)
      : metric_(search.metric),
        params_(params),
        rows_(search.items.corpus.max_size),
        root_width_(sqrtf(static_cast<float>(search.query.width))) {}

  __device__ Biases biases(const Int8Summary& row, uint32_t index) const {
    if (row.is_on_lattice) {
      const double bias = -row.packed_square / 2 - tie_weight(index);
      return rounded(bias, bias);
    }
    const auto excess = [&](float error) {
      return fmaxf(error - params_.error, 0) * (1 + 0x1p-20);
    };
    if (metric_ == Metric::InnerProduct) {
      if (!isfinite(row.error)) return rounded(-kInfinity<double>, kInfinity<double>);
      const double longer = fmax(sqrt(row.packed_square) + row.error - params_.norm, 0.0);
      const double margin =
          root_width_ *
          ((kInt8Range + 1) * (excess(row.error) + 2 * kMeasuring * row.uncentred_norm) +
           kMostQueryError * longer);
      return rounded(-margin, margin);
    }
    // Clipping never lengthens a difference, so it cannot lower a score.
    const auto margin = [&](float error) {
      return excess(error) * (usual_length() + excess(error));
    };
    return rounded(-row.packed_square / 2 - margin(row.error) - level_square(),
                   -row.packed_square / 2 + margin(row.rounding));
  }

  __device__ void set_drifts(Slot& slot, const Int8Summary& query) const {
    slot.drift = __double2float_ru(metric_ == Metric::InnerProduct
                                       ? sqrt(query.packed_square) * params_.error +
                                             double{query.error} * params_.norm
                                       : double{query.error} + params_.error);
    slot.rounding_drift = __double2float_ru(double{query.rounding} + params_.error);
  }

  // The least upper score of any pair that can precede a pair with this lower score, or be it.
  __device__ float threshold_from_score(const Slot& slot, float lower_score) const {
    if (metric_ == Metric::InnerProduct) return round_threshold(lower_score - 2.0 * slot.drift);
    const double square = fmax(slot.self_term - 2.0 * lower_score, 0.0);
    if (slot.is_on_lattice && square < kMaxLevel * level_square() &&
        beyond_usual(sqrt(square)) == 0) {
      const double length = sqrt(floor(square / level_square()) * level_square());
      return round_threshold(fmin(double{lower_score}, least_score(slot, length)));
    }
    const double length = sqrt(square + beyond_usual(sqrt(square))) + slot.drift;
    return round_threshold(least_score(slot, length * (1 + 2 * kMeasuring)) - level_square() / 2);
  }

  // The same for a pair that was measured, at a finite distance.
  template <class T>
  __device__ float threshold_from_neighbor(const Slot& slot, Candidate<T> neighbor) const {
    if (metric_ == Metric::InnerProduct) {
      return round_threshold(-slot.scale * (neighbor.rank + slot.self_term) - slot.drift);
    }
    const double square = metric_ == Metric::Hamming
                              ? neighbor.rank * metric_.parameter
                              : squared_difference_from(metric_, neighbor.rank);
    const double length = slot.scale * sqrt(square);
    const double least = least_score(slot, length);
    const double level = slot.is_on_lattice ? rint(length * length / level_square()) : kMaxLevel;
    if (level >= kMaxLevel || distance_at<T>(slot, level) != neighbor.rank) {
      return round_threshold(least - level_square() / 2);
    }
    const double own = (slot.self_term - level * level_square()) / 2 - tie_weight(neighbor.index);
    return round_threshold(fmin(least, own));
  }

  // Under the inner product, a query that lost more than this is not packed.
  __device__ float most_query_error() const { return kMostQueryError * root_width_; }

 private:
  static constexpr float kMostQueryError = 0.51F;
  // Up to here, the distance function is exact on a lattice, and its levels lie farther apart than
  // its error elsewhere.
  static constexpr double kMaxLevel = 1 << 16;

  // Most neighbours are nearer than this.
  __device__ double usual_length() const { return 1.5 * params_.norm; }

  __device__ double beyond_usual(double length) const {
    const double beyond = fmax(length - usual_length(), 0.0);
    return beyond * beyond;
  }

  // Squared lengths on the lattice are multiples of this. It is 0 without one.
  __device__ double level_square() const { return params_.lattice * params_.lattice; }

  // It grows with the index, and is less than the step between two levels' scores.
  __device__ double tie_weight(uint32_t index) const {
    return static_cast<double>(int64_t{index} * (params_.lattice * params_.lattice / 2) / rows_);
  }

  // What the distance function returns for a pair at this level.
  template <class T>
  __device__ T distance_at(const Slot& slot, double level) const {
    const auto sum = static_cast<T>(level * level_square() / (slot.scale * slot.scale));
    if (metric_ == Metric::Hamming) return sum / static_cast<T>(metric_.parameter);
    return metric_ == Metric::Euclidean ? sqrt(sum) : sum;
  }

  // Of a pair whose returned length is at most this, before any tie weight.
  __device__ double least_score(const Slot& slot, double length) const {
    const double packed = length * (1 + 2 * kMeasuring) + slot.rounding_drift + 0x1p-10;
    return (slot.self_term - packed * packed - beyond_usual(packed)) / 2;
  }

  // The bits of two ints.
  __device__ static Biases rounded(double lower, double upper) {
    constexpr double kMost = IntegerScores::kMaxBias;
    const int low = lower < -kMost ? IntegerScores::kExcluded : static_cast<int>(floor(lower));
    const int high =
        upper > kMost ? -IntegerScores::kExcluded : static_cast<int>(ceil(fmax(upper, -kMost)));
    return {__int_as_float(low), __int_as_float(high)};
  }

  Metric metric_;
  QuantParams params_;
  int64_t rows_;
  float root_width_;
};

// Scores and distances are each within a few roundings of the ratios that they stand for.
struct JaccardBounds {
  __device__ static float threshold_from_rank(double rank) {
    const double similarity = fmax(1 - rank - 0x1p-21, 0.0);
    const float share = __double2float_rd(similarity / (1 + similarity) * (1 - 0x1p-20));
    return IntegerScores::rounded_down(JaccardScores::score_of(share));
  }

  __device__ static float threshold_from_score(float lower_score) {
    const double share = JaccardScores::share_of(static_cast<int>(lower_score)) * (1 - 0x1p-20);
    return threshold_from_rank(1 - share / (1 - share) + 0x1p-21);
  }
};

}  // namespace torch_knn::cuda
