#pragma once

#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/exact/direct.h"

namespace torch_knn::cuda {

// A tile of queries against a run of the corpus.
template <class T>
struct MatrixTask {
  Item item;
  Span queries;  // Both count within the item.
  Span rows;

  // The rows of a run, so that a multiprocessor gets about `tasks`.
  static int64_t run_length(const Search<T>& search, const RankMatrix<T>& matrix, int64_t tasks,
                            Device device) {
    constexpr int64_t kMaxRows = 512;
    const int64_t rows = matrix.tiles.size * search.items.corpus.max_size;
    return std::min(kMaxRows, round_up(ceil_div(rows, tasks * device.multiprocessors), kWarp));
  }

  __host__ __device__ static int64_t count(const Search<T>& search, const RankMatrix<T>& matrix,
                                           int64_t run) {
    return matrix.tiles.size * ceil_div(search.items.corpus.max_size, run);
  }

  MatrixTask() = default;

  __device__ MatrixTask(const Search<T>& search, const RankMatrix<T>& matrix, int64_t run,
                        int64_t task) {
    // This many tiles of queries go through the corpus together, and share its rows in the cache.
    constexpr int64_t kBand = 16;
    const int64_t runs = ceil_div(search.items.corpus.max_size, run);
    const int64_t band_first = task / (kBand * runs) * kBand;
    const int64_t height = min(kBand, matrix.tiles.size - band_first);
    const int64_t in_band = task - band_first * runs;
    const BlockPlace place = search.items.output.locate(
        matrix.tiles.begin + band_first + in_band % height, matrix.tile_queries);
    item = search.items[place.part];
    queries = {place.offset, min(matrix.tile_queries, item.output.size - place.offset)};
    rows = {in_band / height * run, min(run, item.corpus.size - in_band / height * run)};
  }

  // A lane brings the sums of its row, from this one of the task's queries on.
  template <int kCount>
  __device__ __forceinline__ void write(const Search<T>& search, const RankMatrix<T>& matrix,
                                        int first_query, int64_t index,
                                        const T (&sums)[kCount]) const {
    if (index >= item.corpus.size) return;
    const bool has_rules = search.query_labels.mask || search.corpus_labels.mask ||
                           search.query_labels.groups || search.exclude_self || search.same_group;
    const int64_t first = queries.begin + first_query;
    const TypedRow<T> row = search.corpus[item.corpus.begin + index];
    T* ranks =
        matrix.ranks + (item.output.begin + first - matrix.rows.begin) * item.corpus.size + index;
#pragma unroll
    for (int q = 0; q < kCount; ++q) {
      if (first_query + q >= queries.size) break;
      const bool is_eligible = !has_rules || search.is_eligible(item, first + q, index);
      ranks[q * item.corpus.size] =
          is_eligible ? search.rank(sums[q], search.query[item.query_begin + first + q], row)
                      : kNaN<T>;
    }
  }
};

}  // namespace torch_knn::cuda
