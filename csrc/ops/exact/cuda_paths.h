#pragma once

// The hosts of the paths that a search can take on CUDA.

#include "kernels/cuda/exact/direct.h"
#include "kernels/cuda/exact/filter/steps.h"
#include "support/cuda_context.h"
#include "support/gathered_rows.h"
#include "tuning/exact_paths.h"

namespace torch_knn {

// A list for the direct search, and `spare` further counters. A kernel must set them all to zero.
struct Fallback {
  Scratch scratch;
  cuda::FallbackList list = {};
  cuda::Counters counters = {};
  int64_t* spare_counters = nullptr;

  template <class T>
  explicit Fallback(const Search<T>& search, int64_t spare = 0)
      : items_(search.items.output.count) {
    const Partition& queries = search.items.output;
    counters.count = 1 + items_ + spare;
    scratch.take_together([&](Pieces& pieces) {
      counters.values = pieces.take<int64_t>(counters.count);
      list.tiles = pieces.take<BlockPlace>(queries.block_count(cuda::kDirectQueries<T>));
      list.query_offsets = pieces.take<int64_t>(queries.total_size());
    });
    list.tile_count = reinterpret_cast<cuda::FallbackList::Count*>(counters.values);
    list.item_sizes = list.tile_count + 1;
    spare_counters = counters.values + 1 + items_;
  }

  // Waits for the device.
  int64_t read_size() const {
    return view_of(list.item_sizes, {items_}, at::kLong).sum().item<int64_t>();
  }

 private:
  int64_t items_;
};

struct FilterRecord {
  int64_t redone_queries = 0;
  double skipped_share = 0;
  bool gave_up_int8 = false;
};

// Selects as it goes. With a `fallback` that is not null, it takes only those queries.
template <class T>
void run_direct(const Search<T>& search, const cuda::FallbackList& fallback, cuda::Device device);

// For a dense batch. Stores the distances of a run of queries, and then selects from them.
template <class T>
void run_matrix(const Search<T>& search, cuda::Device device);

// For a dense batch of few queries, and k up to a warpful. Warps share out the corpus.
template <class T>
void run_stream(const Search<T>& search);

// For k = 1. A further pass selects among the results of the splits.
void run_nearest(const Search<float>& search, int64_t splits);

// For one item. The matrix search, of only the pairs that tensor cores do not rule out.
void run_pruned(const Search<float>& search, bool uses_wgmma, cuda::Device device);

// For one item of few queries. Under cosine, the rows need no norms yet.
void run_fused(const Search<float>& search, cuda::Device device);

// The corpus rows of one item that its mask leaves. The list is empty if `queries` is.
GatheredRows list_unmasked(const at::Tensor& like, const bool* mask, int64_t count,
                           RowList queries = {});

// Searches through the tensor-core filter. A scope with lists must have a single item. Returns what
// happened if searches are being recorded.
template <class T>
FilterRecord run_filter(const Search<T>& search, const cuda::Scope& scope,
                        const tuning::FilterRounds& rounds, cuda::Device device);

}  // namespace torch_knn
