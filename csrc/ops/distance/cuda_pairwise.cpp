#include "ops/distance/cuda_pairwise.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "kernels/cuda/distance/pair_distance.h"
#include "kernels/cuda/distance/pairwise.h"
#include "support/batch_layout.h"
#include "support/cuda_context.h"
#include "support/search_path.h"
#include "tuning/pairwise_path.h"

namespace torch_knn {
namespace {

// With fewer rows on a side, or pairs in an item, most of a tile would be padding.
constexpr int64_t kLeastTiledSide = 8;
constexpr int64_t kLeastTiledPairs = 512;
constexpr int64_t kGradientBlocksPerMultiprocessor = 8;
constexpr int64_t kLeastRowsPerSplit = 128;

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
  auto* centres = scratch.take<float>(centre_count * rows.slices() * cuda::kSliceColumns);
  if (centre_count > 0) cuda::launch_choose_centres(rows, centre_count, centres, device);
  cuda::launch_split_rows(rows, centres, centre_count, device);
  if (!is_one) cuda::launch_split_rows(queries, centres, centre_count, device);
  bool* failed = scratch.take<bool>(cuda::PairwiseTiles(pairs).count);
  cuda::launch_split_products(pairs, queries, rows, failed, distances, device);
  cuda::launch_pairwise_differences(pairs, failed, distances, device);
}

}  // namespace

template <class T>
void measure_pairwise(const Pairs<T>& pairs, T* distances) {
  const cuda::Device device = current_device();
  const int64_t n = pairs.items.output.max_size;
  if constexpr (std::is_same_v<T, float>) {
    if (tuning::uses_products(pairs, gpu_profile(device.index), forced_path())) {
      measure_by_products(pairs, distances, device);
      return;
    }
  }
  const bool is_thin = std::min(n, pairs.k) < kLeastTiledSide || n * pairs.k < kLeastTiledPairs;
  if (is_thin && forced_path() != SearchPath::Direct) {
    cuda::launch_pair_distances(pairs, distances, device);
  } else {
    cuda::launch_pairwise_differences(pairs, nullptr, distances, device);
  }
}

template <class T>
void differentiate_pairwise(const PairGradients<T>& work, c10::TensorOptions options) {
  const cuda::Device device = current_device();
  const Items& items = work.pairs.items;
  for (const Side side : {Side::Query, Side::Corpus}) {
    if (!work.gradient(side)) continue;
    const bool is_query = side == Side::Query;
    const TypedRows<T>& own = is_query ? work.pairs.query : work.pairs.corpus;
    const int64_t part_size = is_query ? items.output.max_size : work.pairs.k;
    const int64_t parts = own.rows / part_size;
    at::Tensor items_by_part;
    if (const int64_t* table = is_query ? items.query_parts : items.corpus_parts) {
      items_by_part =
          at::from_blob(const_cast<int64_t*>(table), {items.output.count}, options.dtype(at::kLong))
              .argsort(/*stable=*/true, 0, false);  // NOLINT(*-const-cast)
    }
    const int64_t wanted = kGradientBlocksPerMultiprocessor * device.multiprocessors /
                           cuda::gradient_blocks(parts, part_size, own.width);
    const int64_t splits =
        std::max<int64_t>(1, std::min(wanted, work.pairs.count() / own.rows / kLeastRowsPerSplit));
    const at::Tensor partials = at::empty({splits, own.rows * own.width}, options);
    cuda::launch_pairwise_gradient<T>({work, side, parts, data_or_null<int64_t>(items_by_part),
                                       splits, partials.mutable_data_ptr<T>()},
                                      device);
    at::from_blob(work.gradient(side), {partials.size(1)}, options)
        .add_(splits == 1 ? partials[0] : partials.sum(0));
  }
}

template void measure_pairwise(const Pairs<float>&, float*);
template void measure_pairwise(const Pairs<double>&, double*);
template void differentiate_pairwise(const PairGradients<float>&, c10::TensorOptions);
template void differentiate_pairwise(const PairGradients<double>&, c10::TensorOptions);

}  // namespace torch_knn
