#include <algorithm>

#include "kernels/cuda/distance/pairwise.h"
#include "tuning/exact_paths.h"
#include "tuning/workspace.h"

namespace torch_knn::tuning {
namespace {

// With fewer rows on a side, or pairs in an item, most of a tile would be padding.
constexpr int64_t kLeastTiledSide = 8;
constexpr int64_t kLeastTiledPairs = 512;
// With fewer, splitting the rows costs more than the products save.
constexpr int64_t kLeastSplitSide = 96;
constexpr int64_t kLeastSplitWidth = 17;
constexpr double kLeastSplitWork = 1 << 28;
// Padding to whole tiles may take this much beyond two copies of the inputs.
constexpr int64_t kMaxSpareValues = workspace_share(2, 3) / sizeof(float);

}  // namespace

bool uses_tiles(int64_t queries, int64_t rows, SearchPath forced) {
  return forced == SearchPath::Direct ||
         (std::min(queries, rows) >= kLeastTiledSide && queries * rows >= kLeastTiledPairs);
}

bool uses_products(const Pairs<float>& pairs, const DeviceProfile& gpu, SearchPath forced) {
  const int64_t width = pairs.query.width;
  const auto spare_values = [&](const TypedRows<float>& rows, int64_t part_size) {
    return (rows.rows / part_size * round_up(part_size, cuda::kTileRows)) *
               round_up(width, cuda::kSliceColumns) -
           2 * rows.rows * width;
  };
  const bool fits = spare_values(pairs.query, pairs.items.output.max_size) +
                        spare_values(pairs.corpus, pairs.k) <=
                    kMaxSpareValues;
  const bool pays =
      fits && std::min(pairs.items.output.max_size, pairs.k) >= kLeastSplitSide &&
      width >= kLeastSplitWidth &&
      static_cast<double>(pairs.count()) * static_cast<double>(width) >= kLeastSplitWork;
  const bool is_wanted = forced == SearchPath::Auto ? pays : forced == SearchPath::Filter;
  return is_wanted && pairs.metric.is_product() && width > 0 && width <= cuda::kMaxSplitWidth &&
         gpu.has_mma &&
         gpu.shared_bytes >= cuda::kSplitFp16Stages.shared_bytes + cuda::kSplitStaticBytes;
}

}  // namespace torch_knn::tuning
