#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/exact/matrix_task.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;

constexpr int64_t kTasksPerMultiprocessor = 128;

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
  const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
  const int64_t tasks = MatrixTask<T>::count(search, matrix, task_rows);
  for (int64_t number = warp_in_grid(); number < tasks; number += warps_in_grid()) {
    const MatrixTask<T> task(search, matrix, task_rows, number);
    const Item& item = task.item;
    __syncwarp();
    if (lane_id() < kQueries) {
      queries[lane_id()] = search.query[item.query_begin + task.queries.begin +
                                        min(int64_t{lane_id()}, task.queries.size - 1)];
    }
    __syncwarp();
    for (int first = 0; first < task.rows.size; first += kWarp) {
      const int64_t index = task.rows.begin + first + lane_id();
      const TypedRow<T> row = search.corpus[item.corpus.begin + min(index, item.corpus.size - 1)];
      T sums[kQueries];
      sums_of_tile<kTerm, kLanes, /*kPrefetches=*/true>(queries, row, search.query.width, aligned,
                                                        sums);
      task.write(search, matrix, 0, index, sums);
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
  const int64_t pairs = matrix.rows.size * search.items.corpus.max_size;
  const int64_t task_rows =
      MatrixTask<T>::run_length(search, matrix, kTasksPerMultiprocessor, device);
  visit_measure<T>(search.metric, search.query.width, [&](auto term, auto lanes) {
    if (pairs < kLeastTiledPairs || search.items.output.max_size < kLeastTiledQueries) {
      rank_pairs<term.value, lanes.value>
          <<<blocks_for(pairs * lanes, kThreads), kThreads, 0, device.stream>>>(search, matrix);
    } else {
      const int64_t tasks = MatrixTask<T>::count(search, matrix, task_rows);
      rank_tiles<term.value, lanes.value>
          <<<blocks_for(tasks, kWarps), kThreads, 0, device.stream>>>(search, matrix, task_rows);
    }
  });
}

TORCH_KNN_INSTANTIATE(launch_rank_matrix);

}  // namespace torch_knn::cuda
