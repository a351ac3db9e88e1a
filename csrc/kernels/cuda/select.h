#pragma once

// Selects from a stream of candidates for each row, at the speed of memory. The stream is a given
// matrix, the distances of a query to the corpus of a dense Search, or an earlier pass's results.

#include "kernels/common/value_rows.h"
#include "kernels/cuda/selector_space.h"

namespace torch_knn::cuda {

inline constexpr int kSelectWarps = 4;

template <class T>
struct CandidateRows {
  const Candidate<T>* candidates;
  int64_t length;

  TORCH_KNN_PORTABLE CandidateRows operator[](int64_t row) const {
    return {candidates + row * length, length};
  }
};

// A warp takes one split of one row.
template <class T>
struct SelectPass {
  int64_t rows;
  int64_t splits;
  SelectorSpace<T> space;
  int64_t blocks;
  Candidate<T>*
      partials;  // [rows][k][splits], unless there is one split, which goes to the output.
  Output<T> output;
};

template <class Source, class T>
void launch_select(const Source& source, const SelectPass<T>& pass, Device device);

}  // namespace torch_knn::cuda
