#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/common/portable.h"

namespace torch_knn {

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == sizeof(uint32_t), uint32_t, uint64_t>;

template <class T>
TORCH_KNN_PORTABLE BitsOf<T> bits_of(T value) {
  BitsOf<T> bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  return bits;
}

template <class T>
TORCH_KNN_PORTABLE T from_bits(BitsOf<T> bits) {
  T value = 0;
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

TORCH_KNN_PORTABLE inline int count_ones(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return std::popcount(bits);
#endif
}

// The number of places up to the highest one.
template <class Bits>
TORCH_KNN_PORTABLE int bit_length(Bits bits) {
#ifdef __CUDA_ARCH__
  return sizeof(Bits) == sizeof(uint32_t) ? 32 - __clz(bits) : 64 - __clzll(bits);
#else
  return static_cast<int>(std::bit_width(bits));
#endif
}

}  // namespace torch_knn
