#pragma once

// Lloyd's algorithm, for the hosts that train.

#include "support/checks.h"
#include "support/lloyd_steps.h"

namespace torch_knn {

struct Clustering {
  int64_t n_clusters;
  int64_t n_iter;
  Metric metric;  // SqEuclidean or Cosine. Under Cosine the rows are unit vectors, or zero.
  uint64_t key;
  // Whether centroids move to where rows are many, rather than to where the error is large.
  bool evens_sizes;
};

// Centroids [..., n_clusters, d] of rows [..., n, d] that are contiguous, finite, `readable`
// and at least as many. They are means, so not of unit length under Cosine.
at::Tensor train_centroids(const at::Tensor& rows, const Clustering& clustering);

// float64 sums of equal runs of contiguous values. Unlike ATen's, they ignore the thread count.
at::Tensor sum_each_item(at::Tensor values, int64_t items);

// Zero rows stay. These are the vectors that the cosine distance compares.
at::Tensor unit_rows(const at::Tensor& rows);

}  // namespace torch_knn
