#pragma once

// Prepares a search of the queries in a RowList.

#include "kernels/common/row_list.h"
#include "kernels/cuda/exact/direct.h"

namespace torch_knn::cuda {

// Lists the rows that the mask leaves, or without one only counts all rows, as a single item. If no
// query is listed the list stays empty, and later kernels find nothing to do.
struct ListUnmasked {
  RowList queries;
  const bool* mask;
  int64_t count;
  RowList rows;

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    if (queries.is_empty()) return;
    if (!mask) {
      rows.offsets[1] = count;
    } else if (mask[row]) {
      rows.append(row);
    }
  }
};

// Hands all the listed queries to the direct search. An item is a place in their list.
struct ListForDirect {
  RowList queries;
  int64_t count;
  FallbackList fallback;

  TORCH_KNN_PORTABLE void operator()(int64_t place) const {
    constexpr int64_t kTile = kDirectQueries<float>;
    if (place == 0) {
      const int64_t size = queries.offsets ? queries.offsets[1] : count;
      *fallback.item_sizes = size;
      *fallback.tile_count = ceil_div(size, kTile);
    }
    fallback.query_offsets[place] = queries[place];
    if (place % kTile == 0) fallback.tiles[place / kTile] = {0, place};
  }
};

}  // namespace torch_knn::cuda
