#pragma once

#include "kernels/cuda/exact/direct.h"
#include "kernels/cuda/exact/filter/layout.h"
#include "kernels/cuda/select/block_selector.h"
#include "kernels/cuda/select/selector_space.h"

namespace torch_knn::cuda {

inline constexpr int kRerankWarps = 4;

// The scans do not tell a query from its own row, so a graph needs one more pair.
TORCH_KNN_PORTABLE inline int64_t pairs_needed(const Search<float>& search) {
  return search.reachable_k() + (search.exclude_self ? 1 : 0);
}

// Turns each query's maxima into its threshold, and empties its list.
void launch_set_thresholds(const Search<float>& search, const PackedCorpus& corpus,
                           const Chunk& chunk, Device device);

// After a Best scan, writes each query's best row unmeasured, or leaves the query to `fallback`.
void launch_accept_best(const Search<float>& search, const PackedCorpus& corpus, const Chunk& chunk,
                        const FallbackList& fallback, Device device);

// Measures the listed pairs and writes the results. Queries that it cannot serve go to `fallback`.
void launch_rerank(const Search<float>& search, const PackedCorpus& corpus, const Chunk& chunk,
                   const SelectorSpace<float>& selectors, const FallbackList& fallback,
                   Device device);

// For one pair a query, with a thread for each. The second writes the results that a single
// measurement proves, and empties their slots. launch_rerank must follow for the others.

void launch_set_nearest_thresholds(const Search<float>& search, const PackedCorpus& corpus,
                                   const Chunk& chunk, Device device);

void launch_rerank_nearest(const Search<float>& search, const PackedCorpus& corpus,
                           const Chunk& chunk, Device device);

// Thresholds and reranking again, with a thread block for each query in place of a warp.

void launch_set_thresholds(const Search<float>& search, const PackedCorpus& corpus,
                           const Chunk& chunk, SelectorBlock<float> block, Device device);

void launch_rerank(const Search<float>& search, const PackedCorpus& corpus, const Chunk& chunk,
                   SelectorBlock<float> block, const FallbackList& fallback, Device device);

}  // namespace torch_knn::cuda
