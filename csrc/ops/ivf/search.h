#pragma once

#include "kernels/common/ivf/search.h"
#include "ops/ivf/index.h"

namespace torch_knn::ivf {

// Who takes part in a search. Tensors are undefined where not given.
struct Eligibility {
  at::Tensor id_mask;
  at::Tensor query_group;
  at::Tensor id_group;
  bool same_group = false;
  int64_t id_limit = kLargest<int64_t>;
  bool exclude_self = false;  // Query i is id i.
};

// Distances, ids and slots, each [..., n, k].
using Found = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

int64_t default_probes(const Index& index, int64_t k);

// For checked arguments, and a float32 query.
Found search_lists(const Index& index, const at::Tensor& query, int64_t k, int64_t n_probe,
                   const Eligibility& eligibility);

// Each back end's part, once the probes are chosen.
void scan_on_cpu(const ListSearch& search);
void scan_on_cuda(const ListSearch& search);

// The scratch that scan_on_cuda needs for each query.
int64_t cuda_bytes_per_query(const ListSearch& search);

}  // namespace torch_knn::ivf
