// Groups pairs by list. Their order within a list varies from run to run, and no score depends on
// it.

#include "kernels/cuda/core/parallel_for.cuh"
#include "kernels/cuda/index/ivf/scan.h"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 256;

// A warp takes a query, here and in place_pairs.
__global__ void count_pairs(const ivf::ListSearch search, const ListScan scan) {
  const int64_t query = warp_in_grid();
  if (query >= search.query.rows) return;
  if (scan.score_firsts && lane_id() == 0 && search.probes_of(query) > 0) {
    scan.score_firsts[query] = atomicAdd(scan.totals + kScoredPairs, search.probes_of(query));
  }
  search.for_each_pair<WarpTeam>(query, [&](int64_t pair) {
    scan.places[pair] = atomicAdd(scan.totals + kPairCounters + search.probes[pair], 1);
  });
}

// Each list's tiles but the last are of one size, with no padding.
__global__ void cut_tiles(const ivf::ListSearch search, const ListScan scan) {
  const int64_t list = thread_in_grid();
  const int count = list < search.store.n_lists ? scan.totals[kPairCounters + list] : 0;
  if (count == 0) return;
  const int tiles = ceil_div(count, scan.tile_pairs);
  const int size = padded_pairs(ceil_div(count, tiles));
  const bool is_long =
      search.store.rows_of(list).size * search.store.n_lists > search.store.listed_slots() * 5 / 4;
  const int earlier = atomicAdd(scan.totals + (is_long ? kLongTiles : kShortTiles), tiles);
  PairTile* own = scan.tiles + (is_long ? earlier : scan.max_tiles - earlier - tiles);
  const int first = atomicAdd(scan.totals + kGroupedPairs, count);
  scan.list_firsts[list] = first;
  for (int i = 0; i < tiles; ++i) {
    own[i] = {static_cast<int32_t>(list), min(size, count - i * size), first + i * size};
  }
}

__global__ void place_pairs(const ivf::ListSearch search, const ListScan scan) {
  const int64_t query = warp_in_grid();
  if (query >= search.query.rows) return;
  search.for_each_pair<WarpTeam>(query, [&](int64_t pair) {
    scan.grouped[scan.list_firsts[search.probes[pair]] + scan.places[pair]] = pair;
  });
}

}  // namespace

void launch_group_pairs(const ivf::ListSearch& search, const ListScan& scan, Device device) {
  const int64_t lists = search.store.n_lists;
  const unsigned blocks = ceil_div(search.query.rows * kWarp, kThreads);
  cudaMemsetAsync(scan.totals, 0, (kPairCounters + lists) * sizeof(int32_t), device.stream);
  count_pairs<<<blocks, kThreads, 0, device.stream>>>(search, scan);
  cut_tiles<<<ceil_div(lists, kThreads), kThreads, 0, device.stream>>>(search, scan);
  place_pairs<<<blocks, kThreads, 0, device.stream>>>(search, scan);
}

}  // namespace torch_knn::cuda
