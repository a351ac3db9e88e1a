#pragma once

#include "kernels/common/metric.h"

namespace torch_knn {

// One pair's contribution to the gradient of one of its rows. Every metric is symmetric, so the
// other row's comes from swapping the roles.
template <class T>
struct PairGrad {
  T upstream;
  T distance;
  T own_inverse_norm;
  T other_inverse_norm;

  // False where the derivative is singular or the pair is padding: such rows must not be read.
  TORCH_KNN_PORTABLE bool acts(Metric metric) const {
    if (!std::isfinite(distance)) return false;
    if (metric == Metric::Cosine) return own_inverse_norm != 0 && other_inverse_norm != 0;
    return metric == Metric::SqEuclidean || metric == Metric::InnerProduct || distance != 0;
  }

  TORCH_KNN_PORTABLE PairGrad swapped() const {
    return {upstream, distance, other_inverse_norm, own_inverse_norm};
  }

  template <Term kTerm>
  TORCH_KNN_PORTABLE T weight(Metric metric) const {
    if constexpr (kTerm == Term::Product) return -upstream;
    if constexpr (kTerm == Term::UnitDifference) return upstream * own_inverse_norm;
    if constexpr (kTerm != Term::Difference) return upstream;
    return metric == Metric::Euclidean ? upstream / distance : 2 * upstream;
  }

  // A column's gradient is weight() * direction().
  template <Term kTerm>
  TORCH_KNN_PORTABLE T direction(Metric metric, T own, T other) const {
    if constexpr (kTerm == Term::Product) return other;
    if constexpr (kTerm == Term::UnitDifference) {
      const T unit = own * own_inverse_norm;
      return (unit - other * other_inverse_norm) - distance * unit;
    }
    const T difference = own - other;
    const T size = std::abs(difference);
    if constexpr (kTerm == Term::Absolute) return std::copysign(T(size > 0), difference);
    if constexpr (kTerm == Term::Largest) return std::copysign(T(size == distance), difference);
    if constexpr (kTerm == Term::Power) {
      const T ratio = ratio_of(size, distance);
      const T power = power_of_ratio(ratio, static_cast<T>(metric.parameter - 1));
      return std::copysign(power, difference);
    }
    return difference;
  }
};

}  // namespace torch_knn
