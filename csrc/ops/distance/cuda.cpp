#include "kernels/common/distance/centres.h"
#include "kernels/cuda/distance/pairs.h"
#include "kernels/cuda/distance/pairwise.h"
#include "ops/distance/back_ends.h"
#include "support/diagnostics.h"
#include "tuning/exact_paths.h"

namespace torch_knn {
namespace {

cuda::SplitRows allocate_split(const TypedRows<float>& source, int64_t part_size,
                               Scratch& scratch) {
  cuda::SplitRows rows = {source, part_size, source.rows / part_size, nullptr, nullptr};
  const int64_t tiles = rows.parts * rows.tiles_per_part();
  rows.tiles = scratch.take<char>(tiles * rows.steps() * cuda::kStepBytes);
  rows.rows = scratch.take<cuda::SplitRow>(tiles * cuda::kTileRows);
  return rows;
}

void measure_by_products(const Pairs<float>& pairs, float* distances, cuda::Device device) {
  Scratch scratch;
  const int64_t n = pairs.items.output.max_size;
  const bool is_one = pairs.query.is_same(pairs.corpus) && n == pairs.k;
  const cuda::SplitRows rows = allocate_split(pairs.corpus, pairs.k, scratch);
  const cuda::SplitRows queries = is_one ? rows : allocate_split(pairs.query, n, scratch);
  // A part that is broadcast meets several others, so then all share one centre.
  const bool is_broadcast =
      pairs.items.query_parts != nullptr || pairs.items.corpus_parts != nullptr;
  const int64_t centre_count = !pairs.metric.is_spatial() ? 0 : is_broadcast ? 1 : rows.parts;
  const int64_t columns = int64_t{rows.slices()} * cuda::kSliceColumns;
  auto* centres = scratch.take<float>(centre_count * columns);
  if (centre_count > 0) {
    cuda::launch_for(ChooseCentres<float>{pairs.corpus, pairs.items.corpus, columns, centres},
                     centre_count * columns, device);
  }
  cuda::launch_split_rows(rows, centres, centre_count, device);
  if (!is_one) cuda::launch_split_rows(queries, centres, centre_count, device);
  bool* failed = scratch.take<bool>(cuda::PairwiseTiles(pairs).count);
  cuda::launch_split_products(pairs, queries, rows, failed, distances, device);
  cuda::launch_pairwise_differences(pairs, failed, distances, device);
}

}  // namespace

template <class T>
void measure_on_cuda(const Pairs<T>& pairs, T* distances, cuda::Device device) {
  if (pairs.indices) return cuda::launch_pair_distances(pairs, distances, device);
  if constexpr (std::is_same_v<T, float>) {
    if (tuning::uses_products(pairs, gpu_profile(device.index), forced_path())) {
      return measure_by_products(pairs, distances, device);
    }
  }
  if (tuning::uses_tiles(pairs.items.output.max_size, pairs.k, forced_path())) {
    cuda::launch_pairwise_differences(pairs, nullptr, distances, device);
  } else {
    cuda::launch_pair_distances(pairs, distances, device);
  }
}

TORCH_KNN_INSTANTIATE(measure_on_cuda);

}  // namespace torch_knn
