#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/exact/direct.h"

namespace torch_knn::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
// This many tiles of queries go through the corpus together, and share its rows in the cache.
constexpr int64_t kBand = 16;
constexpr int64_t kTasksPerMultiprocessor = 128;
constexpr int64_t kMaxTaskRows = 512;
// With fewer pairs or queries, tiles leave most warps waiting for memory, or measuring padding.
constexpr int64_t kLeastTiledPairs = 1 << 16;
constexpr int64_t kLeastTiledQueries = 3;

// A warp takes a tile of queries through `task_rows` of the corpus.
template <Term kTerm, int kLanes, class T>
__global__ void __launch_bounds__(kThreads, std::is_same_v<T, float> ? 3 : 2)
    rank_tiles(const __grid_constant__ Search<T> search, const RankMatrix<T> matrix,
               int64_t task_rows) {
  constexpr int kQueries = kDirectQueries<T>;
  __shared__ TypedRow<T> tiles[kWarps][kQueries];
  TypedRow<T>* queries = tiles[threadIdx.x / kWarp];
  const int64_t columns = search.items.corpus.max_size;
  const int64_t runs = ceil_div(columns, task_rows);
  const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
  const bool has_rules = search.query_labels.mask || search.corpus_labels.mask ||
                         search.query_labels.groups || search.exclude_self || search.same_group;

  for (int64_t task = warp_in_grid(); task < matrix.tiles.size * runs; task += warps_in_grid()) {
    const int64_t band_first = task / (kBand * runs) * kBand;
    const int64_t height = min(kBand, matrix.tiles.size - band_first);
    const int64_t in_band = task - band_first * runs;
    const BlockPlace place =
        search.items.output.locate(matrix.tiles.begin + band_first + in_band % height, kQueries);
    const Item item = search.items[place.part];
    const int count = min(int64_t{kQueries}, item.output.size - place.offset);
    __syncwarp();
    if (lane_id() < kQueries) {
      queries[lane_id()] =
          search.query[item.query_begin + place.offset + min(lane_id(), count - 1)];
    }
    __syncwarp();

    T* ranks = matrix.ranks + (item.output.begin + place.offset - matrix.rows.begin) * columns;
    const int64_t begin = in_band / height * task_rows;
    for (int64_t first = begin; first < min(columns, begin + task_rows); first += kWarp) {
      const int64_t index = first + lane_id();
      const TypedRow<T> row = search.corpus[item.corpus.begin + min(index, columns - 1)];
      T sums[kQueries];
      sums_of_tile<kTerm, kLanes, /*kPrefetches=*/true>(queries, row, search.query.width, aligned,
                                                        sums);
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        if (q >= count || index >= columns) break;
        const bool is_eligible = !has_rules || search.is_eligible(item, place.offset + q, index);
        ranks[q * columns + index] = is_eligible ? search.rank(sums[q], queries[q], row) : kNaN<T>;
      }
      __syncwarp();
    }
  }
}

// A team of lanes takes a pair.
template <Term kTerm, int kLanes, class T>
__global__ void __launch_bounds__(kThreads)
    rank_pairs(const __grid_constant__ Search<T> search, const RankMatrix<T> matrix) {
  const int64_t columns = search.items.corpus.max_size;
  const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
  for_each_team<kLanes>(matrix.rows.size * columns, [&](int64_t pair, bool writes) {
    const int64_t output_row = matrix.rows.begin + pair / columns;
    const int64_t index = pair % columns;
    const Item item = search.items[search.items.output.part_of(output_row)];
    const TypedRow<T> query = search.query[item.query_row(output_row)];
    const TypedRow<T> row = search.corpus[item.corpus.begin + index];
    const T sum = sum_of_pair<kTerm, kLanes>(query, row, search.query.width, aligned);
    if (!writes) return;
    const bool is_eligible = search.is_eligible(item, output_row - item.output.begin, index);
    matrix.ranks[pair] = is_eligible ? search.rank(sum, query, row) : kNaN<T>;
  });
}

}  // namespace

template <class T>
void launch_rank_matrix(const Search<T>& search, const RankMatrix<T>& matrix, Device device) {
  const int64_t columns = search.items.corpus.max_size;
  const int64_t pairs = matrix.rows.size * columns;
  const int64_t task_rows =
      std::min(kMaxTaskRows, round_up(ceil_div(matrix.tiles.size * columns,
                                               kTasksPerMultiprocessor * device.multiprocessors),
                                      kWarp));
  visit_measure<T>(search.metric, search.query.width, [&](auto term, auto lanes) {
    if (pairs < kLeastTiledPairs || search.items.output.max_size < kLeastTiledQueries) {
      rank_pairs<term.value, lanes.value>
          <<<blocks_for(pairs * lanes, kThreads), kThreads, 0, device.stream>>>(search, matrix);
    } else {
      const int64_t tasks = matrix.tiles.size * ceil_div(columns, task_rows);
      rank_tiles<term.value, lanes.value>
          <<<blocks_for(tasks, kWarps), kThreads, 0, device.stream>>>(search, matrix, task_rows);
    }
  });
}

TORCH_KNN_INSTANTIATE(launch_rank_matrix);

}  // namespace torch_knn::cuda
