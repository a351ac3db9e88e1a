#pragma once

// The steps around the filter's scans.

#include "kernels/cuda/exact/direct.h"
#include "kernels/cuda/exact/filter/scan.h"
#include "kernels/cuda/select/bands.h"

namespace torch_knn::cuda {

inline constexpr int kRerankWarps = 4;

template <class T>
struct FilterWork {
  Search<T> search;
  FallbackList fallback;
  RetryList retry;  // Gets the queries that this round cannot serve, or else the fallback does.
  Pilot pilot;
  Scope scope;
  PackedCorpus corpus;
  Chunk chunk;
};

// The scans do not tell a query from its own row, so a graph needs one more pair.
template <class T>
TORCH_KNN_PORTABLE int64_t pairs_needed(const Search<T>& search) {
  return search.reachable_k() + (search.exclude_self ? 1 : 0);
}

// A rerank may measure this many pairs for a query, and more in a large corpus.
TORCH_KNN_PORTABLE constexpr int64_t least_pair_budget(int64_t k) { return 8 * k + 256; }

// Memory that a search's first kernel sets to zero.
struct Counters {
  int64_t* values;
  int64_t count;
};

// Chooses each part's centre, scale and order.
template <class T>
void launch_choose_quant_params(const FilterWork<T>& work, Counters counters, Device device);

// A round with a pilot packs the tiles of each phase in turn, and none once the pilot has failed.
template <class T>
void launch_pack_corpus(const FilterWork<T>& work, Span tiles, Device device);

// Under the inner product, too, fp16 needs the queries' inverse norms. A few more blocks plan the
// scans meanwhile.
template <class T>
void launch_pack_queries(const FilterWork<T>& work, const SegmentPlan& plan, Device device);

// Turns each query's maxima into its threshold, and empties its list.
template <class T>
void launch_set_thresholds(const FilterWork<T>& work, Device device);

// After a Best scan, writes each query's best row unmeasured, or leaves the query to the fallback.
void launch_accept_best(const FilterWork<float>& work, Device device);

// Between two collecting scans, a rerank only raises the thresholds and thins the lists.
struct Tightening {
  int most_hits = 0;        // A query with more left is handed on. 0 for the last rerank.
  int most_listed = 0;      // So is one with more than this before.
  int most_pilot_hits = 0;  // In the pilot, a query with more left counts as failed. Otherwise 0.
};

// Measures the listed pairs and writes the results.
template <class T>
void launch_rerank(const FilterWork<T>& work, const SelectorSpace<T>& selectors,
                   Tightening tightening, Device device);

// For one pair a query in fp16, with a thread for each. The second writes the results that a single
// measurement proves, and empties their slots. launch_rerank must follow for the others.
void launch_set_nearest_thresholds(const FilterWork<float>& work, Device device);
void launch_rerank_nearest(const FilterWork<float>& work, Device device);

// With a k above kMaxBlockK, each thread block keeps the pairs that it measures, and sorts them in
// bands.
template <class T>
struct MeasuredPairs {
  int64_t blocks = 0;  // 0 for a smaller k.
  int64_t capacity = 0;
  Candidate<T>* lists = nullptr;  // [block][capacity]
  Bands<T> bands = {};
};

// Thresholds and reranking again, with a thread block for each query in place of a warp.
template <class T>
void launch_set_thresholds_by_blocks(const FilterWork<T>& work, int threads, Device device);
template <class T>
void launch_rerank_by_blocks(const FilterWork<T>& work, SelectorBlock<T> block,
                             const MeasuredPairs<T>& measured, Device device);

}  // namespace torch_knn::cuda
