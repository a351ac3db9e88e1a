#pragma once

#include "kernels/common/portable.h"

namespace torch_knn {

// The first place in [0, count) where `is_past` holds, given that it holds from there on; or count.
template <class Predicate>
TORCH_KNN_PORTABLE int64_t first_where(int64_t count, const Predicate& is_past) {
  int64_t low = 0;
  for (int64_t high = count; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (is_past(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

}  // namespace torch_knn
