#pragma once

// The rank of every pair for a run of a dense search's queries; NaN where a pair is not eligible.

#include "kernels/common/problem.h"
#include "kernels/cuda/exact/direct.h"

namespace torch_knn::cuda {

template <class T>
struct RankMatrix {
  Span tiles;  // Of kDirectQueries output rows, within an item.
  Span rows;   // The output rows that they cover.
  T* ranks;    // [rows][corpus rows of an item]
};

template <class T>
void launch_rank_matrix(const Search<T>& search, const RankMatrix<T>& matrix, Device device);

}  // namespace torch_knn::cuda
