#pragma once

#include "kernels/common/aggregate/sums.h"
#include "kernels/cpu/core/interrupt.h"

namespace torch_knn::cpu {

// Adds the queries' values to those of the owned rows that they chose, in the order of the pairs.
template <class T>
void scatter_to_rows(const NeighborPairs<T>& pairs, const T* of_queries, int64_t width, Span owned,
                     T* sums) {
  constexpr int64_t kPairsBetweenChecks = 1 << 20;
  const int64_t end_part = ceil_div(owned.begin + owned.size, pairs.rows);
  for (int64_t query = owned.begin / pairs.rows * pairs.n; query < end_part * pairs.n; ++query) {
    const int64_t part = query / pairs.n;
    for (int64_t neighbor = 0; neighbor < pairs.k; ++neighbor) {
      const int64_t pair = query * pairs.k + neighbor;
      if (pair % kPairsBetweenChecks == 0) check_interrupt();
      const int64_t row = pairs.row_of(part, pairs.indices[pair]);
      if (row < owned.begin || row >= owned.begin + owned.size) continue;
      const T weight = pairs.weight(pair);
      for (int64_t i = 0; i < width; ++i) {
        if (pairs.choices && pairs.choices[query * width + i] != neighbor) continue;
        sums[row * width + i] += weight * of_queries[query * width + i];
      }
    }
  }
}

}  // namespace torch_knn::cpu
