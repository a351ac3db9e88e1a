#include "tuning/point_paths.h"

#include <algorithm>

#include "kernels/cuda/points/points.h"

namespace torch_knn::tuning {
namespace {

// The host cannot read ragged offsets on a GPU. In a large batch, one item may hold nearly all.
int64_t likely_size(const Partition& items) {
  return items.ptr && items.max_size > 1 << 17 ? items.max_size : items.mean_size();
}

}  // namespace

bool atoms_walk_by_lanes(int64_t atoms, SearchPath forced) {
  // A thread does less work for an atom, but few atoms would leave most of the GPU idle.
  return forced == SearchPath::Direct || atoms >= 16384;
}

bool ball_uses_tree(const SearchShape& shape, bool is_cpu, SearchPath forced) {
  if (!supports_tree(shape)) return false;
  if (forced != SearchPath::Auto) return forced == SearchPath::Spatial;
  const int64_t rows =
      is_cpu && shape.is_ragged() ? shape.corpus.max_size : likely_size(shape.corpus);
  const int64_t sharing = shape.queries.total_size() / (shape.is_ragged() ? 1 : shape.corpus.count);
  if (is_cpu) return rows >= 128 && sharing >= 16;
  // A scan's time follows the pairs, but even a few queries wait for all rows to pass.
  const int64_t queries = std::max<int64_t>(shape.queries.total_size(), 1 << 13);
  return rows >= 1024 && sharing >= 256 && queries >= kLargest<int32_t> / rows;
}

int64_t ball_rows_per_hit(int64_t width) { return 8 * width * width; }

bool sampling_uses_buckets(const SamplingShape& shape, bool is_cpu, SearchPath forced) {
  const Partition& items = shape.items;
  if (shape.width > (is_cpu ? kWideSpace : kNarrowSpace) || items.total_size() == 0 ||
      items.total_size() + items.count >= kLargest<int32_t>) {
    return false;
  }
  if (forced != SearchPath::Auto) return forced == SearchPath::Spatial;
  if (is_cpu) return shape.samples >= 32;
  const int64_t held = int64_t{cuda::kMaxSamplingThreads} *
                       (shape.is_double ? cuda::kHeldPoints<double, kNarrowSpace>
                                        : cuda::kHeldPoints<float, kNarrowSpace>);
  // So many samples of a ragged batch suggest a large item, whatever the mean.
  return (items.mean_size() > held && shape.samples >= 256) ||
         (items.ptr && items.max_size > held && shape.samples >= 2048);
}

int sampling_shares(const SamplingShape& shape, int multiprocessors) {
  constexpr int64_t kShareValues = 1 << 14;
  // Below this, a launch for each step costs more than sharing saves.
  constexpr int64_t kLeastShares = 6;
  const int64_t wanted = shape.items.mean_size() * shape.width / kShareValues;
  if (wanted < kLeastShares) return 1;
  return static_cast<int>(std::clamp<int64_t>(2L * multiprocessors / shape.items.count, 1,
                                              std::min<int64_t>(wanted, 1024)));
}

}  // namespace torch_knn::tuning
