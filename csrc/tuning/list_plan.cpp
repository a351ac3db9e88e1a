#include "tuning/list_plan.h"

#include <algorithm>

#include "kernels/cuda/index/ivf/scan.h"

namespace torch_knn::tuning {
namespace {

using namespace cuda;  // NOLINT(google-build-using-namespace)

constexpr int64_t kMaxPartsPerQuery = (1 << 24) / kSetsPerPart;

}  // namespace

ListPlan::ListPlan(const ivf::ListSearch& search)
    : mean_size(ceil_div(search.store.capacity, search.store.n_lists)),
      usual_probes(search.probe_counts ? search.usual_probes : search.n_probe) {
  const int64_t fitting =
      kListScanSharedBytes / pair_bytes(search.store.width) / kPairsPerProduct * kPairsPerProduct;
  tile_pairs = static_cast<int>(std::min<int64_t>(fitting, kMaxTilePairs));
  // Few sets should hold three of a query's neighbours, or more rows than they have marks.
  const int64_t sets = std::max(2 * std::min(search.output.k, mean_size), mean_size / 128);
  const int64_t most = std::min(ceil_div(mean_size, kRunRows), kMaxPartsPerQuery / search.n_probe);
  parts = static_cast<int>(
      round_up(std::max<int64_t>(1, std::min(ceil_div(sets, kSetsPerPart), most)), kPartsPerBlock));
}

int64_t ListPlan::set_bytes() const {
  return parts * int64_t{kSetsPerPart * (sizeof(float) + sizeof(RunnersUp))};
}

bool ListPlan::uses_scan(const ivf::ListSearch& search, const DeviceProfile& gpu,
                         SearchPath forced) const {
  const bool is_supported = gpu.has_mma &&
                            gpu.shared_bytes >= kListScanSharedBytes + kListScanStaticBytes &&
                            tile_pairs > 0 && search.n_probe <= kMaxPartsPerQuery;
  if (!is_supported || forced == SearchPath::Direct || forced == SearchPath::Stream) return false;
  if (forced != SearchPath::Auto) return true;
  // One warp would rerank all the lists of a query that reads many.
  if (search.continues && search.query.rows <= kWarp) return false;
  const double spared =
      static_cast<double>(search.query.rows * usual_probes - search.store.n_lists) *
      static_cast<double>(mean_size * (search.store.width + 32));
  return spared >= 1 << 25 && mean_size / 2 >= kRunRows &&
         search.output.k <= usual_probes * mean_size / 8;
}

}  // namespace torch_knn::tuning
