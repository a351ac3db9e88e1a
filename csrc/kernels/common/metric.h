#pragma once

// What each metric means. A back end supplies only the order in which it sums a pair's terms.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "kernels/common/rows.h"

namespace torch_knn {

struct Metric {
  // Kernels never see Correlation: it is Cosine on centred rows.
  enum Kind : uint8_t {
    Euclidean,
    SqEuclidean,
    Cosine,
    InnerProduct,
    Manhattan,
    Chebyshev,
    Minkowski,
    Hamming,
    Jaccard,
    Correlation,
  };

  Kind kind;
  double parameter;  // Minkowski's exponent, or Hamming's number of bits.

  TORCH_KNN_PORTABLE constexpr operator Kind() const { return kind; }  // NOLINT(*-explicit-*)

  // Whether a matrix product can stand in for it.
  TORCH_KNN_PORTABLE constexpr bool is_product() const { return kind <= InnerProduct; }

  // Whether kernels get rows as words of packed bits.
  TORCH_KNN_PORTABLE constexpr bool is_binary() const { return kind == Hamming || kind == Jaccard; }

  // Whether it grows with each column's difference, so that boxes bound it.
  TORCH_KNN_PORTABLE constexpr bool is_spatial() const {
    return kind <= Minkowski && kind != Cosine && kind != InnerProduct;
  }
};

// What is gathered over columns. Cosine is half the squared distance between unit vectors, which,
// unlike 1 - cos, tells near-duplicates apart. Minkowski starts from the Largest difference, and
// has Power for its gradient.
enum class Term : uint8_t { Difference, UnitDifference, Product, Absolute, Largest, Power, Bits };

template <Term kTerm>
using TermConstant = std::integral_constant<Term, kTerm>;

// Terms are summed in the working type within a block of columns, and blocks in double.
inline constexpr int64_t kSumBlock = 256;

// Each of these calls visitor(term) for the metrics of one family.

template <class Visitor>
decltype(auto) visit_product_term(Metric metric, Visitor&& visitor) {
  if (metric == Metric::InnerProduct) return visitor(TermConstant<Term::Product>{});
  if (metric == Metric::Cosine) return visitor(TermConstant<Term::UnitDifference>{});
  return visitor(TermConstant<Term::Difference>{});
}

template <class Visitor>
decltype(auto) visit_spatial_term(Metric metric, Visitor&& visitor) {
  if (metric.is_product()) return visitor(TermConstant<Term::Difference>{});
  if (metric == Metric::Manhattan) return visitor(TermConstant<Term::Absolute>{});
  return visitor(TermConstant<Term::Largest>{});
}

template <class T, class Visitor>
decltype(auto) visit_term(Metric metric, Visitor&& visitor) {
  if constexpr (std::is_same_v<T, float>) {
    if (metric.is_binary()) return visitor(TermConstant<Term::Bits>{});
  }
  if (metric.is_product()) return visit_product_term(metric, visitor);
  return visit_spatial_term(metric, visitor);
}

template <class Visitor>
void visit_gradient_term(Metric metric, Visitor&& visitor) {
  if (metric == Metric::Minkowski) {
    visitor(TermConstant<Term::Power>{});
  } else if (metric.is_product()) {
    visit_product_term(metric, visitor);
  } else {
    visit_spatial_term(metric, visitor);
  }
}

// Joins two partial results. Magnitudes compare as their bits do, which lets NaN win.
template <Term kTerm, class T>
TORCH_KNN_PORTABLE T join_terms(T first, T second) {
  if constexpr (kTerm == Term::Largest) {
    return bits_of(first) > bits_of(second) ? first : second;
  } else {
    return first + second;
  }
}

// A GPU fuses this, and a CPU does not.
template <class T>
TORCH_KNN_PORTABLE T multiply_add(T first, T second, T addend) {
#ifdef __CUDA_ARCH__
  return fma(first, second, addend);
#else
  return first * second + addend;
#endif
}

// Under UnitDifference, the values must be scaled already.
template <Term kTerm, class T>
TORCH_KNN_PORTABLE T add_term(T sum, T query, T corpus) {
  if constexpr (kTerm == Term::Product) {
    return multiply_add(query, corpus, sum);
  } else if constexpr (kTerm == Term::Bits) {
    return sum + static_cast<T>(count_ones(bits_of(query) ^ bits_of(corpus)));
  } else if constexpr (kTerm == Term::Absolute || kTerm == Term::Largest) {
    return join_terms<kTerm>(sum, std::abs(query - corpus));
  } else {
    return multiply_add(query - corpus, query - corpus, sum);
  }
}

// At most 1, and exactly 1 for the whole, which a large exponent could otherwise lose.
template <class T>
TORCH_KNN_PORTABLE T ratio_of(T part, T whole) {
  return part < whole ? part / whole : T(1);
}

// For a ratio within [0, 1]. A GPU's quick power errs in proportion to the exponent, and
// Minkowski's root takes that back.
template <class T>
TORCH_KNN_PORTABLE T power_of_ratio(T ratio, T exponent) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) return __powf(ratio, exponent);
#endif
  return std::pow(ratio, exponent);
}

// 0 for a zero row, NaN for a non-finite one.
template <class T>
TORCH_KNN_PORTABLE T inverse_norm_from(double square_sum) {
  if (!std::isfinite(square_sum)) return kNaN<T>;
  const double inverse = 1 / std::sqrt(square_sum);
  return inverse <= kLargest<T> ? static_cast<T>(inverse) : T(0);
}

// A non-finite sum has two causes: a non-finite row, which is at NaN from everything, or overflow,
// which a wider or scaled sum may cure.
template <class T>
TORCH_KNN_PORTABLE __attribute__((noinline)) T
distance_after_overflow(Metric::Kind metric, TypedRow<T> query, TypedRow<T> corpus, int64_t width) {
  constexpr double kScale = sizeof(T) == sizeof(double) ? 0x1p-600 : 1;
  double sum = 0;
  TORCH_KNN_NO_UNROLL
  for (int64_t column = 0; column < width; ++column) {
    const double q = query[column] * kScale;
    const double x = corpus[column] * kScale;
    if (!std::isfinite(q) || !std::isfinite(x)) return kNaN<T>;
    sum += metric == Metric::InnerProduct ? -q * x : (q - x) * (q - x);
  }
  if (!Metric{metric, 0}.is_product()) return kInfinity<T>;
  // A tiny negative product rounds to -0, which an order by bits would put before 0.
  return static_cast<T>(metric == Metric::Euclidean ? std::sqrt(sum) / kScale
                                                    : sum / kScale / kScale) +
         T(0);
}

// `powers` is the sum of each difference's ratio to the largest, to the power p.
template <class T>
TORCH_KNN_PORTABLE T minkowski_from(double p, T largest, double powers) {
  return largest * std::pow(static_cast<T>(powers > 1 ? powers : 1), static_cast<T>(1 / p));
}

template <class T>
TORCH_KNN_PORTABLE __attribute__((noinline)) T
minkowski_distance(double p, T largest, TypedRow<T> query, TypedRow<T> corpus, int64_t width) {
  double powers = 0;
  const auto add = [&](T difference) {
    powers += power_of_ratio(ratio_of(std::abs(difference), largest), static_cast<T>(p));
  };
  if (query.is_narrow() || corpus.is_narrow()) {
    TORCH_KNN_NO_UNROLL
    for (int64_t column = 0; column < width; ++column) add(query[column] - corpus[column]);
  } else {
    for (int64_t column = 0; column < width; ++column) {
      add(query.values()[column] - corpus.values()[column]);
    }
  }
  return minkowski_from(p, largest, powers);
}

template <class T>
TORCH_KNN_PORTABLE T distance_from_sum(Metric metric, T sum,
                                       std::type_identity_t<TypedRow<T>> query,
                                       std::type_identity_t<TypedRow<T>> corpus, int64_t width) {
  if (metric == Metric::Cosine) {
    if (std::isnan(sum)) return sum;
    if (query.inverse_norm == 0 || corpus.inverse_norm == 0) return 1;
    return sum < 4 ? sum / 2 : T(2);
  }
  if (!std::isfinite(sum)) {
    return distance_after_overflow(metric.kind, query, corpus, width);
  }
  if (metric == Metric::Euclidean) return std::sqrt(sum);
  if (metric == Metric::InnerProduct) return T(0) - sum;
  if (metric == Metric::Minkowski) {
    return minkowski_distance(metric.parameter, sum, query, corpus, width);
  }
  if (!metric.is_binary() || sum == 0) return sum;
  return sum / (metric == Metric::Hamming ? static_cast<T>(metric.parameter)
                                          : (query.ones() + corpus.ones() + sum) / 2);
}

// The squared length of the difference that a Euclidean or cosine distance stands for.
TORCH_KNN_PORTABLE inline double squared_difference_from(Metric metric, double distance) {
  if (metric == Metric::Euclidean) return distance * distance;
  return metric == Metric::Cosine ? 2 * distance : distance;
}

}  // namespace torch_knn
