#pragma once

// A join measures the pairs within small groups of rows, and offers each row to the other's list.

#include "kernels/common/graph/keys.h"
#include "kernels/common/problem.h"

namespace torch_knn::graph {

inline constexpr int kGroupRows = 64;

// Distinct rows. Only pairs with a fresh row are measured, and those rows come first.
struct Group {
  int32_t size;
  int32_t fresh;
  int32_t rows[kGroupRows];
};

// Keys of a squared distance and a row. That distance is the join's own: it has the same bits in
// every group, so that a repeated pair repeats its key.
struct Lists {
  uint64_t* keys;
  int64_t rows;
  int64_t length;

  TORCH_KNN_PORTABLE uint64_t* operator[](int64_t row) const { return keys + row * length; }
};

struct Join {
  const float* values;
  int64_t width;
  const bool* is_zero;  // Under cosine, whose other rows are unit vectors; otherwise null.
  const Group* groups;
  int64_t count;
  Lists lists;

  // A zero row is as far from everything as a right angle.
  static constexpr float kZeroRowSquare = 2;
};

}  // namespace torch_knn::graph
