#pragma once

#include <torch_knn/neighbors.h>

#include "support/checks.h"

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
};

struct SearchRequest {
  SearchSide query;
  SearchSide corpus;
  c10::SymInt k;
  Metric metric;
  bool same_group;
  bool largest;
  bool exclude_self;

  // Checks all but the values of the offsets, and returns the shape of the results.
  c10::SymDimVector check() const;
};

using SearchResult = std::tuple<at::Tensor, at::Tensor>;

// Gives a function of a request the signature of _knn_search.
template <SearchResult (*kSearch)(const SearchRequest&)>
SearchResult search_operator(const at::Tensor& query, const at::Tensor& corpus, c10::SymInt k,
                             std::string_view metric, double /*p*/, const OptionalTensor& query_ptr,
                             const OptionalTensor& corpus_ptr, const OptionalTensor& query_mask,
                             const OptionalTensor& corpus_mask, const OptionalTensor& query_group,
                             const OptionalTensor& corpus_group, bool same_group, bool largest,
                             bool exclude_self) {
  check_working_dtype({"query", query}, {"corpus", corpus});
  return kSearch({{SearchSide::kQuery, query, query_ptr, query_mask, query_group},
                  {SearchSide::kCorpus, corpus, corpus_ptr, corpus_mask, corpus_group},
                  std::move(k),
                  parse_metric(metric),
                  same_group,
                  largest,
                  exclude_self});
}

}  // namespace torch_knn
