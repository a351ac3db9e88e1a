#pragma once

// The running sum of a softmin. docs/methods/softmin.md has the method.

#include "kernels/common/metric.h"

namespace torch_knn {

// Taylor's, up to the power kLast.
template <int kLast, int kTerm = 1, class T>
inline __attribute__((always_inline)) T exponential_series(T value) {
  if constexpr (kTerm > kLast) {
    return 1;
  } else {
    return 1 + exponential_series<kLast, kTerm + 1>(value) * (value * (T(1) / kTerm));
  }
}

// On a CPU, the exponent must be below 64. Results too small to matter are 0, and NaN is passed on.
template <class T>
TORCH_KNN_PORTABLE inline __attribute__((always_inline)) T power_of_two(T exponent) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
  } else {
    return exp2(exponent);
  }
#else
  // Unlike std::exp2, this runs in vectors. It stops well short of subnormal numbers, on which the
  // products of a gradient would crawl.
  constexpr bool kIsFloat = std::is_same_v<T, float>;
  constexpr T kLeast = kIsFloat ? -100 : -950;
  constexpr unsigned kDigits = std::numeric_limits<T>::digits - 1;
  constexpr T kRounder = T(1.5) * static_cast<T>(BitsOf<T>{1} << kDigits);
  const T rounded = exponent + kRounder;
  const T rest = (exponent - (rounded - kRounder)) * T(0.6931471805599453);
  const T series = exponential_series<kIsFloat ? 7 : 13>(rest);
  const T whole = from_bits<T>((bits_of(rounded) << kDigits) + bits_of(T(1)));
  return exponent < kLeast ? 0 : series * whole;
#endif
}

// A pair's cost is its distance plus its bias, and its exponent is (base - cost) * rate. A Total of
// float serves a few hundred additions.
template <class T, class Total = double>
struct SoftSum {
  // The base is a cost that was seen. It moves only for one that is less by this much, so that
  // sorted rows do not round the sums again at every step.
  static constexpr int kMostExponent = 8;
  // Any power below this is 0. It keeps 0 * infinity out of the moment.
  static constexpr T kLeastExponent = -2000;

  T base = kLargest<T>;
  Total sum = 0;     // Of the powers.
  Total moment = 0;  // Of power * exponent.

  TORCH_KNN_PORTABLE void lower_to(T least, T rate) {
    const T exponent = std::fmax((least - base) * rate, kLeastExponent);
    const Total factor = power_of_two(exponent);
    moment = factor * (moment + exponent * sum);
    sum *= factor;
    base = least;
  }

  // Before costs are added whose least is this.
  TORCH_KNN_PORTABLE void admit(T least, T rate) {
    if ((base - least) * rate > kMostExponent) lower_to(least, rate);
  }

  // The cost of a pair that takes no part is +inf.
  template <int kCount>
  TORCH_KNN_PORTABLE void add(const T (&costs)[kCount], T rate) {
    T powers = 0;
    T moments = 0;
    const auto sum_powers = [&] {
      for (int i = 0; i < kCount; ++i) {
        const T exponent = (base - costs[i]) * rate;
        const T power = power_of_two(exponent);
        powers = i == 0 ? power : powers + power;
        moments = multiply_add(power, std::fmax(exponent, kLeastExponent), i == 0 ? 0 : moments);
      }
    };
    // The base seldom moves, so trying it is quicker than finding the least cost first.
    sum_powers();
    if (powers > (unsigned{kCount} << unsigned{kMostExponent})) {
      T least = costs[0];
      for (int i = 1; i < kCount; ++i) least = std::fmin(least, costs[i]);
      lower_to(least, rate);
      sum_powers();
    }
    sum += powers;
    moment += moments;
  }

  TORCH_KNN_PORTABLE void merge(SoftSum other, T rate) {
    if (other.base < base) lower_to(other.base, rate);
    if (base < other.base) other.lower_to(base, rate);
    sum += other.sum;
    moment += other.moment;
  }
};

// What backward needs of a query. The softmin itself would not do: at a small temperature, its
// rounding alone would change the weights many times over.
template <class T>
struct SoftState {
  T base;
  T inverse_sum;  // 0 where the softmin is not finite.
  T entropy;      // Of the weights: the derivative in the temperature, negated.
};

// Spreads a query's upstream gradient over its pairs.
template <class T>
struct SoftWeights {
  T base;
  T scale;

  TORCH_KNN_PORTABLE static SoftWeights none() { return {-kInfinity<T>, 0}; }

  // For a cost above -inf. The scale must be finite.
  TORCH_KNN_PORTABLE inline __attribute__((always_inline)) T at_plain(T cost, T rate) const {
    return scale * power_of_two((base - cost) * rate);
  }

  TORCH_KNN_PORTABLE inline __attribute__((always_inline)) T at(T cost, T rate) const {
    const T weight = at_plain(cost, rate);
    return ((scale != 0) & (cost < kInfinity<T>)) ? weight : 0;
  }
};

}  // namespace torch_knn
