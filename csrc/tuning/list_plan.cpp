#include "tuning/list_plan.h"

#include <algorithm>

#include "kernels/cuda/index/ivf/scan.h"

namespace torch_knn::tuning {
namespace {

using namespace cuda;  // NOLINT(google-build-using-namespace)

constexpr int64_t kMaxPartsPerQuery = (1 << 24) / kSetsPerPart;
// The system keeps this much of a multiprocessor's shared memory for each block.
constexpr int64_t kReservedBytes = 1 << 10;
// So many runs make up for staging a tile's queries.
constexpr int64_t kRunsPerWarp = 64;

}  // namespace

ListPlan::ListPlan(const ivf::ListSearch& search, const DeviceProfile& gpu)
    : mean_size(ceil_div(search.store.listed_slots(), search.store.n_lists)),
      usual_probes(search.usual_probes > 0 ? search.usual_probes : search.n_probe) {
  const int64_t bytes = pair_bytes(search.store);
  tile_pairs = gpu.has_mma ? kMaxTilePairs : 0;
  while (tile_pairs > 0 && padded_pairs(tile_pairs) * bytes > gpu.shared_bytes) {
    tile_pairs -= tile_pairs > 2 * kPairsPerProduct ? 2 * kPairsPerProduct : kPairsPerProduct;
  }
  // Of two blocks, one multiplies while the other stages its queries.
  const bool fits_twice = 2 * bytes * tile_pairs + kReservedBytes <= gpu.shared_bytes;
  warps = fits_twice ? kMostScanWarps / 2 : kMostScanWarps;
  // Few sets should hold three of a query's neighbours, or more rows than they have marks. With
  // many probes, the neighbours spread over many lists.
  const int64_t per_neighbor = usual_probes <= 12 ? 4 : usual_probes <= 48 ? 2 : 1;
  const int64_t sets =
      std::max(per_neighbor * std::min(search.output.k, mean_size), mean_size / 128);
  const int64_t most = std::min(ceil_div(mean_size, kRunRows), kMaxPartsPerQuery / search.n_probe);
  parts = static_cast<int>(
      round_up(std::max<int64_t>(1, std::min(ceil_div(sets, kSetsPerPart), most)), warps));
  const int64_t pairs = std::max<int64_t>(search.query.rows * usual_probes, 1);
  const int64_t tiles = std::max(std::min(pairs, search.store.n_lists), pairs / kMaxTilePairs);
  const int64_t wanted = std::max(mean_size / (kRunsPerWarp * kRunRows * warps),
                                  ceil_div(int64_t{4} * gpu.multiprocessors, tiles));
  // The blocks have equal numbers of parts.
  blocks_per_tile = static_cast<int>(std::min<int64_t>(wanted, parts / warps));
  while (parts / warps % blocks_per_tile != 0) ++blocks_per_tile;
}

int64_t ListPlan::set_bytes() const {
  return parts * int64_t{kSetsPerPart * (sizeof(float) + sizeof(RunnersUp))};
}

bool ListPlan::uses_scan(const ivf::ListSearch& search, SearchPath forced) const {
  const bool is_supported = tile_pairs > 0 && search.n_probe <= kMaxPartsPerQuery;
  if (!is_supported || forced == SearchPath::Direct || forced == SearchPath::Stream) return false;
  if (forced != SearchPath::Auto) return true;
  // One warp would rerank all the lists of a query that reads many.
  if (search.continues && search.query.rows <= kWarp) return false;
  const double spared =
      static_cast<double>(search.query.rows * usual_probes - search.store.n_lists) *
      static_cast<double>(mean_size * (search.store.width + 32));
  return spared >= 1 << 25 && mean_size >= kRunRows &&
         search.output.k <= usual_probes * mean_size / 8;
}

}  // namespace torch_knn::tuning
