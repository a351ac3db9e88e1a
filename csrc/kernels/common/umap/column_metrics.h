#pragma once

// Metrics that only UMAP has, as a plain sum over the columns.

#include <cmath>

#include "kernels/common/portable.h"

namespace torch_knn::umap {

enum class ColumnMetric : uint8_t { Hamming, Canberra, BrayCurtis };

// The queries are padded to a multiple of this.
inline constexpr int kQueryRun = 16;

// An item is a run of queries and one corpus row.
template <class T, ColumnMetric kMetric>
struct ColumnDistances {
  const T* queries;  // [runs, width, kQueryRun]
  const T* corpus;
  const bool* mask;
  int64_t rows;
  int64_t width;
  T* matrix;  // NaN for a row that is masked.

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t run = item / rows;
    const int64_t row = item % rows;
    T sums[kQueryRun] = {};
    T wholes[kQueryRun] = {};
    for (int64_t column = 0; column < width; ++column) {
      const T* values = queries + (run * width + column) * kQueryRun;
      const T other = corpus[row * width + column];
      TORCH_KNN_SIMD
      for (int j = 0; j < kQueryRun; ++j) {
        const T gap = std::abs(values[j] - other);
        if constexpr (kMetric == ColumnMetric::Hamming) {
          sums[j] += gap > 0 ? 1 : gap;
        } else if constexpr (kMetric == ColumnMetric::Canberra) {
          const T whole = std::abs(values[j]) + std::abs(other);
          sums[j] += gap / (whole == 0 ? 1 : whole);
        } else {
          sums[j] += gap;
          wholes[j] += std::abs(values[j] + other);
        }
      }
    }
    for (int j = 0; j < kQueryRun; ++j) {
      T distance = sums[j];
      if (kMetric == ColumnMetric::Hamming) distance /= static_cast<T>(width);
      if (kMetric == ColumnMetric::BrayCurtis && distance != 0) distance /= wholes[j];
      matrix[(run * kQueryRun + j) * rows + row] = !mask || mask[row] ? distance : kNaN<T>;
    }
  }
};

}  // namespace torch_knn::umap
