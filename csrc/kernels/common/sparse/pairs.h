#pragma once

// The distances of chosen pairs of sparse rows, and their gradients.

#include "kernels/common/binary_search.h"
#include "kernels/common/sparse/rows.h"

namespace torch_knn::sparse {

// An item is a pair. Each query has k.
template <class T>
struct PairDistances {
  Measure<T> measure;
  const int64_t* indices;
  int64_t k;
  T* distances;

  TORCH_KNN_PORTABLE void operator()(int64_t pair) const {
    const int64_t row = pair / k;
    const T padding = std::isnan(measure.query.sizes[row]) ? kNaN<T> : kInfinity<T>;
    distances[pair] = indices[pair] < 0 ? padding : measure(row, indices[pair]);
  }
};

// Each stored value sums over its row's pairs in order, so the sums repeat. An item is a stored
// value of `own`.
template <class T>
struct ValueGradients {
  Kind metric;
  Rows own;
  Rows other;
  const double* scales;
  const int64_t* indices;
  int64_t k;
  // For the corpus, the pairs of each row. Null for the queries.
  const int64_t* pair_offsets;
  const int64_t* pairs;
  const T* distances;
  const T* upstream;
  double* gradients;

  TORCH_KNN_PORTABLE double value_at(int64_t row, int64_t column) const {
    const int64_t* columns = other.columns + other.offsets[row];
    const int64_t count = other.offsets[row + 1] - other.offsets[row];
    const int64_t place = first_where(count, [&](int64_t i) { return columns[i] >= column; });
    return place < count && columns[place] == column ? other.values[other.offsets[row] + place] : 0;
  }

  TORCH_KNN_PORTABLE void operator()(int64_t entry) const {
    const int64_t row =
        first_where(own.count, [&](int64_t i) { return own.offsets[i + 1] > entry; });
    const int64_t end = pair_offsets ? pair_offsets[row + 1] : (row + 1) * k;
    double sum = 0;
    for (int64_t i = pair_offsets ? pair_offsets[row] : row * k; i < end; ++i) {
      const int64_t pair = pair_offsets ? pairs[i] : i;
      if (!std::isfinite(distances[pair])) continue;
      const double value = value_at(pair_offsets ? pair / k : indices[pair], own.columns[entry]);
      sum += upstream[pair] * slope_of(metric, own.values[entry], value, distances[pair]);
    }
    gradients[entry] = own.sizes[row] > 0 || metric != Kind::Cosine ? sum * scales[row] : 0;
  }
};

}  // namespace torch_knn::sparse
