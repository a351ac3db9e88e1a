#pragma once

#include "ops/index/found.h"
#include "ops/index/graph/index.h"

namespace torch_knn::graph {

// BeamSearch explains these.
struct WalkSettings {
  int64_t beam_width = 0;
  int64_t widest_beam = 0;
  float trusted_share = 0.75F;
  bool gives_up = false;
  float usual_distance = kInfinity<float>;
  float near_distance = -kInfinity<float>;
  int64_t near_width = 0;
  const int64_t* absent_rows = nullptr;
};

// For an index that has rows, and a checked layout. Queries that are not finite get padding.
Found walk(const Index& index, const IndexQueries& queries, int64_t k,
           const WalkSettings& settings);

// With the beam that a caller asked for.
Found walk_with_beam(const Index& index, const IndexQueries& queries, int64_t k, int64_t width);

// The rest keep a recall. They need an index of the current format that has rows.

// Over the index's own rows.
SubsetSearch exact_search(const Index& index, const IndexQueries& queries);

Found search_for_recall(const Index& index, const IndexQueries& queries, int64_t k, double recall);

// The k nearest rows of a contiguous float32 corpus.
at::Tensor choose_in_corpus(const Index& index, const IndexQueries& queries,
                            const at::Tensor& corpus, std::string_view metric, int64_t k,
                            double recall);

}  // namespace torch_knn::graph
