#pragma once

// Searches that keep a recall. They need an index of the current format that has rows.

#include "ops/index/graph/walk.h"

namespace torch_knn::graph {

// Over the index's own rows.
SubsetSearch exact_search(const Index& index, const IndexQueries& queries);

Found search_for_recall(const Index& index, const IndexQueries& queries, int64_t k, double recall);

// The k nearest rows of a contiguous float32 corpus.
at::Tensor choose_in_corpus(const Index& index, const IndexQueries& queries,
                            const at::Tensor& corpus, std::string_view metric, int64_t k,
                            double recall);

}  // namespace torch_knn::graph
