#include "kernels/cuda/distance/staged_tile.cuh"
#include "kernels/cuda/exact/matrix_task.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = kDirectWarps * kWarp;
constexpr int64_t kTasksPerMultiprocessor = 48;

// A block takes a task.
template <Term kTerm, bool kIsPlain, class T>
__global__ void __launch_bounds__(kThreads, std::is_same_v<T, float> ? 3 : 2)
    rank_staged(const __grid_constant__ Search<T> search, const RankMatrix<T> matrix,
                int64_t task_rows) {
  // It would take registers that the tile needs.
  __shared__ MatrixTask<T> task;
  if (threadIdx.x == 0) task = MatrixTask<T>(search, matrix, task_rows, blockIdx.x);
  __syncthreads();
  StagedTile<kTerm, kDirectWarps, kDirectQueries<T>, kIsPlain, T> tile(
      search.query, {task.item.query_begin + task.queries.begin, task.queries.size}, search.corpus,
      {task.item.corpus.begin + task.rows.begin, task.rows.size});
#pragma unroll 1
  for (int first = 0; first < task.rows.size; first += kWarp) {
    T sums[kDirectQueries<T>];
    tile.sum(sums);
    task.write(search, matrix, threadIdx.x / kWarp * kDirectQueries<T>,
               task.rows.begin + first + lane_id(), sums);
    __syncwarp();
  }
}

}  // namespace

template <class T>
void launch_staged_matrix(const Search<T>& search, const RankMatrix<T>& matrix, Device device) {
  const int64_t task_rows =
      MatrixTask<T>::run_length(search, matrix, kTasksPerMultiprocessor, device);
  const bool is_plain = is_aligned(search.query) && is_aligned(search.corpus) &&
                        search.query.stored == Stored::Working &&
                        search.corpus.stored == Stored::Working;
  visit_term<T>(search.metric, [&](auto term) {
    visit_either(is_plain, [&](auto plain) {
      rank_staged<term.value, plain.value>
          <<<MatrixTask<T>::count(search, matrix, task_rows), kThreads, 0, device.stream>>>(
              search, matrix, task_rows);
    });
  });
}

TORCH_KNN_INSTANTIATE(launch_staged_matrix);

}  // namespace torch_knn::cuda
