#include <ATen/ops/zeros.h>

#include "kernels/cuda/index/ivf/measure.h"
#include "ops/index/ivf/search.h"
#include "support/search_path.h"
#include "support/warp_selectors.h"

namespace torch_knn::ivf {
namespace {

using namespace cuda;  // NOLINT(google-build-using-namespace)

constexpr int64_t kWarpsToFill = 16;
constexpr int64_t kMaxPartials = 1 << 22;
constexpr int64_t kMaxSetsPerQuery = 1 << 24;
constexpr int64_t kSetBytes = sizeof(float) + sizeof(RunnersUp);

// The host cannot read the sizes, so it plans for even lists.
int64_t mean_size(const Store& store) { return ceil_div(store.capacity, store.n_lists); }

int64_t usual_probes(const ListSearch& search) {
  return search.probe_counts ? search.usual_probes : search.n_probe;
}

int tile_pairs(const ListSearch& search) {
  const int64_t fitting =
      kListScanSharedBytes / pair_bytes(search.store.width) / kPairsPerProduct * kPairsPerProduct;
  return static_cast<int>(std::min<int64_t>(fitting, kMaxTilePairs));
}

// Few sets should hold three of a query's neighbours, or more rows than they have marks.
int parts_for(const ListSearch& search) {
  const int64_t size = mean_size(search.store);
  const int64_t sets = std::max(2 * std::min(search.output.k, size), size / 128);
  const int64_t most =
      std::min(ceil_div(size, kRunRows), kMaxSetsPerQuery / kSetsPerPart / search.n_probe);
  return static_cast<int>(
      round_up(std::max<int64_t>(1, std::min(ceil_div(sets, kSetsPerPart), most)), kPartsPerBlock));
}

// The scan reads a list once for all its queries, but takes more launches.
bool uses_scan(const ListSearch& search, Device device) {
  const SearchPath forced = forced_path();
  if (forced == SearchPath::Direct || forced == SearchPath::Stream || tile_pairs(search) == 0 ||
      search.n_probe > kMaxSetsPerQuery / kSetsPerPart || !has_list_scan(device)) {
    return false;
  }
  if (forced != SearchPath::Auto) return true;
  const int64_t size = mean_size(search.store);
  const int64_t probes = usual_probes(search);
  const double spared = static_cast<double>(search.query.rows * probes - search.store.n_lists) *
                        static_cast<double>(size * (search.store.width + 32));
  return spared >= 1 << 25 && size / 2 >= kRunRows && search.output.k <= probes * size / 8;
}

SelectorSpace<ById> selector_space(const ListSearch& search) {
  return {search.output.k, search.store.capacity};
}

// Returns the crowded queries, if searches are being recorded.
int64_t run_scan(const ListSearch& search, Device device) {
  const int64_t pairs = search.pairs();
  const int64_t lists = search.store.n_lists;
  const int64_t tiles = pairs / tile_pairs(search) + std::min(lists, pairs);
  const int parts = parts_for(search);
  const at::Tensor crowded =
      is_recording_searches() ? at::zeros({}, at::device(at::kCUDA).dtype(at::kInt)) : at::Tensor();
  Scratch scratch;
  auto* counts = scratch.take<int32_t>(2 + 2 * lists + 2 * pairs);
  const ListScan scan = {tile_pairs(search),
                         parts,
                         tiles,
                         counts,
                         counts + 2 + lists,
                         counts + 2 + 2 * lists,
                         counts + 2 + 2 * lists + pairs,
                         scratch.take<PairTile>(tiles),
                         scratch.take<float>(pairs * parts * kSetsPerPart),
                         scratch.take<RunnersUp>(pairs * parts * kSetsPerPart),
                         crowded.defined() ? crowded.mutable_data_ptr<int32_t>() : nullptr};
  launch_group_pairs(search, scan, device);
  launch_list_scan(search, scan, device);
  const WarpSelectors<ById> selectors(selector_space(search), search.query.rows, kListWarps,
                                      device);
  launch_list_rerank(search, scan, {selectors.space, selectors.blocks}, device);
  return crowded.defined() ? crowded.item<int64_t>() : 0;
}

void run_direct(const ListSearch& search, Device device) {
  const SelectorSpace<ById> space = selector_space(search);
  const int64_t queries = search.query.rows;
  // Probed lists tend to be the larger ones.
  const int64_t rows = usual_probes(search) * (mean_size(search.store) * 5 / 4 + kWarp);
  const int splits = static_cast<int>(
      std::max<int64_t>(1, std::min({kWarpsToFill * device.multiprocessors / queries,
                                     rows / std::max<int64_t>(kWarp, 2 * int64_t{space.k}),
                                     kMaxPartials / queries / space.k})));
  WarpSelectors<ById> selectors(space, queries * splits, kListWarps, device);
  Match* partials =
      splits > 1 ? selectors.scratch.take<Match>(queries * splits * space.k) : nullptr;
  launch_list_direct(search, splits, partials, {selectors.space, selectors.blocks}, device);
  if (splits == 1) return;
  launch_list_merge(search, splits, partials,
                    {selectors.space, std::min(selectors.blocks, ceil_div(queries, kListWarps))},
                    device);
}

}  // namespace

int64_t cuda_bytes_per_query(const ListSearch& search) {
  return search.n_probe * parts_for(search) * kSetsPerPart * kSetBytes;
}

void scan_on_cuda(const ListSearch& search) {
  const Device device = current_device();
  if (uses_scan(search, device)) {
    record_search(SearchPath::Mma, run_scan(search, device));
  } else {
    run_direct(search, device);
    record_search(SearchPath::Direct);
  }
  check_launches();
}

}  // namespace torch_knn::ivf
