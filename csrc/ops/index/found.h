#pragma once

// The inputs and results of an index's search as kernels take them, with one row for each query.

#include "kernels/common/index/results.h"
#include "ops/exact/subset.h"

namespace torch_knn {

// A search's arguments that say which rows a query may find. The corpus's have an entry for each
// id.
struct IndexLabels {
  const OptionalTensor& mask;
  const OptionalTensor& query_group;
  const OptionalTensor& corpus_group;
  bool same_group;
};

// Contiguous, and undefined where not given.
struct IndexQueries {
  at::Tensor rows;
  at::Tensor id_mask = {};
  at::Tensor query_group = {};
  at::Tensor id_group = {};
  bool same_group = false;

  // For checked arguments.
  static IndexQueries flattened(const at::Tensor& query, const IndexLabels& labels);

  int64_t size() const { return rows.size(0); }

  bool has_labels() const { return id_mask.defined() || query_group.defined(); }

  // Some of them.
  IndexQueries subset(const at::Tensor& numbers) const;

  // Among `corpus`, whose row i has id `first_id` + i.
  SubsetSearch against(const at::Tensor& corpus, Metric metric, int64_t first_id = 0) const;
};

struct Found {
  at::Tensor distances;
  at::Tensor ids;
  at::Tensor places;  // Where the index stores those rows.

  // Uninitialised.
  static Found allocate(const IndexQueries& queries, int64_t k);

  // For an index without rows.
  static Found nothing(const IndexQueries& queries, int64_t k);

  IndexResults results() const;

  // Takes in the distances and places that a search found among the places from `offset` on.
  void merge(const SearchResult& later, int64_t offset, const GatheredRows& queries = {}) const;

  // With the batch shape of `query`.
  Found shaped_like(const at::Tensor& query) const;

  // Gives NaN distances to the queries that are not finite.
  void mark_failed(const IndexQueries& queries) const;

  // Does that too, and lists the queries that a search gave up.
  GatheredRows unfinished(const IndexQueries& queries) const;
};

}  // namespace torch_knn
