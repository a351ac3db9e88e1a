#pragma once

// Approximate graphs of batches, with their masks and groups. Each method sees one item at a time.

#include "ops/exact/request.h"

namespace torch_knn {

// The rows of one item that take part.
struct GraphProblem {
  at::Tensor given;   // Finite, and at least two.
  at::Tensor rows;    // What the methods choose among: contiguous float32.
  at::Tensor groups;  // May be undefined.
  int64_t k;          // At least 1.
  std::string_view metric;
  bool same_group;
  bool include_self;
  int64_t seed;
};

struct GraphOptions {
  at::Tensor init;  // May be undefined.
  std::optional<int64_t> n_trees;
  int64_t leaf_size = 64;
  std::optional<int64_t> max_iter;
  double tolerance = 1e-3;
};

bool has_approximate_graph(std::string_view metric);

// These two know nothing of groups and self. They return up to k indices a row, in about their
// order.
at::Tensor forest_neighbors(const GraphProblem& problem, const GraphOptions& options);
at::Tensor descent_neighbors(const GraphProblem& problem, const GraphOptions& options,
                             int64_t length);

// The length of the lists that NN-descent keeps, for k neighbours.
int64_t descent_length(int64_t k);

// The first k of some neighbours, and of self if that is wanted, by their true distances.
SearchResult measure_neighbors(const at::Tensor& indices, const GraphProblem& problem);

// Whether the exact search is quicker than anything else could be.
bool prefers_exact(const at::Tensor& x, int64_t rows);

// Empty where the exact search is the quickest way to the wanted recall.
std::optional<SearchResult> auto_graph(const GraphProblem& problem);

// Checks a request under its own names, converts its rows, and calls _approximate_graph.
SearchResult check_and_approximate(const SearchRequest& request, std::string_view metric,
                                   std::string_view method, c10::SymInt seed,
                                   const GraphOptions& options = {});

}  // namespace torch_knn
