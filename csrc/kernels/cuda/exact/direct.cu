#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/exact/direct.h"
#include "kernels/cuda/exact/zero_query.cuh"
#include "kernels/cuda/select/selector.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = kDirectWarps * kWarp;

// The number of tiles may be known to the device alone, so both kernels derive the split from it.
template <class T>
struct TaskGrid {
  static constexpr int kQueries = kDirectQueries<T>;

  const Search<T>& search;
  const FallbackList& fallback;
  int64_t tiles;
  int64_t splits;

  __device__ TaskGrid(const Search<T>& search, const DirectPlan<T>& plan)
      : search(search),
        fallback(plan.fallback),
        tiles(fallback.tiles ? int64_t(*fallback.tile_count)
                             : search.items.output.block_count(kQueries)),
        splits(tiles == 0 ? 1
                          : max(int64_t{1}, min(plan.max_splits, plan.max_split_tasks / tiles))) {}

  __device__ BlockPlace place(int64_t tile) const {
    return fallback.tiles ? fallback.tiles[tile] : search.items.output.locate(tile, kQueries);
  }

  // Where a tile's q-th query lies in its item, or -1 if the tile has fewer.
  __device__ int64_t query_offset(BlockPlace place, const Item& item, int q) const {
    const int64_t position = place.offset + q;
    if (!fallback.tiles) return position < item.output.size ? position : -1;
    if (position >= int64_t(fallback.item_sizes[place.part])) return -1;
    return fallback.query_offsets[item.output.begin + position];
  }
};

// A warp's queries. They live in shared memory to leave the registers to the tile of sums.
template <class T>
struct QueryTile {
  Selector<T> selectors[kDirectQueries<T>];
  TypedRow<T> rows[kDirectQueries<T>];
  int64_t offsets[kDirectQueries<T>];
  int64_t groups[kDirectQueries<T>];
  T sum_limits[kDirectQueries<T>];
  bool is_zero[kDirectQueries<T>];
};

// A pair can displace `limit` only if its finite sum, negated where larger sums rank first, is
// below this. Ties cannot, as a warp meets rows in the order of their indices.
template <class T>
__device__ T sum_limit(const Search<T>& search, Candidate<T> limit, TypedRow<T> query) {
  const Metric metric = search.metric;
  if (metric == Metric::Jaccard || (metric == Metric::Minkowski && search.largest)) {
    return kInfinity<T>;
  }
  if (metric == Metric::Hamming) {
    return (limit.rank + T(1e-6)) * static_cast<T>(max(metric.parameter, 1.0));
  }
  if (metric == Metric::Cosine) return query.inverse_norm == 0 ? kInfinity<T> : 2 * limit.rank;
  if (metric != Metric::Euclidean) return limit.rank;
  // The margin is for the rounding of the square and of the square root.
  const T margin = sizeof(T) == sizeof(float) ? 0x1p-21 : 0x1p-50;
  return limit.rank * abs(limit.rank) * (1 + copysign(margin, limit.rank));
}

// Measures one corpus row a lane against the queries whose bits are set in `active`. It clears the
// bit of a zero query that has its k.
template <Term kTerm, int kLanes, class T>
__device__ __forceinline__ void visit_rows(const Search<T>& search, const SelectorSpace<T>& space,
                                           QueryTile<T>& tile, unsigned& active, Span corpus,
                                           int64_t index) {
  const int64_t width = search.query.width;
  const int64_t corpus_row = corpus.begin + min(index, corpus.size - 1);
  const bool takes_part = index < corpus.size && search.corpus_labels.takes_part(corpus_row);
  if (!__any_sync(kAllLanes, takes_part)) return;
  const TypedRow<T> row = search.corpus[corpus_row];
  T sums[kDirectQueries<T>];
  sums_of_tile<kTerm, kLanes>(tile.rows, row, width,
                              is_aligned(search.query) && is_aligned(search.corpus), sums);
  // Nearly all rows end here, without a branch or a square root.
  const T sign = search.largest != (kTerm == Term::Product) ? -1 : 1;
  unsigned promising = kTerm == Term::UnitDifference && row.inverse_norm == 0 ? active : 0;
#pragma unroll
  for (int q = 0; q < kDirectQueries<T>; ++q) {
    promising |= unsigned(sign * sums[q] < tile.sum_limits[q] || !isfinite(sums[q])) << q;
  }
  promising = takes_part ? promising & active : 0;
  if (!__any_sync(kAllLanes, promising)) return;

  const int64_t group = search.corpus_labels.corpus_group(corpus_row);
#pragma unroll
  for (int q = 0; q < kDirectQueries<T>; ++q) {
    if (!__any_sync(kAllLanes, promising >> q & 1)) continue;
    Candidate<T> candidate = Candidate<T>::padding();
    if (takes_part && search.groups_allow(tile.groups[q], group) &&
        !search.is_excluded_self(tile.offsets[q], index)) {
      candidate = {search.rank(sums[q], tile.rows[q], row), static_cast<uint32_t>(index)};
    }

    Selector<T> selector = tile.selectors[q];
    selector.offer(candidate, space);
    if (tile.is_zero[q] && selector.count >= space.k) active &= ~(1U << q);
    __syncwarp();
    if (lane_id() == 0) {
      tile.selectors[q] = selector;
      tile.sum_limits[q] = sum_limit(search, selector.limit, tile.rows[q]);
    }
    __syncwarp();
  }
}

// Each warp takes a tile of queries through one split of the corpus.
template <Term kTerm, int kLanes, class T>
__global__ void __launch_bounds__(kThreads, kDirectBlocksPerMultiprocessor)
    search_directly(const Search<T> search, const DirectPlan<T> plan) {
  constexpr int kQueries = kDirectQueries<T>;
  __shared__ QueryTile<T> tiles[kDirectWarps];
  const int warp = threadIdx.x / kWarp;
  const int lane = lane_id();
  QueryTile<T>& tile = tiles[warp];
  const TaskGrid<T> grid(search, plan);

  // Neighbouring warps take the same split, and so share its rows in the cache.
  for (int64_t task = warp_in_grid(); task < grid.tiles * grid.splits; task += warps_in_grid()) {
    const int64_t tile_index = task % grid.tiles;
    const int64_t split = task / grid.tiles;
    const BlockPlace place = grid.place(tile_index);
    const Item item = search.items[place.part];

    const int64_t offset = lane < kQueries ? grid.query_offset(place, item, lane) : -1;
    if (!__any_sync(kAllLanes, offset >= 0)) continue;
    const int64_t query_row = item.query_begin + max(offset, int64_t{0});
    unsigned active =
        __ballot_sync(kAllLanes, offset >= 0 && search.query_labels.takes_part(query_row));
    __syncwarp();
    if (lane < kQueries) {
      tile.selectors[lane] =
          Selector<T>::create(plan.selectors, warp * kQueries + lane, kDirectWarps * kQueries);
      tile.rows[lane] = search.query[query_row];
      tile.offsets[lane] = offset;
      tile.is_zero[lane] = ties_with_all(search.metric.kind, tile.rows[lane], search.query.width);
      tile.sum_limits[lane] = kInfinity<T>;
      tile.groups[lane] = search.query_labels.query_group(query_row);
    }
    __syncwarp();

    const int64_t split_size = round_up(ceil_div(item.corpus.size, grid.splits), kWarp);
    const int64_t end = min(item.corpus.size, (split + 1) * split_size);
    for (int64_t first = split * split_size; first < end && active; first += kWarp) {
      visit_rows<kTerm, kLanes>(search, plan.selectors, tile, active, item.corpus, first + lane);
    }

    for (int q = 0; q < kQueries && tile.offsets[q] >= 0; ++q) {
      Selector<T> selector = tile.selectors[q];
      selector.settle(plan.selectors);
      if (grid.splits == 1) {
        write_selection(selector, search.output(), item.output.begin + tile.offsets[q],
                        item.index_base);
        continue;
      }
      const int64_t k = plan.selectors.k;
      Candidate<T>* partials = plan.partials + (tile_index * kQueries + q) * grid.splits * k;
      for (int64_t i = lane; i < k; i += kWarp) partials[i * grid.splits + split] = selector[i];
    }
  }
}

// Each warp merges one query's partial results.
template <class T>
__global__ void __launch_bounds__(kThreads)
    merge_results(const Search<T> search, const DirectPlan<T> plan) {
  constexpr int kQueries = kDirectQueries<T>;
  const TaskGrid<T> grid(search, plan);
  if (grid.splits == 1) return;
  const int64_t count = grid.splits * plan.selectors.k;
  for (int64_t query = warp_in_grid(); query < grid.tiles * kQueries; query += warps_in_grid()) {
    const BlockPlace place = grid.place(query / kQueries);
    const Item item = search.items[place.part];
    const int64_t offset = grid.query_offset(place, item, query % kQueries);
    if (offset < 0) continue;
    auto selector = Selector<T>::create(plan.selectors, threadIdx.x / kWarp, kDirectWarps);
    merge_splits(selector, plan.selectors, plan.partials + query * count, grid.splits);
    write_selection(selector, search.output(), item.output.begin + offset, item.index_base);
    __syncwarp();
  }
}

}  // namespace

template <class T>
void launch_direct_search(const Search<T>& search, const DirectPlan<T>& plan, Device device) {
  visit_measure<T>(search.metric, search.query.width, [&](auto term, auto lanes) {
    const int64_t shared = plan.selectors.shared_bytes(kDirectWarps * kDirectQueries<T>);
    SharedMemoryKernel<search_directly<term.value, lanes.value, T>, kSelectorSharedBytes>::launch(
        plan.blocks, kThreads, shared, device, search, plan);
  });
  if (plan.max_splits > 1) {
    const int64_t shared = plan.selectors.shared_bytes(kDirectWarps);
    SharedMemoryKernel<merge_results<T>, kSelectorSharedBytes>::launch(
        plan.blocks, kThreads, shared, device, search, plan);
  }
}

TORCH_KNN_INSTANTIATE(launch_direct_search);

}  // namespace torch_knn::cuda
