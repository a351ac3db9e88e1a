#pragma once

#include <bit>

#include "kernels/common/portable.h"

namespace torch_knn {

// Calls take(position) for each bit that is set, lowest first.
template <class Take>
TORCH_KNN_PORTABLE void for_each_bit(uint32_t bits, const Take& take) {
  for (; bits != 0; bits &= bits - 1) {
#ifdef __CUDA_ARCH__
    take(__ffs(static_cast<int>(bits)) - 1);
#else
    take(std::countr_zero(bits));
#endif
  }
}

}  // namespace torch_knn
