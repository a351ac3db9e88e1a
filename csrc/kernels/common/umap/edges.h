#pragma once

#include "kernels/common/each.h"

namespace torch_knn::umap {

template <class T>
struct Edges {
  const int64_t* heads;
  const int64_t* tails;
  const T* weights;
  int64_t count;
  int64_t vertices;

  TORCH_KNN_PORTABLE bool has_ends(int64_t edge) const {
    return heads[edge] >= 0 && heads[edge] < vertices && tails[edge] >= 0 && tails[edge] < vertices;
  }

  // Any other edge is padding.
  TORCH_KNN_PORTABLE bool is_live(int64_t edge) const {
    return has_ends(edge) && weights[edge] >= 0 && weights[edge] < kInfinity<T>;
  }

  TORCH_KNN_PORTABLE T weight(int64_t edge) const { return is_live(edge) ? weights[edge] : 0; }
};

// The first edge, padding aside, whose weight is negative or not finite. An item is an edge.
template <class T>
struct FirstBadWeight {
  struct Total {
    int64_t edge = kLargest<int64_t>;

    TORCH_KNN_PORTABLE void add(Total other) {
      if (other.edge < edge) edge = other.edge;
    }
  };

  Edges<T> edges;
  int64_t* first;

  TORCH_KNN_PORTABLE Total operator()(int64_t edge) const {
    return edges.has_ends(edge) && !edges.is_live(edge) ? Total{edge} : Total{};
  }

  TORCH_KNN_PORTABLE void finish(Total total) const { *first = total.edge; }
};

// An item is an edge.
template <class T>
struct HeaviestWeight {
  struct Total {
    double weight = 0;

    TORCH_KNN_PORTABLE void add(Total other) {
      if (other.weight > weight) weight = other.weight;
    }
  };

  Edges<T> edges;
  double* heaviest;

  TORCH_KNN_PORTABLE Total operator()(int64_t edge) const { return {edges.weight(edge)}; }

  TORCH_KNN_PORTABLE void finish(Total total) const { *heaviest = total.weight; }
};

}  // namespace torch_knn::umap
