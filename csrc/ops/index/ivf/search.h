#pragma once

#include "kernels/common/index/ivf/search.h"
#include "ops/index/found.h"
#include "ops/index/ivf/index.h"

namespace torch_knn::ivf {

// A checked search of an index that has rows.
struct Request {
  const Index& index;
  const Header& header;
  IndexQueries queries;
  int64_t id_limit = kLargest<int64_t>;  // The labels and the corpus have this many entries.
  bool exclude_self = false;             // Query i is id i.
  bool spares_memory = false;  // An exact search then goes by runs of rows, at some cost in time.

  // As kernels take it, without probes. Under cosine it needs the queries' inverse norms.
  ListSearch for_kernels(const Found& found, const at::Tensor& norms) const;
};

// Reads the `n_probe` nearest lists of each query.
Found search_lists(const Request& request, int64_t k, int64_t n_probe);

// Measures the lists that the search names.
void scan(const ListSearch& search, const at::Tensor& like);

// The scratch that a scan and its probes take for each query.
int64_t bytes_per_query(const ListSearch& search, const at::Tensor& like);

// Each back end's part of those two.
void scan_on_cpu(const ListSearch& search);
void scan_on_cuda(const ListSearch& search);
int64_t cuda_bytes_per_query(const ListSearch& search);

}  // namespace torch_knn::ivf
