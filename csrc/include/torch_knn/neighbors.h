#pragma once

// Exact search, and the use of its results.

#include <ATen/core/Tensor.h>
#include <torch_knn/export.h>

#include <optional>
#include <string_view>

namespace torch_knn {

using OptionalTensor = std::optional<at::Tensor>;

// Without a seed, each call draws one from PyTorch's generator.
using OptionalSeed = std::optional<c10::SymInt>;

struct Neighbors {
  at::Tensor distances;  // [..., n, k], ascending, differentiable; +inf where missing.
  at::Tensor indices;    // [..., n, k], int64; -1 where missing.
};

// The k nearest rows of corpus [..., m, d] to each row of query [..., n, d].
TORCH_KNN_API Neighbors
knn(const at::Tensor& query, const at::Tensor& corpus, c10::SymInt k,
    std::string_view metric = "euclidean", double p = 2.0, const OptionalTensor& query_ptr = {},
    const OptionalTensor& corpus_ptr = {}, const OptionalTensor& query_mask = {},
    const OptionalTensor& corpus_mask = {}, const OptionalTensor& query_group = {},
    const OptionalTensor& corpus_group = {}, bool same_group = false, bool largest = false);

// The k nearest other rows of x [..., n, d] to each of its rows.
TORCH_KNN_API Neighbors knn_graph(const at::Tensor& x, c10::SymInt k,
                                  std::string_view metric = "euclidean", double p = 2.0,
                                  const OptionalTensor& ptr = {}, const OptionalTensor& mask = {},
                                  const OptionalTensor& group = {}, bool same_group = false,
                                  bool include_self = false, std::string_view method = "exact",
                                  c10::SymInt seed = 0);

// The k nearest rows at a distance of at most r.
TORCH_KNN_API Neighbors radius(const at::Tensor& query, const at::Tensor& corpus, double r,
                               c10::SymInt k, std::string_view metric = "euclidean", double p = 2.0,
                               const OptionalTensor& query_ptr = {},
                               const OptionalTensor& corpus_ptr = {},
                               const OptionalTensor& query_mask = {},
                               const OptionalTensor& corpus_mask = {});

TORCH_KNN_API Neighbors radius_graph(const at::Tensor& x, double r, c10::SymInt k,
                                     std::string_view metric = "euclidean", double p = 2.0,
                                     const OptionalTensor& ptr = {},
                                     const OptionalTensor& mask = {}, bool include_self = false);

// All distances [..., n, m] between the rows of x and those of y, or of x itself.
TORCH_KNN_API at::Tensor pairwise_distance(const at::Tensor& x, const OptionalTensor& y = {},
                                           std::string_view metric = "euclidean", double p = 2.0);

// The k least of each row of values [..., m], within its first `lengths` [...] columns.
TORCH_KNN_API Neighbors select_k(const at::Tensor& values, c10::SymInt k, bool largest = false,
                                 bool exclude_diagonal = false, const OptionalTensor& lengths = {});

// The first k of several searches of disjoint parts of a corpus, whose indices count in the whole.
TORCH_KNN_API Neighbors merge_neighbors(at::TensorList distances, at::TensorList indices,
                                        c10::SymInt k, bool largest = false);

// Rows of x [..., n, d], each the farthest from those before it. The seed chooses the first,
// which without random_start is the first that takes part.
TORCH_KNN_API at::Tensor farthest_points(const at::Tensor& x, c10::SymInt n_samples,
                                         const OptionalTensor& ptr = {},
                                         const OptionalTensor& mask = {},
                                         const OptionalSeed& seed = {}, bool random_start = true);

// Edges [2, E] from each neighbour to its query, without padding, and with batch items offset.
TORCH_KNN_API at::Tensor to_edge_index(const at::Tensor& indices,
                                       const std::optional<c10::SymInt>& corpus_size = {});

// The offsets of a sorted vector of item numbers.
TORCH_KNN_API at::Tensor batch_to_ptr(const at::Tensor& batch,
                                      const std::optional<c10::SymInt>& batch_size = {});

// The distance from each query row to the corpus rows that indices [..., n, k] name.
TORCH_KNN_API at::Tensor neighbor_distance(const at::Tensor& query, const at::Tensor& corpus,
                                           const at::Tensor& indices,
                                           std::string_view metric = "euclidean", double p = 2.0);

// softmax(-distances / temperature) over each row, with 0 at padding.
TORCH_KNN_API at::Tensor neighbor_weights(const at::Tensor& distances,
                                          const at::Tensor& temperature);

// Values [..., m, c] become [..., n, k, c], and values [m] become [..., n, k].
TORCH_KNN_API at::Tensor gather_neighbors(const at::Tensor& values, const at::Tensor& indices,
                                          const at::Scalar& fill_value = 0);

// The sum, mean, max or min [..., n, c] of weight * value over each row of indices [..., n, k].
TORCH_KNN_API at::Tensor aggregate_neighbors(const at::Tensor& values, const at::Tensor& indices,
                                             const OptionalTensor& weights = {},
                                             std::string_view reduce = "sum");

// For each query, -T log of the sum of exp(-(distance + bias) / T) over the eligible corpus rows.
TORCH_KNN_API at::Tensor softmin(
    const at::Tensor& query, const at::Tensor& corpus, const at::Tensor& temperature,
    std::string_view metric = "sqeuclidean", const OptionalTensor& bias = {},
    const OptionalTensor& query_ptr = {}, const OptionalTensor& corpus_ptr = {},
    const OptionalTensor& query_mask = {}, const OptionalTensor& corpus_mask = {},
    const OptionalTensor& query_group = {}, const OptionalTensor& corpus_group = {},
    bool same_group = false, bool exclude_diagonal = false);

}  // namespace torch_knn
