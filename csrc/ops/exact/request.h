#pragma once

#include <torch_knn/neighbors.h>

#include "ops/distance/operands.h"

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

  SearchSide(Names names, at::Tensor rows, const OptionalTensor& ptr, const OptionalTensor& mask,
             const OptionalTensor& group)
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

  // The mask or the groups as kernels read them.
  at::Tensor for_each_row(const at::Tensor& labels, at::ScalarType dtype) const;
};

struct SearchRequest {
  SearchSide query;
  SearchSide corpus;
  c10::SymInt k;
  Metric metric;
  bool same_group;
  bool largest;
  bool exclude_self;
  std::optional<double> radius;
  // For training, with k = 1 and nothing excluded: any row about as near as the nearest will do,
  // and the distances may stay unwritten. The choice still repeats.
  bool is_rough = false;
  // Hosts that only use the indices spare themselves the launch.
  bool marks_failed_queries = true;
  // In place of `radius` while a compiler traces one that changes: a float64 scalar on the CPU.
  OptionalTensor traced_radius = {};

  // Checks all but the values of the offsets, and returns the shape of the results.
  c10::SymDimVector check() const;
};

using SearchResult = std::tuple<at::Tensor, at::Tensor>;

SearchResult search_cpu(const SearchRequest& request);
SearchResult search_cuda(const SearchRequest& request);

// For other hosts: searches of operands, without the dispatcher and so without derivatives.
SearchResult search_on_device(const SearchRequest& request);
SearchResult search_rows(const at::Tensor& query, const at::Tensor& corpus, int64_t k,
                         Metric metric, bool is_rough = false);

// Checks a request under its own names, converts its rows, and calls _knn_search.
SearchResult check_and_search(const SearchRequest& request, std::string_view metric, double p);

inline OptionalTensor if_given(const at::Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// Nothing while it is traced.
std::optional<double> read_radius(const at::Tensor& traced_radius);

// Gives a function of a request the signature of _knn_search.
template <SearchResult (*kSearch)(const SearchRequest&)>
SearchResult search_operator(const at::Tensor& query, const at::Tensor& corpus, c10::SymInt k,
                             std::string_view metric, double p, const OptionalTensor& query_ptr,
                             const OptionalTensor& corpus_ptr, const OptionalTensor& query_mask,
                             const OptionalTensor& corpus_mask, const OptionalTensor& query_group,
                             const OptionalTensor& corpus_group, bool same_group, bool largest,
                             bool exclude_self, std::optional<double> radius,
                             const OptionalTensor& traced_radius) {
  return kSearch({{SearchSide::kQuery, query, query_ptr, query_mask, query_group},
                  {SearchSide::kCorpus, corpus, corpus_ptr, corpus_mask, corpus_group},
                  std::move(k),
                  check_operands({"query", query}, {"corpus", corpus}, metric, p),
                  same_group,
                  largest,
                  exclude_self,
                  traced_radius ? read_radius(*traced_radius) : radius});
}

}  // namespace torch_knn
