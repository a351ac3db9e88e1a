#pragma once

// Approximate graphs of batches, with their masks and groups. Each method sees one item at a time.

#include "ops/knn/request.h"

namespace torch_knn {

// The rows of one item that take part.
struct GraphProblem {
  at::Tensor rows;    // Finite, contiguous, float32 and at least one.
  at::Tensor groups;  // May be undefined.
  int64_t k;
  std::string_view metric;
  bool same_group;
  bool include_self;
  int64_t seed;
};

void check_graph_metric(std::string_view metric);

SearchResult ivf_graph(const GraphProblem& problem);

// _approximate_graph.
SearchResult call_approximate_graph(const at::Tensor& x, c10::SymInt k, std::string_view metric,
                                    const OptionalTensor& ptr, const OptionalTensor& mask,
                                    const OptionalTensor& group, bool same_group, bool include_self,
                                    std::string_view method, c10::SymInt seed);

}  // namespace torch_knn
