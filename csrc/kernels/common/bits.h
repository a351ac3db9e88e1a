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

template <class T>
inline constexpr BitsOf<T> kSignBit = BitsOf<T>{1} << (8 * sizeof(T) - 1);

// Unsigned integers in the order of the values.
template <class T>
TORCH_KNN_PORTABLE BitsOf<T> ordered_bits(T value) {
  const BitsOf<T> bits = bits_of(value);
  return bits ^ ((0U - bits / kSignBit<T>) | kSignBit<T>);
}

template <class T>
TORCH_KNN_PORTABLE T from_ordered_bits(BitsOf<T> bits) {
  return from_bits<T>(bits >= kSignBit<T> ? bits - kSignBit<T> : ~bits);
}

TORCH_KNN_PORTABLE inline int count_ones(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return std::popcount(bits);
#endif
}

}  // namespace torch_knn
