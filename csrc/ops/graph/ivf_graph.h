#pragma once

#include "ops/graph/approximate.h"
#include "ops/index/ivf/index.h"

namespace torch_knn {

// The exact graph's rows with these numbers.
Neighbors exact_neighbors(const GraphProblem& problem, const at::Tensor& numbers);

// An index of a graph's rows, searched with those rows.
class IvfGraph {
 public:
  explicit IvfGraph(const GraphProblem& problem);

  int64_t default_probes() const;

  // The size of a row's own list, on average.
  double own_list_size() const;

  // The rows with these numbers.
  Neighbors part(const at::Tensor& numbers, int64_t n_probe) const;

  // Rows whose lists hold too few neighbours are searched exactly.
  SearchResult whole(int64_t n_probe) const;

 private:
  Neighbors search(const at::Tensor& numbers, int64_t k, int64_t n_probe) const;

  const GraphProblem& problem_;
  ivf::Header header_;
  ivf::Index index_;
};

}  // namespace torch_knn
