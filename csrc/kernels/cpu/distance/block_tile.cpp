#include "kernels/cpu/distance/block_tile.h"

#include <algorithm>

#include "kernels/common/portable.h"

namespace torch_knn::cpu {
namespace {

// Two vectors of columns against kRows rows fill the vector registers.
template <class T, int kBytes, int kRows, bool kAreDifferences>
TORCH_KNN_INLINE void sum_tile(const BlockTerms<T>& terms, const T* left, const T* right,
                               int64_t steps, bool adds, T* results) {
  using Vector = typename Lanes<T, kBytes>::Vector;
  constexpr int64_t kCount = Lanes<T, kBytes>::kCount;
  const int64_t row_stride = terms.left_row_stride;
  Vector low[kRows] = {};
  Vector high[kRows] = {};
#pragma GCC unroll 2
  for (int64_t step = 0; step < steps; ++step) {
    Vector first;
    Vector second;
    load(first, right);
    load(second, right + kCount);
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      const T value = left[row * row_stride];
      if constexpr (kAreDifferences) {
        low[row] += (first - value) * (first - value);
        high[row] += (second - value) * (second - value);
      } else {
        low[row] += first * value;
        high[row] += second * value;
      }
    }
    left += terms.left_step_stride;
    right += terms.right_step_stride;
  }
  const int64_t result_stride = terms.result_stride;
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row, results += result_stride) {
    Vector first = {};
    Vector second = {};
    if (adds) {
      load(first, results);
      load(second, results + kCount);
    }
    store(results, first + low[row]);
    store(results + kCount, second + high[row]);
  }
}

template <class T, int kBytes, int kRows, bool kAreDifferences>
TORCH_KNN_INLINE void sum_tiles(const BlockTerms<T>& terms) {
  for (int64_t step = 0; step < terms.steps; step += terms.steps_per_sum) {
    const int64_t steps = std::min(terms.steps_per_sum, terms.steps - step);
    for (int64_t column = 0; column < terms.columns; column += 2 * Lanes<T, kBytes>::kCount) {
      const T* right = terms.right + column / kStripColumns * terms.right_strip_stride +
                       step * terms.right_step_stride + column % kStripColumns;
      for (int64_t row = 0; row < terms.rows; row += kRows) {
        sum_tile<T, kBytes, kRows, kAreDifferences>(
            terms, terms.left + row * terms.left_row_stride + step * terms.left_step_stride, right,
            steps, step > 0, terms.results + row * terms.result_stride + column);
      }
    }
  }
}

template <class T, bool kAreDifferences>
TORCH_KNN_AVX2 void sum_avx2(const BlockTerms<T>& terms) {
  sum_tiles<T, 32, kAreDifferences ? 4 : 6, kAreDifferences>(terms);
}

template <class T, bool kAreDifferences>
TORCH_KNN_AVX512 void sum_avx512(const BlockTerms<T>& terms) {
  sum_tiles<T, 64, kBlockRows, kAreDifferences>(terms);
}

}  // namespace

template <class T>
void sum_block_terms(const BlockTerms<T>& terms, bool are_differences,
                     InstructionSet instructions) {
  visit_either(are_differences, [&](auto differences) {
    if (instructions == InstructionSet::Avx512) return sum_avx512<T, differences.value>(terms);
    if (instructions == InstructionSet::Avx2) return sum_avx2<T, differences.value>(terms);
    sum_tiles<T, 16, 4, differences.value>(terms);
  });
}

TORCH_KNN_INSTANTIATE(sum_block_terms);

}  // namespace torch_knn::cpu
