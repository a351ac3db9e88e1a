#pragma once

// Sparse rows, and what each metric means for them. A distance follows from a sum over the columns
// that two rows share, and from each row's size. docs/methods/sparse.md explains the search.

#include <cmath>

#include "kernels/common/portable.h"

namespace torch_knn::sparse {

enum class Kind : uint8_t {
  Euclidean,
  SqEuclidean,
  Cosine,
  InnerProduct,
  Manhattan,
  Jaccard,
  Hellinger,
};

// CSR, with each row's columns in ascending order.
struct Rows {
  const int64_t* offsets;
  const int64_t* columns;
  const double* values;  // As PrepareRows leaves them.
  const double* sizes;   // NaN for a row that is not finite.
  int64_t count;
};

// Under cosine and hellinger, rows become unit vectors. An item is a row.
struct PrepareRows {
  Kind metric;
  const int64_t* offsets;
  const double* given;
  double* values;
  double* sizes;
  double* scales;  // What the slopes of `slope_of` are multiplied by.

  TORCH_KNN_PORTABLE double term(double value) const {
    if (metric == Kind::Jaccard) return value != 0 ? 1 : 0;
    if (metric == Kind::InnerProduct) return 0;
    return metric == Kind::Manhattan || metric == Kind::Hellinger ? std::abs(value) : value * value;
  }

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    double total = 0;
    for (int64_t i = offsets[row]; i < offsets[row + 1]; ++i) {
      total += std::isfinite(given[i]) ? term(given[i]) : kNaN<double>;
    }
    const bool is_unit = (metric == Kind::Cosine || metric == Kind::Hellinger) && total > 0;
    const double length = is_unit ? std::sqrt(total) : 1;
    for (int64_t i = offsets[row]; i < offsets[row + 1]; ++i) {
      const double value = metric == Kind::Hellinger ? std::sqrt(given[i]) : given[i];
      values[i] = metric == Kind::Jaccard ? term(value) : value / length;
    }
    sizes[row] = is_unit ? total / total : total;
    scales[row] = is_unit && metric == Kind::Hellinger ? 1 / (2 * total) : 1 / length;
  }
};

// Calls visit(first value, second value) for each column that either row stores, in order.
template <class Visit>
TORCH_KNN_PORTABLE void merge_rows(const Rows& first, int64_t first_row, const Rows& second,
                                   int64_t second_row, const Visit& visit) {
  int64_t i = first.offsets[first_row];
  int64_t j = second.offsets[second_row];
  const int64_t first_end = first.offsets[first_row + 1];
  const int64_t second_end = second.offsets[second_row + 1];
  while (i < first_end || j < second_end) {
    const int64_t own = i < first_end ? first.columns[i] : kLargest<int64_t>;
    const int64_t other = j < second_end ? second.columns[j] : kLargest<int64_t>;
    visit(own <= other ? first.values[i++] : 0.0, other <= own ? second.values[j++] : 0.0);
  }
}

// Distances in T between two sets of rows.
template <class T>
struct Measure {
  // A gap below this share of the rows' sizes has lost digits that T would show.
  static constexpr double kLeastTrusted = sizeof(T) == sizeof(float) ? 0x1p-20 : 0x1p-8;

  Kind metric;
  Rows query;
  Rows corpus;

  // 0 unless both rows have the column.
  TORCH_KNN_PORTABLE double shared_term(double first, double second) const {
    if (metric != Kind::Manhattan) return first * second;
    const double least = std::abs(first) < std::abs(second) ? std::abs(first) : std::abs(second);
    return (first < 0) == (second < 0) ? least : 0;
  }

  TORCH_KNN_PORTABLE double shared_sum(int64_t query_row, int64_t corpus_row) const {
    double sum = 0;
    merge_rows(query, query_row, corpus, corpus_row,
               [&](double first, double second) { sum += shared_term(first, second); });
    return sum;
  }

  // A gap is the sum of the differences: their magnitudes under manhattan, and else their squares.
  TORCH_KNN_PORTABLE double from_gap(double gap) const {
    if (metric == Kind::Cosine) return gap < 4 ? gap / 2 : 2;
    if (metric == Kind::Hellinger) return std::sqrt(gap < 2 ? gap / 2 : 1);
    return metric == Kind::Euclidean ? std::sqrt(gap) : gap;
  }

  // NaN where only `from_differences` can tell.
  TORCH_KNN_PORTABLE T from_shared(double shared, double query_size, double corpus_size) const {
    const bool is_angle = metric == Kind::Cosine || metric == Kind::Hellinger;
    const double both = query_size + corpus_size;
    if (metric == Kind::InnerProduct) return static_cast<T>(both - shared);
    // A zero row is at right angles to all.
    const double gap = (is_angle && both < 2 ? 2 : both) - 2 * shared;
    if (metric == Kind::Jaccard) return static_cast<T>(both == 0 ? 0 : gap / (both - shared));
    return gap > kLeastTrusted * both ? static_cast<T>(from_gap(gap)) : kNaN<T>;
  }

  TORCH_KNN_PORTABLE __attribute__((noinline)) T from_differences(int64_t query_row,
                                                                  int64_t corpus_row) const {
    const double both = query.sizes[query_row] + corpus.sizes[corpus_row];
    if (std::isnan(both) || metric == Kind::InnerProduct) return kNaN<T>;
    // The root may fit where the squares do not.
    const double scale = metric == Kind::Euclidean && std::isinf(both) ? 0x1p-520 : 1;
    double gap = 0;
    merge_rows(query, query_row, corpus, corpus_row, [&](double first, double second) {
      const double difference = (first - second) * scale;
      gap += metric == Kind::Manhattan ? std::abs(difference) : difference * difference;
    });
    return static_cast<T>(from_gap(gap) / scale);
  }

  TORCH_KNN_PORTABLE T operator()(int64_t query_row, int64_t corpus_row) const {
    const T quick = from_shared(shared_sum(query_row, corpus_row), query.sizes[query_row],
                                corpus.sizes[corpus_row]);
    return std::isnan(quick) ? from_differences(query_row, corpus_row) : quick;
  }
};

// The derivative of a distance in one of a row's given values, up to that row's scale. `own` and
// `other` are the prepared values in that column.
TORCH_KNN_PORTABLE inline double slope_of(Kind metric, double own, double other, double distance) {
  if (metric == Kind::InnerProduct) return -other;
  if (distance == 0) return 0;
  if (metric == Kind::Cosine) return own * (1 - distance) - other;
  if (metric == Kind::Hellinger) {
    return own == 0 ? 0 : (1 - distance * distance - other / own) / (2 * distance);
  }
  if (metric == Kind::Manhattan) return own == other ? 0 : std::copysign(1.0, own - other);
  return (own - other) * (metric == Kind::Euclidean ? 1 / distance : 2);
}

}  // namespace torch_knn::sparse
