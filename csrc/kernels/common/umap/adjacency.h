#pragma once

// A graph as each vertex's list of links. An edge has two sides, and each becomes a link.

#include "kernels/common/umap/edges.h"

namespace torch_knn::umap {

struct alignas(8) Link {
  int32_t vertex;
  float weight;  // Positive, as a share of the graph's heaviest.
};

struct Adjacency {
  const int64_t* starts;  // One more than there are vertices.
  const Link* links;
  int64_t vertices;
};

// The vertex that owns each side; -1 for a side that is no link. An item is a side.
template <class T>
struct SideOwners {
  // Anything lighter would underflow in float32 arithmetic.
  static constexpr double kLightest = 1e-30;

  Edges<T> edges;
  const double* heaviest;
  int32_t* owners;

  TORCH_KNN_PORTABLE void operator()(int64_t side) const {
    const int64_t edge = side / 2;
    const bool is_link =
        edges.weight(edge) > *heaviest * kLightest && edges.heads[edge] != edges.tails[edge];
    const int64_t owner = (side % 2 == 0 ? edges.heads : edges.tails)[edge];
    owners[side] = static_cast<int32_t>(is_link ? owner : -1);
  }
};

// An item is a place among the sides, once they are sorted by owner.
template <class T>
struct FillLinks {
  Edges<T> edges;
  const double* heaviest;
  const int32_t* owners;
  const int64_t* sides;
  Link* links;

  TORCH_KNN_PORTABLE void operator()(int64_t place) const {
    if (owners[sides[place]] < 0) return;
    const int64_t edge = sides[place] / 2;
    const int64_t other = (sides[place] % 2 == 0 ? edges.tails : edges.heads)[edge];
    links[place] = {static_cast<int32_t>(other),
                    static_cast<float>(edges.weights[edge] / *heaviest)};
  }
};

}  // namespace torch_knn::umap
