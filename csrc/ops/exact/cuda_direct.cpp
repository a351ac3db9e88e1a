#include <algorithm>

#include "kernels/cuda/exact/direct.h"
#include "kernels/cuda/exact/nearest/nearest.h"
#include "ops/exact/cuda_paths.h"
#include "ops/select/cuda_select.h"
#include "support/cuda_context.h"
#include "tuning/workspace.h"

namespace torch_knn {
namespace {

// For each of the direct search's two kinds of scratch.
constexpr int64_t kDirectBytes = tuning::workspace_share(1, 2);
// One warp merges this many partial results at most.
constexpr int64_t kMaxPartials = 1 << 15;
constexpr int64_t kMinSplitRows = 256;

}  // namespace

template <class T>
void run_direct(const Search<T>& search, const cuda::FallbackList& fallback, cuda::Device device) {
  constexpr int64_t kBlockSelectors = int64_t{cuda::kDirectWarps} * cuda::kDirectQueries<T>;
  cuda::SelectorSpace<T> selectors(search);
  const int64_t k = selectors.k;
  const int64_t tiles = search.items.output.block_count(cuda::kDirectQueries<T>);
  int64_t blocks = int64_t{device.multiprocessors} * cuda::kDirectBlocksPerMultiprocessor;
  const bool in_shared = selectors.fits_shared(kBlockSelectors);
  if (!in_shared) {
    blocks = std::clamp<int64_t>(kDirectBytes / selectors.bytes(kBlockSelectors), 1, blocks);
  }

  const int64_t task_partials = k * cuda::kDirectQueries<T>;
  const int64_t rows = search.items.corpus.max_size;
  int64_t splits =
      std::max<int64_t>(1, std::min(kMaxPartials / k, rows / std::max(kMinSplitRows, 4 * k)));
  const int64_t split_tasks =
      std::min({2 * blocks * cuda::kDirectWarps, tiles * splits,
                kDirectBytes / (task_partials * int64_t{sizeof(Candidate<T>)})});
  if (!fallback.tiles && split_tasks < 2 * tiles) splits = 1;
  blocks = std::min(blocks, ceil_div(tiles * splits, cuda::kDirectWarps));

  Scratch scratch;
  if (!in_shared) {
    selectors.scratch = scratch.take<Candidate<T>>(blocks * kBlockSelectors * selectors.capacity);
  }
  auto* partials = splits > 1 ? scratch.take<Candidate<T>>(split_tasks * task_partials) : nullptr;
  cuda::launch_direct_search<T>(
      search, {selectors, blocks, splits, split_tasks, partials, fallback}, device);
}

template <class T>
void run_matrix(const Search<T>& search, cuda::Device device) {
  constexpr int64_t kQueries = cuda::kDirectQueries<T>;
  const Partition& outputs = search.items.output;
  const int64_t columns = search.items.corpus.max_size;
  const int64_t total = outputs.block_count(kQueries);
  const int64_t tile_values = std::min(kQueries, outputs.max_size) * columns;
  const int64_t step =
      std::clamp<int64_t>(tuning::kMatrixBytes / int64_t{sizeof(T)} / tile_values, 1, total);
  const auto first_row_of = [&](int64_t tile) {
    const BlockPlace place = outputs.locate(tile, kQueries);
    return place.part * outputs.max_size + place.offset;
  };
  Scratch scratch;
  T* ranks = scratch.take<T>(step * tile_values);
  for (int64_t first = 0; first < total; first += step) {
    const Span tiles = {first, std::min(step, total - first)};
    const Span rows = {first_row_of(first), first_row_of(first + tiles.size) - first_row_of(first)};
    cuda::launch_rank_matrix<T>(search, {tiles, rows, ranks}, device);
    select_on_cuda<T>({ranks, columns, nullptr, 0, false}, rows.size,
                      search.output().from_row(rows.begin));
  }
}

template <class T>
void run_stream(const Search<T>& search) {
  const auto measure = [&](const cuda::SelectPass<T>& pass, cuda::Device device) {
    cuda::launch_stream_search(search, pass, device);
  };
  select_by_warps<T>(measure, search.items.output.total_size(), search.items.corpus.max_size,
                     search.query.width, search.output());
}

void run_nearest(const Search<float>& search, int64_t splits) {
  const auto scan = [&](const cuda::SelectPass<float>& pass, cuda::Device device) {
    cuda::launch_nearest_search(search, pass, device);
  };
  select_in_splits<float>(scan, search.items.output.total_size(), search.items.corpus.max_size,
                          splits, search.output());
}

TORCH_KNN_INSTANTIATE(run_stream);
TORCH_KNN_INSTANTIATE(run_direct);
TORCH_KNN_INSTANTIATE(run_matrix);

}  // namespace torch_knn
