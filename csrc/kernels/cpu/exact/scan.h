#pragma once

// Two ways to take a selection through some of its item's corpus rows, with the same result.

#include "kernels/cpu/core/interrupt.h"
#include "kernels/cpu/exact/mutual_selection.h"
#include "kernels/cpu/index/ivf/list_selection.h"

namespace torch_knn::cpu {

// Past this width the filter's error bound no longer holds.
inline constexpr int64_t kMaxFilterWidth = 1 << 16;

template <class AnySelection>
void scan_directly(AnySelection& selection, Span indices) {
  const auto& search = selection.search();
  for (int64_t index = indices.begin; index < indices.begin + indices.size; ++index) {
    if (index % 256 == 0) check_interrupt();
    if (!search.corpus_labels.takes_part(selection.item().corpus.begin + index)) continue;
    for (int64_t query = 0; query < selection.size(); ++query) {
      if (search.query_labels.takes_part(selection.query_row(query))) {
        selection.consider(query, index);
      }
    }
  }
}

// Measures only the pairs that a matrix product, allowing for its error, cannot rule out.
template <class T>
void scan_filtered(Selection<T>& selection, Span indices, InstructionSet instructions);

void scan_filtered(ListSelection& selection, Span indices, InstructionSet instructions);

// Not for the inner product, whose scores are scaled by one row of the pair.
template <class T>
void scan_filtered(MutualBlock<T>& block, InstructionSet instructions);

}  // namespace torch_knn::cpu
