#pragma once

#include "kernels/common/atomics.h"

namespace torch_knn {

// Row numbers that one kernel gathers for later ones, in no fixed order. The host need not learn
// how many there are.
struct RowList {
  int64_t* offsets;  // 0 and the size, as a Partition takes them. Null stands for all rows.
  int64_t* rows;

  TORCH_KNN_PORTABLE bool is_empty() const { return offsets && offsets[1] == 0; }

  TORCH_KNN_PORTABLE void append(int64_t row) const { rows[add_atomically(offsets + 1, 1)] = row; }

  // -1 past the end.
  TORCH_KNN_PORTABLE int64_t operator[](int64_t place) const {
    if (!offsets) return place;
    return place < offsets[1] ? rows[place] : -1;
  }
};

}  // namespace torch_knn
