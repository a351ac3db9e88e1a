#pragma once

#include <ATen/core/Tensor.h>
#include <torch_knn/export.h>

#include <string_view>

namespace torch_knn {

struct KMeans {
  at::Tensor centroids;  // [..., n_clusters, d]
  at::Tensor labels;     // [..., n], int64: each row's nearest centroid.
  at::Tensor inertia;    // [...]: the sum of squared distances to those, or of cosine distances.
};

// Clusters the rows of x [..., n, d].
TORCH_KNN_API KMeans kmeans(const at::Tensor& x, c10::SymInt n_clusters, int64_t n_iter = 20,
                            std::string_view metric = "euclidean", c10::SymInt seed = 0);

}  // namespace torch_knn
