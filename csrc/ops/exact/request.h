#pragma once

#include "ops/distance/operands.h"
#include "support/batch_layout.h"

namespace torch_knn {

// One input of a search, and what describes its rows.
struct SearchSide {
  struct Names {
    const char* rows;
    const char* ptr;
    const char* mask;
    const char* group;
  };

  static constexpr Names kQuery = {"query", "query_ptr", "query_mask", "query_group"};
  static constexpr Names kCorpus = {"corpus", "corpus_ptr", "corpus_mask", "corpus_group"};
  static constexpr Names kGraph = {"x", "ptr", "mask", "group"};

  Names names;
  at::Tensor rows;
  // Undefined where not given.
  at::Tensor ptr;
  at::Tensor mask;
  at::Tensor group;

  SearchSide(Names names, at::Tensor rows, const OptionalTensor& ptr = {},
             const OptionalTensor& mask = {}, const OptionalTensor& group = {})
      : names(names),
        rows(std::move(rows)),
        ptr(ptr.value_or(at::Tensor())),
        mask(mask.value_or(at::Tensor())),
        group(group.value_or(at::Tensor())) {}

  Named named_rows() const { return {names.rows, rows}; }

  // The rows' own shape must have been checked.
  void check() const;

  // Offsets that kernels can trust. Only on the CPU can they be checked without waiting.
  at::Tensor safe_offsets(const char* name) const;

  // The offsets as they were given, where they could not be checked; otherwise undefined.
  at::Tensor unchecked_offsets() const;

  // The mask or the groups as kernels read them.
  at::Tensor for_each_row(const at::Tensor& labels, at::ScalarType dtype) const;
};

struct SearchRequest {
  SearchSide query;
  SearchSide corpus;
  c10::SymInt k;
  Metric metric = {};
  bool same_group = false;
  bool largest = false;
  bool exclude_self = false;
  std::optional<double> radius = {};
  // For training, with k = 1 and nothing excluded: any row about as near as the nearest will do,
  // and the distances may stay unwritten. The choice still repeats.
  bool is_rough = false;
  // Hosts that only use the indices spare themselves the launch.
  bool marks_failed_queries = true;
  // In place of `radius` while a compiler traces one that changes: a float64 scalar on the CPU.
  OptionalTensor traced_radius = {};

  // Of rows against themselves.
  static SearchRequest of_graph(const SearchSide& side, c10::SymInt k, Metric metric,
                                bool same_group = false, bool include_self = false) {
    return {side, side, std::move(k), metric, same_group, /*largest=*/false, !include_self};
  }

  // Checks all but the values of the offsets, and returns the shape of the results.
  c10::SymDimVector check() const;

  // Of a checked request with offsets.
  BatchLayout ragged_layout() const;

  // Checks, and allocates.
  TensorPair empty_results() const;
};

using SearchResult = TensorPair;

// For other hosts: searches of operands, without the dispatcher and so without derivatives.
SearchResult search_on_device(const SearchRequest& request);
SearchResult search_rows(const at::Tensor& query, const at::Tensor& corpus, int64_t k,
                         Metric metric, bool is_rough = false);

// Checks a request under its own names, converts its rows, and calls _knn_search. It goes by the
// metric's name, so the request's own may be left out.
SearchResult check_and_search(const SearchRequest& request, std::string_view metric, double p);

SearchResult search_sparse_rows(SearchRequest request, std::string_view metric, double p);

inline OptionalTensor if_given(const at::Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

}  // namespace torch_knn
