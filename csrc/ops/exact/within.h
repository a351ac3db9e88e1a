#pragma once

#include "kernels/cuda/core/launch.h"
#include "ops/exact/request.h"

namespace torch_knn {

// The rows within the radius, query after query and nearest first.
struct RowsWithin {
  at::Tensor counts;
  at::Tensor distances;
  at::Tensor indices;
  at::Tensor has_failed;  // By query.
};

// The request has some queries, and no batch dimensions. Its k is not read.
RowsWithin find_within_on_cpu(const SearchRequest& given);

// The rows that may lie within the radius of a run of queries.
struct RadiusShortlists {
  int64_t first_query;
  at::Tensor is_listed;  // By query of the run. The others need another search.
  at::Tensor queries;    // [lines], ascending, within the run.
  at::Tensor indices;    // [lines, 32], padded with -1.
};

// Hands on the shortlists of up to about `most_hits` rows a query, run after run, from tensor
// cores. It hands on none if those do not suit the request, which has no batch dimensions. Waits
// for the device.
void shortlist_within(const SearchRequest& given, int64_t most_hits,
                      c10::function_ref<void(const RadiusShortlists&)> take, cuda::Device device);

}  // namespace torch_knn
