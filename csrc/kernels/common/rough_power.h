#pragma once

#include <bit>
#include <cstdint>

#include "kernels/common/portable.h"

namespace torch_knn {

// base^exponent for a base that is not negative, to about 1e-4 for each unit of the exponent. On
// the CPU it vectorises, which std::pow does not, and stays within [2^-60, 2^60].
TORCH_KNN_PORTABLE inline float rough_power(float base, float exponent) {
#ifdef __CUDA_ARCH__
  return __powf(base, exponent);
#else
  constexpr uint32_t kFraction = 23;
  // base = 2^whole * (1 + t), with 1 + t within a factor of sqrt(2) of 1.
  const uint32_t bits = std::bit_cast<uint32_t>(base);
  const uint32_t biased = (bits + 0x004afb0dU) >> kFraction;
  const float t = std::bit_cast<float>(bits - ((biased - 127) << kFraction)) - 1;
  const float log2 = static_cast<float>(static_cast<int32_t>(biased) - 127) +
                     t * (1.44176F + t * (-0.72490F + t * (0.51751F - t * 0.32963F)));
  const float product = exponent * log2;
  const float below = product < 60 ? product : 60;
  const float wanted = below > -60 ? below : -60;
  // Adding this leaves the nearest integer in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const float rounded = wanted + kRounder;
  const float f = wanted - (rounded - kRounder);
  const float power = 1 + f * (0.693283F + f * (0.242211F + f * 0.055009F));
  return std::bit_cast<float>(std::bit_cast<uint32_t>(power) +
                              (std::bit_cast<uint32_t>(rounded) << kFraction));
#endif
}

}  // namespace torch_knn
