#pragma once

// A corpus that stays in host memory while its index is on a GPU.

#include "ops/index/found.h"

namespace torch_knn {

inline bool stays_on_host(const at::Tensor& corpus, const at::Tensor& query) {
  return corpus.is_cpu() && query.is_cuda();
}

// The rows of these ids on the ids' device, and indices into them that stand for the ids.
// Gradients reach the corpus.
TensorPair fetched_rows(const at::Tensor& corpus, const at::Tensor& ids);

struct HostCorpusSearch {
  const IndexQueries& queries;
  at::Tensor corpus;
  std::string_view metric;
  at::Tensor mask;  // Which of its rows a query may find; undefined for all.
  // So many rows for each of some queries, or all that are eligible.
  c10::function_ref<Found(const IndexQueries&, int64_t)> shortlist_for;

  // The ids of the k nearest. A shortlist that seems too short is made longer, until passing the
  // whole corpus through the device moves fewer rows.
  at::Tensor choose(int64_t k, int64_t length, double recall) const;

  at::Tensor choose_exactly(IndexQueries some, int64_t k) const;

 private:
  at::Tensor distances_to(const at::Tensor& rows, const at::Tensor& ids) const;
};

}  // namespace torch_knn
