#pragma once

// From a kNN graph to the edges that a search follows. An item is a row.

#include "kernels/common/graph/keys.h"

namespace torch_knn::graph {

// An edge is of little use if a nearer neighbour has its end among its own nearer neighbours. Ranks
// stand in for distances, as in CAGRA (Ootomo et al., 2024).
struct CountDetours {
  const int32_t* neighbors;  // [row][length], nearest first, and without padding.
  const int32_t* sorted;     // The same by number, and where each of those was.
  const int64_t* ranks;
  int64_t length;
  int32_t* detours;  // Zero at first.

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    const int32_t* own = sorted + row * length;
    for (int64_t via = 0; via + 1 < length; ++via) {
      const int32_t* onward = neighbors + neighbors[row * length + via] * length;
      for (int64_t next = 0; next + 1 < length; ++next) {
        const int32_t end = onward[next];
        // Without branches, which nothing here could predict.
        int64_t place = 0;
        for (int64_t left = length; left > 1; left -= left / 2) {
          place += own[place + left / 2] <= end ? left / 2 : 0;
        }
        if (own[place] != end) continue;
        const int64_t rank = ranks[row * length + place];
        detours[row * length + rank] += rank > via && rank > next ? 1 : 0;
      }
    }
  }
};

struct Edges {
  const int32_t* forward;  // [row][degree], most useful first.
  int64_t degree;
  uint64_t* reverse;  // [row][degree]: keys of the rank and the source; empty at first.
  int32_t* merged;
};

struct ReverseEdges {
  Edges edges;

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    for (int64_t rank = 0; rank < edges.degree; ++rank) {
      keep_least(edges.reverse + edges.forward[row * edges.degree + rank] * edges.degree,
                 edges.degree, key_of(static_cast<float>(rank), static_cast<uint32_t>(row)));
    }
  }
};

// The better half of the forward edges, then reverse edges, then the other forward ones.
struct MergeEdges {
  Edges edges;

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    const int64_t degree = edges.degree;
    int32_t* own = edges.merged + row * degree;
    int64_t size = 0;
    const auto add = [&](int32_t end) {
      bool is_known = end < 0 || size == degree;
      for (int64_t i = 0; i < size; ++i) is_known |= own[i] == end;
      if (!is_known) own[size++] = end;
    };
    for (; size < (degree + 1) / 2; ++size) own[size] = edges.forward[row * degree + size];
    for (int64_t i = 0; i < degree; ++i) {
      add(static_cast<int32_t>(tag_in(edges.reverse[row * degree + i])));
    }
    for (int64_t i = (degree + 1) / 2; i < degree; ++i) add(edges.forward[row * degree + i]);
  }
};

}  // namespace torch_knn::graph
