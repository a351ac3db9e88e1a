#pragma once

#include "kernels/common/graph/join.h"
#include "ops/graph/approximate.h"
#include "support/parallel_for.h"

namespace torch_knn::graph {

// The rows in which Euclidean distance gives a metric's order: under cosine, unit vectors.
at::Tensor compared_rows(const at::Tensor& rows, Metric metric);

// Each row's nearest others so far, and the joins that improve them.
class NeighborLists {
 public:
  // `length` is at least 1, and less than the rows.
  NeighborLists(const GraphProblem& problem, int64_t length);

  const at::Tensor& rows() const { return rows_; }

  Lists lists() const;

  // Room for one group a row.
  Group* groups() const { return groups_.data(); }

  // Joins the first `count` of groups().
  void join(int64_t count) const;

  // Joins the leaves of new trees, and returns the first one's order of the rows.
  at::Tensor join_forest(int64_t n_trees, int64_t leaf_size, uint64_t key) const;

  // The first k, or all, as [rows, k] indices.
  at::Tensor indices(int64_t k) const;

 private:
  // Returns their orders.
  at::Tensor join_trees(const at::Tensor& members, int64_t leaf_size, uint64_t key) const;

  at::Tensor rows_;
  at::Tensor is_zero_;
  at::Tensor keys_;
  Buffer<Group> groups_;
};

}  // namespace torch_knn::graph
