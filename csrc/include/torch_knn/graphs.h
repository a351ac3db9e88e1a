#pragma once

// Approximate graphs of x [..., n, d]. Their distances are true and differentiable.

#include <torch_knn/neighbors.h>

namespace torch_knn {

// Each row's k nearest among the rows that share a leaf with it, in random-projection trees.
TORCH_KNN_API Neighbors forest_graph(const at::Tensor& x, c10::SymInt k,
                                     std::string_view metric = "euclidean",
                                     std::optional<int64_t> n_trees = {}, int64_t leaf_size = 64,
                                     c10::SymInt seed = 0);

// Improves the forest's graph, or the indices `init` [..., n, j], through neighbours' neighbours.
TORCH_KNN_API Neighbors nn_descent(const at::Tensor& x, c10::SymInt k,
                                   std::string_view metric = "euclidean",
                                   const OptionalTensor& init = {},
                                   std::optional<int64_t> n_trees = {},
                                   std::optional<int64_t> max_iter = {}, double tolerance = 1e-3,
                                   c10::SymInt seed = 0);

}  // namespace torch_knn
