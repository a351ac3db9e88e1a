#pragma once

// Products of rows lose digits in proportion to the rows' norms, so rows are centred first.

#include "kernels/common/items.h"
#include "kernels/common/rows.h"

namespace torch_knn {

// A pair is near if its squared distance is below this share of its two centred squares. A
// gradient by products would lose too many of its digits, so it goes by differences.
inline constexpr float kNearShare = 1.0F / 64;

// The relative error that a product may leave in a distance.
inline constexpr float kPairwiseError = 1e-4F;

// From a few rows of each part. Any centre is correct, and a near one leaves fewer pairs to redo.
// An item is one value of a centre.
template <class T>
struct ChooseCentres {
  static constexpr int kSample = 9;

  TypedRows<T> rows;
  Partition parts;
  int64_t columns;  // Of a centre. Those past the rows' width are 0.
  T* centres;

  TORCH_KNN_PORTABLE void operator()(int64_t place) const {
    const Span part = parts.span(place / columns);
    const int64_t column = place % columns;
    T values[kSample] = {};
    if (column < rows.width && part.size > 0) {
      rows[0].visit([&](const auto* first) {
        for (int i = 0; i < kSample; ++i) {
          const int64_t row = part.begin + part.size * i / kSample;
          const T value = T(first[row * rows.width + column]) * rows[row].inverse_norm;
          values[i] = std::isfinite(value) ? value : 0;
        }
      });
    }
    // The mean of the middle values is nearer than the median, and as safe from an outlier or two.
    T sum = 0;
    for (int i = 0; i < kSample; ++i) {
      int rank = 0;
      for (int j = 0; j < kSample; ++j) {
        rank += j < i ? values[j] <= values[i] : values[j] < values[i];
      }
      sum += rank >= 2 && rank < kSample - 2 ? values[i] / (kSample - 4) : 0;
    }
    centres[place] = sum;
  }
};

// Within these centred squares, no product overflows or underflows.
TORCH_KNN_PORTABLE inline bool can_multiply(double square) {
  return square == 0 || (square > 0x1p-80 && square < 0x1p120);
}

// Nor does a gradient's, with a weight below this.
inline constexpr float kMostWeight = 0x1p50F;

}  // namespace torch_knn
