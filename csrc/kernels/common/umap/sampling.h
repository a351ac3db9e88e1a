#pragma once

#include "kernels/common/binary_search.h"
#include "kernels/common/random.h"
#include "kernels/common/umap/edges.h"

namespace torch_knn::umap {

// Weights as whole numbers of tickets, whose running sum is exact in any order. An item is an edge.
template <class T>
struct Tickets {
  Edges<T> edges;
  const double* heaviest;
  int64_t* tickets;

  TORCH_KNN_PORTABLE void operator()(int64_t edge) const {
    const double weight = edges.weight(edge);
    const double most = 0x1p62 / static_cast<double>(edges.count);
    tickets[edge] = weight > 0 ? static_cast<int64_t>(weight / *heaviest * most) : 0;
  }
};

// An item is a sample.
struct DrawEdges {
  const int64_t* edge_index;
  const int64_t* running_tickets;
  int64_t edges;
  Seed seed;
  int64_t count;
  int64_t* samples;

  TORCH_KNN_PORTABLE void operator()(int64_t sample) const {
    const int64_t total = edges > 0 ? running_tickets[edges - 1] : 0;
    if (total == 0) {
      samples[sample] = samples[count + sample] = -1;
      return;
    }
    RandomStream random(seed.key(), sample);
    const int64_t ticket =
        static_cast<int64_t>(random.fraction() * static_cast<double>(total)) % total;
    const int64_t edge =
        first_where(edges, [&](int64_t place) { return running_tickets[place] > ticket; });
    const int64_t side = random.bits() >> 31U;
    samples[sample] = edge_index[side * edges + edge];
    samples[count + sample] = edge_index[(1 - side) * edges + edge];
  }
};

}  // namespace torch_knn::umap
