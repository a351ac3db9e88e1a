#include "kernels/cuda/index/ivf/scan.h"
#include "ops/index/ivf/search.h"
#include "support/diagnostics.h"
#include "support/warp_selectors.h"
#include "tuning/list_plan.h"

namespace torch_knn::ivf {
namespace {

using namespace cuda;  // NOLINT(google-build-using-namespace)

constexpr int64_t kWarpsToFill = 16;
constexpr int64_t kMaxPartials = tuning::workspace_share(1, 12) / sizeof(Match);

SelectorSpace<ById> selector_space(const ListSearch& search) {
  return {search.output.k, search.store.capacity};
}

// Returns the crowded queries, if searches are being recorded.
int64_t run_scan(const ListSearch& search, const tuning::ListPlan& plan, Device device) {
  const int64_t pairs = search.most_pairs();
  const int64_t lists = search.store.n_lists;
  const int64_t tiles = pairs / plan.tile_pairs + std::min(lists, pairs);
  const int parts = plan.parts;
  const at::Tensor crowded =
      is_recording_searches() ? at::zeros({}, at::device(at::kCUDA).dtype(at::kInt)) : at::Tensor();
  Scratch scratch;
  auto* counts = scratch.take<int32_t>(kPairCounters + 2 * lists + pairs + search.pairs());
  int32_t* list_firsts = counts + kPairCounters + lists;
  const ListScan scan = {plan.tile_pairs,
                         parts,
                         plan.warps,
                         plan.blocks_per_tile,
                         tiles,
                         counts,
                         list_firsts,
                         list_firsts + lists,
                         list_firsts + lists + search.pairs(),
                         scratch.take<PairTile>(tiles),
                         search.share > 0 ? scratch.take<int32_t>(search.query.rows) : nullptr,
                         scratch.take<float>(pairs * parts * kSetsPerPart),
                         scratch.take<RunnersUp>(pairs * parts * kSetsPerPart),
                         crowded.defined() ? crowded.mutable_data_ptr<int32_t>() : nullptr};
  launch_group_pairs(search, scan, device);
  launch_list_scan(search, scan, device);
  const ListGrid grid = selector_grid(selector_space(search), search.query.rows, scratch, device);
  launch_list_rerank(search, scan, grid, device);
  return crowded.defined() ? crowded.item<int64_t>() : 0;
}

void run_direct(const ListSearch& search, const tuning::ListPlan& plan, Device device) {
  const SelectorSpace<ById> space = selector_space(search);
  const int64_t queries = search.query.rows;
  // Probed lists tend to be the larger ones.
  const int64_t rows = plan.usual_probes * (plan.mean_size * 5 / 4 + kWarp);
  const int splits = static_cast<int>(
      std::max<int64_t>(1, std::min({kWarpsToFill * device.multiprocessors / queries,
                                     rows / std::max<int64_t>(kWarp, 2 * int64_t{space.k}),
                                     kMaxPartials / queries / space.k})));
  Scratch scratch;
  ListGrid grid = selector_grid(space, queries * splits, scratch, device);
  Match* partials = splits > 1 ? scratch.take<Match>(queries * splits * space.k) : nullptr;
  launch_list_direct(search, splits, partials, grid, device);
  grid.blocks = std::min(grid.blocks, ceil_div(queries, kSelectorWarps));
  if (splits > 1) launch_list_merge(search, splits, partials, grid, device);
}

}  // namespace

void scan_on_cuda(const ListSearch& search, Device device) {
  const tuning::ListPlan plan(search, gpu_profile(device.index));
  if (plan.uses_scan(search, forced_path())) {
    record_search(SearchPath::Mma, run_scan(search, plan, device));
  } else {
    run_direct(search, plan, device);
    record_search(SearchPath::Direct);
  }
}

}  // namespace torch_knn::ivf
