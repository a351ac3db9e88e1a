#pragma once

#include <cmath>

#include "kernels/common/binary_search.h"

namespace torch_knn::umap {

// Pairs each slot of a neighbour list with the slot that points back, and lists every edge once.
// An item is a slot.
template <class T>
struct Mirrors {
  const T* distances;
  const int64_t* indices;
  // For long lists, each row's neighbours in ascending order, and their columns. Otherwise null.
  const int64_t* sorted;
  const int64_t* columns;
  int64_t rows;
  int64_t k;
  int64_t* edge_index;
  int64_t* mirrors;  // A slot without a mirror is its own, so this is a permutation.
  bool* is_mutual;
  bool* is_unused;  // Padding, the row itself, or a neighbour that the row has named before.

  // The first slot in which `row` names `neighbor`, or -1.
  TORCH_KNN_PORTABLE int64_t find(int64_t row, int64_t neighbor) const {
    if (sorted) {
      const int64_t place =
          row * k + first_where(k, [&](int64_t i) { return sorted[row * k + i] >= neighbor; });
      return place < (row + 1) * k && sorted[place] == neighbor ? row * k + columns[place] : -1;
    }
    for (int64_t slot = row * k; slot < (row + 1) * k; ++slot) {
      if (indices[slot] == neighbor && std::isfinite(distances[slot])) return slot;
    }
    return -1;
  }

  TORCH_KNN_PORTABLE void operator()(int64_t slot) const {
    const int64_t row = slot / k;
    const int64_t neighbor = indices[slot];
    const bool is_used =
        neighbor >= 0 && neighbor < rows && neighbor != row && find(row, neighbor) == slot;
    const int64_t mirror = is_used ? find(neighbor, row) : -1;
    const bool is_listed = is_used && (mirror < 0 || row < neighbor);
    // A broken slot becomes a loop, so that it has an edge to carry its NaN weight.
    const bool is_broken = std::isnan(distances[slot]) || neighbor < -1 || neighbor >= rows;
    edge_index[slot] = is_listed || is_broken ? row : -1;
    edge_index[rows * k + slot] = is_listed ? neighbor : is_broken ? row : -1;
    mirrors[slot] = mirror < 0 ? slot : mirror;
    is_mutual[slot] = mirror >= 0;
    is_unused[slot] = !is_used;
  }
};

}  // namespace torch_knn::umap
