#pragma once

// An exact search for other hosts, which may leave it to the device which queries need one.

#include "ops/exact/request.h"
#include "support/cuda_context.h"
#include "support/gathered_rows.h"

namespace torch_knn {

// The tensors are checked and contiguous, and `query` is float32. All but it and
// `rows` may be undefined. Queries that are not finite get padding.
struct SubsetSearch {
  at::Tensor query;
  at::Tensor rows;
  at::Tensor row_norms;  // Under cosine, if they are at hand.
  at::Tensor row_mask;
  at::Tensor query_group;
  at::Tensor row_group;
  bool same_group;
  Metric metric;

  SearchResult of_all(int64_t k) const;

  // Writes only the rows of `results` that belong to these queries.
  void of_some(const GatheredRows& queries, const SearchResult& results) const;

 private:
  void run_on_cuda(const GatheredRows& queries, const SearchResult& results,
                   cuda::Device device) const;
};

}  // namespace torch_knn
