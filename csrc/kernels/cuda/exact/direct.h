#pragma once

// The searches that measure every eligible pair. They serve float64, GPUs without the tensor cores
// that the filter needs, small problems, and the rows that the filter hands back.

#include "kernels/cuda/select/select.h"

namespace torch_knn::cuda {

inline constexpr int kDirectWarps = 4;
inline constexpr int kDirectBlocksPerMultiprocessor = 2;

// The queries that one warp measures together.
template <class T>
inline constexpr int kDirectQueries = 32 / sizeof(T);

// Queries to search again, gathered on the device into tiles that each stay within one item.
struct FallbackList {
  using Count = unsigned long long;

  Count* tile_count;
  Count* item_sizes;
  BlockPlace* tiles;       // An item, and a position in that item's list.
  int64_t* query_offsets;  // Each item's list starts at its first output row.
};

template <class T>
struct DirectPlan {
  SelectorSpace<T> selectors;
  int64_t blocks;
  // With few tiles, the corpus is split so that all warps have work, and partial results merged.
  int64_t max_splits;
  int64_t max_split_tasks;
  Candidate<T>* partials;
  FallbackList fallback;  // All null to search every query.
};

template <class T>
void launch_direct_search(const Search<T>& search, const DirectPlan<T>& plan, Device device);

// The rank of every pair for a run of a dense search's queries; NaN where a pair is not eligible.
template <class T>
struct RankMatrix {
  Span tiles;  // Of kDirectQueries output rows, within an item.
  Span rows;   // The output rows that they cover.
  T* ranks;    // [rows][corpus rows of an item]
};

template <class T>
void launch_rank_matrix(const Search<T>& search, const RankMatrix<T>& matrix, Device device);

// The search for few queries: the first pass of a selection, which measures its own candidates.
// For a dense batch, and k up to a warpful.
template <class T>
void launch_stream_search(const Search<T>& search, const SelectPass<T>& pass, Device device);

}  // namespace torch_knn::cuda
