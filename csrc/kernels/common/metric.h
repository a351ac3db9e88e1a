#pragma once

// What each metric means. A back end supplies only the order in which it sums a pair's terms.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "kernels/common/portable.h"

namespace torch_knn {

enum class Metric : uint8_t { Euclidean, SqEuclidean, Cosine, InnerProduct };

// What is summed over columns. Cosine is half the squared distance between unit vectors, which,
// unlike 1 - cos, tells near-duplicates apart.
enum class Term : uint8_t { Difference, UnitDifference, Product };

// Terms are summed in the working type within a block of columns, and blocks in double.
inline constexpr int64_t kSumBlock = 256;

template <class Visitor>
decltype(auto) visit_term(Metric metric, Visitor&& visitor) {
  if (metric == Metric::InnerProduct) {
    return visitor(std::integral_constant<Term, Term::Product>{});
  }
  if (metric == Metric::Cosine) {
    return visitor(std::integral_constant<Term, Term::UnitDifference>{});
  }
  return visitor(std::integral_constant<Term, Term::Difference>{});
}

template <class T>
struct Row {
  const T* values;
  T inverse_norm;  // Read by cosine alone.
};

// 0 for a zero row, NaN for a non-finite one.
template <class T>
TORCH_KNN_PORTABLE T inverse_norm_from(double square_sum) {
  if (!std::isfinite(square_sum)) return kNaN<T>;
  const double inverse = 1 / std::sqrt(square_sum);
  return inverse <= kLargest<T> ? static_cast<T>(inverse) : T(0);
}

// A non-finite sum has two causes: a non-finite row, which is at NaN from everything, or overflow,
// which a wider or scaled sum cures.
template <class T>
TORCH_KNN_PORTABLE __attribute__((noinline)) T
distance_after_overflow(Metric metric, const T* query, const T* corpus, int64_t width) {
  constexpr double kScale = sizeof(T) == sizeof(double) ? 0x1p-600 : 1;
  double sum = 0;
  for (int64_t column = 0; column < width; ++column) {
    const double q = query[column] * kScale;
    const double x = corpus[column] * kScale;
    if (!std::isfinite(q) || !std::isfinite(x)) return kNaN<T>;
    sum += metric == Metric::InnerProduct ? -q * x : (q - x) * (q - x);
  }
  return static_cast<T>(metric == Metric::Euclidean ? std::sqrt(sum) / kScale
                                                    : sum / kScale / kScale);
}

template <class T>
TORCH_KNN_PORTABLE T distance_from_sum(Metric metric, T sum, Row<T> query, Row<T> corpus,
                                       int64_t width) {
  if (metric == Metric::Cosine) {
    if (std::isnan(sum)) return sum;
    if (query.inverse_norm == 0 || corpus.inverse_norm == 0) return 1;
    return sum < 4 ? sum / 2 : T(2);
  }
  if (!std::isfinite(sum)) {
    return distance_after_overflow(metric, query.values, corpus.values, width);
  }
  if (metric == Metric::InnerProduct) return T(0) - sum;
  return metric == Metric::Euclidean ? std::sqrt(sum) : sum;
}

// The squared length of the difference that a distance stands for. Not for inner products.
TORCH_KNN_PORTABLE inline double squared_difference_from(Metric metric, double distance) {
  if (metric == Metric::Euclidean) return distance * distance;
  return metric == Metric::Cosine ? 2 * distance : distance;
}

// One pair's contribution to the gradient of one of its rows. Every metric is symmetric, so the
// other row's comes from swapping the roles.
template <class T>
struct Pull {
  T upstream;
  T distance;
  T own_inverse_norm;
  T other_inverse_norm;

  // False where the derivative is singular or the pair is padding: such rows must not be read.
  TORCH_KNN_PORTABLE bool acts(Metric metric) const {
    if (!std::isfinite(distance)) return false;
    if (metric == Metric::Cosine) return own_inverse_norm != 0 && other_inverse_norm != 0;
    return metric != Metric::Euclidean || distance != 0;
  }

  TORCH_KNN_PORTABLE Pull swapped() const {
    return {upstream, distance, other_inverse_norm, own_inverse_norm};
  }

  template <Term kTerm>
  TORCH_KNN_PORTABLE T weight(Metric metric) const {
    if constexpr (kTerm == Term::Product) return -upstream;
    if constexpr (kTerm == Term::UnitDifference) return upstream * own_inverse_norm;
    return metric == Metric::Euclidean ? upstream / distance : 2 * upstream;
  }

  // A column's gradient is weight() * direction().
  template <Term kTerm>
  TORCH_KNN_PORTABLE T direction(T own, T other) const {
    if constexpr (kTerm == Term::Product) return other;
    if constexpr (kTerm == Term::UnitDifference) {
      const T unit = own * own_inverse_norm;
      return (unit - other * other_inverse_norm) - distance * unit;
    }
    return own - other;
  }
};

}  // namespace torch_knn
