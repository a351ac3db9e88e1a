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

}  // namespace torch_knn
