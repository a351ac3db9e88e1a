#pragma once

// Searches without a cap on the number of neighbours.

#include <torch_knn/neighbors.h>

namespace torch_knn {

struct Ranges {
  at::Tensor offsets;    // [n + 1]: query i has the entries from offsets[i] to offsets[i + 1].
  at::Tensor distances;  // [E], differentiable; each query's ascend.
  at::Tensor indices;    // [E], int64.
};

// All rows of corpus [m, d] at a distance of at most r from each row of query [n, d].
TORCH_KNN_API Ranges range_search(const at::Tensor& query, const at::Tensor& corpus, double r,
                                  std::string_view metric = "euclidean", double p = 2.0,
                                  const OptionalTensor& query_ptr = {},
                                  const OptionalTensor& corpus_ptr = {},
                                  const OptionalTensor& query_mask = {},
                                  const OptionalTensor& corpus_mask = {});

struct NeighborList {
  at::Tensor i;        // [E], int64, ascending; -1 for padding.
  at::Tensor j;        // [E], int64; -1 for padding.
  at::Tensor shifts;   // [E, d], int32.
  at::Tensor vectors;  // [E, d]: x[j] - x[i] + shifts @ cell, differentiable.
  at::Tensor count;    // [], the number of pairs that exist.
};

// All pairs of atoms x [n, d] that are closer than r, with the periodic images of a cell.
TORCH_KNN_API NeighborList neighbor_list(
    const at::Tensor& x, double r, const OptionalTensor& ptr = {}, const OptionalTensor& cell = {},
    const OptionalTensor& pbc = {}, const std::optional<c10::SymInt>& k = {}, bool half = false,
    const std::optional<c10::SymInt>& capacity = {});

}  // namespace torch_knn
