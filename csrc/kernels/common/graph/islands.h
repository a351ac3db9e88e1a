#pragma once

// Finds what would trap a walk: equal rows, and parts of the graph that no edge leaves.

#include "kernels/common/bits.h"
#include "kernels/common/random.h"
#include "kernels/common/union_find.h"

namespace torch_knn::graph {

// An item is a row.
struct HashRows {
  const float* values;
  int64_t width;
  int64_t* hashes;

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    uint64_t hash = 0;
    // Adding 0 makes the two zeros one.
    for (int64_t column = 0; column < width; ++column) {
      hash += mix_bits((static_cast<uint64_t>(column) << 32U) |
                       bits_of(values[row * width + column] + 0.0F));
    }
    hashes[row] = static_cast<int64_t>(hash);
  }
};

// An item is a place among the rows in the order of their hashes.
struct MarkCopies {
  const float* values;
  int64_t width;
  const int64_t* order;
  bool* is_copy;  // Of the row before it.

  TORCH_KNN_PORTABLE void operator()(int64_t place) const {
    bool is_equal = place > 0;
    for (int64_t column = 0; is_equal && column < width; ++column) {
      is_equal = values[order[place] * width + column] == values[order[place - 1] * width + column];
    }
    is_copy[place] = is_equal;
  }
};

// In these two, an item is a row.

struct UniteEdges {
  const int32_t* edges;
  int64_t degree;
  int32_t* parents;

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    auto own = static_cast<int32_t>(row);
    for (int64_t i = 0; i < degree; ++i) own = unite(parents, own, edges[row * degree + i]);
  }
};

struct FindIslands {
  int32_t* parents;
  int64_t* islands;  // Each is named by its lowest row.

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    islands[row] = find_root(parents, static_cast<int32_t>(row));
  }
};

}  // namespace torch_knn::graph
