#pragma once

#include <cmath>

#include "kernels/common/portable.h"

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

  TORCH_KNN_PORTABLE bool is_live(int64_t edge) const {
    return has_ends(edge) && weights[edge] >= 0 && weights[edge] < kInfinity<T>;
  }

  // Neither live nor padding: an end is no vertex and not -1, or the weight is negative or not
  // finite.
  TORCH_KNN_PORTABLE bool is_broken(int64_t edge) const {
    const auto is_outside = [&](int64_t end) { return end < -1 || end >= vertices; };
    return is_outside(heads[edge]) || is_outside(tails[edge]) || (has_ends(edge) && !is_live(edge));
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
  bool allows_nan;
  int64_t* first;

  TORCH_KNN_PORTABLE Total operator()(int64_t edge) const {
    if (allows_nan && std::isnan(edges.weights[edge])) return {};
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
