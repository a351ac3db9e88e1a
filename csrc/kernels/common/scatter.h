#pragma once

#include <cstdint>

#include "kernels/common/portable.h"

namespace torch_knn {

// With this stride, i * stride % size visits every position once, and any run of i spreads evenly.
TORCH_KNN_PORTABLE inline uint32_t golden_stride(uint32_t size) {
  if (size < 2) return 1;
  for (auto stride = static_cast<uint32_t>(size * 0.6180339887);; ++stride) {
    uint32_t divisor = size;
    for (uint32_t rest = stride; rest != 0;) {
      const uint32_t next = divisor % rest;
      divisor = rest;
      rest = next;
    }
    if (divisor == 1) return stride;
  }
}

}  // namespace torch_knn
