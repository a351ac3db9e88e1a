#pragma once

// The steps around the filter's scans.

#include "kernels/cuda/exact/direct.h"
#include "kernels/cuda/exact/filter/layout.h"

namespace torch_knn::cuda {

inline constexpr int kRerankWarps = 4;

struct FilterWork {
  Search<float> search;
  FallbackList fallback;  // Gets the queries that the filter cannot serve.
  PackedCorpus corpus;
  Chunk chunk;
};

// The scans do not tell a query from its own row, so a graph needs one more pair.
TORCH_KNN_PORTABLE inline int64_t pairs_needed(const Search<float>& search) {
  return search.reachable_k() + (search.exclude_self ? 1 : 0);
}

// Chooses each corpus part's centre, scale and order. Being first, it also empties the fallback.
void launch_choose_quant_params(const FilterWork& work, Device device);

void launch_pack_corpus(const FilterWork& work, Device device);

// Under the inner product, too, the queries must have their inverse norms.
void launch_pack_queries(const FilterWork& work, Device device);

// Turns each query's maxima into its threshold, and empties its list.
void launch_set_thresholds(const FilterWork& work, Device device);

// After a Best scan, writes each query's best row unmeasured, or leaves the query to the fallback.
void launch_accept_best(const FilterWork& work, Device device);

// Measures the listed pairs and writes the results.
void launch_rerank(const FilterWork& work, const SelectorSpace<float>& selectors, Device device);

// For one pair a query, with a thread for each. The second writes the results that a single
// measurement proves, and empties their slots. launch_rerank must follow for the others.
void launch_set_nearest_thresholds(const FilterWork& work, Device device);
void launch_rerank_nearest(const FilterWork& work, Device device);

// Thresholds and reranking again, with a thread block for each query in place of a warp.
void launch_set_thresholds(const FilterWork& work, SelectorBlock<float> block, Device device);
void launch_rerank(const FilterWork& work, SelectorBlock<float> block, Device device);

}  // namespace torch_knn::cuda
