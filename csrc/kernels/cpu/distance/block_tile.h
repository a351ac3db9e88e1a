#pragma once

// The inner loop of blocks of all pairs.

#include "kernels/cpu/core/simd.h"

namespace torch_knn::cpu {

// Rows and columns of a result are computed in whole multiples of these.
inline constexpr int64_t kBlockRows = 12;
inline constexpr int64_t kStripColumns = 32;

// results[row][column] is a sum over steps, of a term of left[row][step] and right[step][column].
template <class T>
struct BlockTerms {
  const T* left;
  int64_t left_row_stride;
  int64_t left_step_stride;
  const T* right;  // In strips of columns.
  int64_t right_strip_stride;
  int64_t right_step_stride;
  T* results;
  int64_t result_stride;
  int64_t rows;
  int64_t columns;
  int64_t steps;
  int64_t steps_per_sum;  // Each run of so many is summed from zero, and then added.
};

// The terms are products or squared differences. Each sum takes them in the same order.
template <class T>
void sum_block_terms(const BlockTerms<T>& terms, bool are_differences, InstructionSet instructions);

}  // namespace torch_knn::cpu
