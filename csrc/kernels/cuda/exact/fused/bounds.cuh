#pragma once

// The error bounds of the fused search. docs/methods/bounds.md derives them.

#include "kernels/cuda/exact/filter/fp16_bounds.cuh"
#include "kernels/cuda/exact/fused/fused.h"

namespace torch_knn::cuda {

// Below this squared norm, no value leaves fp16's range.
inline constexpr float kMaxFusedSquare = 0x1p31F;

// What turns a row's product into its upper score. Without a factor, that is the bias alone.
struct RowTerms {
  float factor;
  float weight;
  float bias;
};

class FusedBounds {
 public:
  __device__ explicit FusedBounds(const FusedWork& work)
      : metric_(work.search.metric),
        accumulation_(accumulation_error(work.padded_width())),
        underflow_(underflow_error(work.padded_width())) {}

  // Of the scaled row: centred, or under cosine as it is, and then multiplied with the centre.
  __device__ RowTerms of_row(float square, float centre_product, bool is_zero) const {
    if (isnan(square)) return {0, 0, -kInfinity<float>};
    if (metric_ == Metric::Cosine && is_zero) return {0, 0, 0};
    if (square >= kMaxFusedSquare || (metric_ == Metric::Cosine && square < 0x1p-40F)) {
      return {0, 0, kInfinity<float>};
    }
    const float norm = sqrtf(square);
    if (metric_ == Metric::Cosine)
      return {1 / (kQueryLength * norm), 1 / norm, centre_product / norm};
    return {1, norm, metric_ == Metric::InnerProduct ? 0 : (accumulation_ - 1) * square / 2};
  }

  // `norm` is the packed query's. Under the inner product, `scale` includes the query's own, and
  // the centre's norm is scaled as the rows are.
  __device__ FusedQuery of_query(double norm, double scale, double centre_product,
                                 double centre_norm) const {
    const double relative = 2 * kRounding + accumulation_;
    if (metric_ == Metric::Cosine) {
      const double error =
          relative * norm / kQueryLength + underflow_ + accumulation_ / 4 + 0x1p-20;
      return {1 - error, 1 + 2 * kMeasuring, 0,
              static_cast<float>(2 * underflow_ * norm / kQueryLength)};
    }
    if (metric_ == Metric::InnerProduct) {
      return {-scale * centre_product - 2 * norm * (underflow_ + kMeasuring * centre_norm), scale,
              0, static_cast<float>((relative + 2 * kMeasuring) * norm + 2 * underflow_)};
    }
    return {(1 - accumulation_) * norm * norm / 2 - 2 * underflow_ * (norm + underflow_),
            scale * scale * (1 + 4 * kMeasuring) / 2, 0,
            static_cast<float>(relative * norm + 2 * underflow_)};
  }

  __device__ float threshold(const FusedQuery& query, float rank) const {
    if (!isfinite(rank)) return -kLargest<float>;
    return round_threshold(query.base -
                           query.slope * rank * (metric_ == Metric::Euclidean ? rank : 1));
  }

 private:
  Metric metric_;
  float accumulation_;
  float underflow_;
};

// At least the key of the score, with room for a row in its low bits.
__device__ inline uint32_t key_above(float score) {
  return (ordered_bits(score) + (kFusedSetRows - 1)) / kFusedSetRows * kFusedSetRows;
}

}  // namespace torch_knn::cuda
