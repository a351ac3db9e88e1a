#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/index/ivf/measure.cuh"

namespace torch_knn::cuda {
namespace {

using ivf::ListSearch;
using ivf::Match;

// A query's warpfuls of rows are dealt out to its splits in turn, through all its lists.
template <class AnySelector>
__global__ void __launch_bounds__(kListThreads, 4)
    search_lists(const __grid_constant__ ListSearch search, const SelectorSpace<ivf::ById> space,
                 int splits, Match* partials) {
  const int lane = lane_id();
  for (int64_t task = warp_in_grid(); task < search.query.rows * splits; task += warps_in_grid()) {
    const int64_t query = task / splits;
    const int split = task % splits;
    auto selector = AnySelector::create(space, threadIdx.x / kWarp, kSelectorWarps);
    const int64_t probes = search.probe_counts ? search.probe_counts[query] : search.n_probe;
    if (search.continues && probes == 0) continue;
    if (split == 0) offer_earlier_matches(selector, space, search, query);
    int dealt = 0;
    for (int64_t first = 0; first < probes; first += kWarp) {
      const int list =
          first + lane < probes ? search.probes[query * search.n_probe + first + lane] : -1;
      const Span rows = search.store.span(list);
      const int own = ceil_div(rows.size, kWarp) % splits;
      const int through = count_through_lane(own);
      const int start = (split + splits - (dealt + through - own) % splits) % splits * kWarp;
      dealt = (dealt + __shfl_sync(kAllLanes, through, kWarp - 1)) % splits;
      for (unsigned votes = __ballot_sync(kAllLanes, start < rows.size); votes != 0;
           votes &= votes - 1) {
        const auto its = [&](auto value) {
          return __shfl_sync(kAllLanes, value, __ffs(votes) - 1);
        };
        const int64_t end = its(rows.begin + rows.size);
        const int its_list = its(list);
        for (int64_t slot = its(rows.begin + start); slot < end; slot += splits * kWarp) {
          const ListPlace place = {slot + lane < end ? static_cast<int32_t>(slot + lane) : -1,
                                   its_list};
          selector.offer(measure_place(search, query, place), space);
        }
      }
    }
    selector.settle(space);
    if (splits == 1) write_matches(selector, search, query);
    for (int64_t i = lane; splits > 1 && i < space.k; i += kWarp) {
      partials[(query * space.k + i) * splits + split] = selector[i];
    }
    __syncwarp();
  }
}

template <class AnySelector>
__global__ void __launch_bounds__(kListThreads)
    merge_lists(const __grid_constant__ ListSearch search, const SelectorSpace<ivf::ById> space,
                int splits, const Match* partials) {
  for (int64_t query = warp_in_grid(); query < search.query.rows; query += warps_in_grid()) {
    if (search.continues && search.probes_of(query) == 0) continue;
    auto selector = AnySelector::create(space, threadIdx.x / kWarp, kSelectorWarps);
    merge_splits(selector, space, partials + query * splits * space.k, splits);
    write_matches(selector, search, query);
  }
}

}  // namespace

void launch_list_direct(const ListSearch& search, int splits, Match* partials, const ListGrid& grid,
                        Device device) {
  visit_selector(grid.space, [&](auto selector) {
    SharedMemoryKernel<search_lists<decltype(selector)>, kSelectorSharedBytes>::launch(
        grid.blocks, kListThreads, grid.shared_bytes(), device, search, grid.space, splits,
        partials);
  });
}

void launch_list_merge(const ListSearch& search, int splits, const Match* partials,
                       const ListGrid& grid, Device device) {
  visit_selector(grid.space, [&](auto selector) {
    SharedMemoryKernel<merge_lists<decltype(selector)>, kSelectorSharedBytes>::launch(
        grid.blocks, kListThreads, grid.shared_bytes(), device, search, grid.space, splits,
        partials);
  });
}

}  // namespace torch_knn::cuda
