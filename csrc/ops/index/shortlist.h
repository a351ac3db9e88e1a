#pragma once

// Keeps the recall against a corpus, whose rows an index may hold only roughly.

#include "ops/index/found.h"

namespace torch_knn {

// `is_rough` says that even a fresh index only estimates its distances.
template <class Size>
Size default_shortlist(const Size& k, bool is_rough) {
  return is_rough ? 4 * k + 24 : 2 * k + 8;
}

struct CorpusSearch {
  const IndexQueries& queries;
  at::Tensor corpus;  // float32 or narrow, and contiguous.
  std::string_view metric;
  // The corpus's mask for these queries, where it is not the one that was given.
  c10::function_ref<at::Tensor(const GatheredRows&)> mask_for;

  // The ids of the k nearest. Without a shortlist all queries are searched exactly, and with one
  // those for which it is unfinished or seems too short.
  at::Tensor choose(const std::optional<Found>& shortlist, int64_t k, double recall) const;
};

}  // namespace torch_knn
