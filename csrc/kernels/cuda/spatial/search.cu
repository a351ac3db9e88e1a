// A warp takes one query down the tree, nearest box first. Each lane looks at one child of a box,
// so the warp never diverges.

#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/select/selector.cuh"
#include "kernels/cuda/spatial/spatial.h"

namespace torch_knn::cuda {
namespace {

// Enough for 2^31 rows.
constexpr int kLevels = 6;

// Ranks here are not negative, so they compare as their bits do.
template <class T>
__device__ Candidate<T> least_of_lanes(Candidate<T> own) {
  const T rank = from_bits<T>(min_lanes(bits_of(own.rank)));
  return {rank, min_lanes(own.rank == rank ? own.index : Candidate<T>::kNoIndex)};
}

template <Term kTerm, class AnySelector, int kAxes, class T>
struct Descent {
  const Search<T>& search;
  const Tree<T, kAxes>& tree;
  const SelectorSpace<T>& space;
  AnySelector& selector;
  Span places;
  int64_t query_row;
  int64_t query_offset;
  T query[kAxes];

  // The distance function's own order, at this width.
  __device__ T sum_to(const T (&values)[kAxes]) const {
    T sum = 0;
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) sum = add_term<kTerm>(sum, query[axis], values[axis]);
    return sum;
  }

  __device__ Candidate<T> bound_of(int level, int64_t number) const {
    if (!tree.overlaps(level, number, places)) return Candidate<T>::padding();
    const Box<T, kAxes> box = tree.boxes[tree.level_starts[level] + number];
    if (box.is_empty()) return Candidate<T>::padding();
    // Minkowski's bound is too loose to tell duplicates from a tie.
    if (kTerm == Term::Largest && search.metric == Metric::Minkowski && box.is_point()) {
      const Row<T> row = {tree.boxes[tree.level_starts[level] + number].low, 1};
      return {distance_from_sum(search.metric, sum_to(box.low), search.query[query_row], row,
                                search.query.width),
              box.least_index};
    }
    T nearest[kAxes];
    clamp_into(box, query, nearest);
    return search.candidate(least_distance(search.metric, sum_to(nearest)), box.least_index);
  }

  __device__ void visit_leaf(int64_t leaf) {
    const int64_t place = leaf * kWarp + lane_id();
    Candidate<T> candidate = Candidate<T>::padding();
    if (place >= places.begin && place < places.begin + places.size) {
      const Point<T, kAxes> point = tree.points[place];
      const int64_t row = places.begin + point.index();
      if (point.takes_part() && !search.is_excluded_self(query_offset, point.index()) &&
          search.groups_allow(search.query_labels.query_group(query_row),
                              search.corpus_labels.corpus_group(row))) {
        candidate = search.candidate(
            distance_from_sum(search.metric, sum_to(point.values), search.query[query_row],
                              search.corpus[row], search.query.width),
            point.index());
      }
    }
    selector.offer(candidate, space);
    selector.tighten(space);
  }

  // `bounds` holds each level's unvisited siblings.
  __device__ void run(Candidate<T> (&bounds)[kLevels][kWarp]) {
    const int top = tree.top_level(places);
    const int lane = lane_id();
    int level = top;
    int64_t parent = tree.box_of(places.begin, top + 1);
    Candidate<T> own = bound_of(level, parent * kWarp + lane);
    while (true) {
      const Candidate<T> least = least_of_lanes(own);
      if (!(least < selector.limit) || least.is_padding()) {
        if (level == top) return;
        own = bounds[++level][lane];
        parent >>= kSpatialFanBits;
        continue;
      }
      const int chosen = __ffs(__ballot_sync(kAllLanes, !(least < own))) - 1;
      const int64_t child = parent * kWarp + chosen;
      if (lane == chosen) own = Candidate<T>::padding();
      if (level == 0) {
        visit_leaf(child);
        continue;
      }
      bounds[level--][lane] = own;
      parent = child;
      own = bound_of(level, parent * kWarp + lane);
    }
  }
};

template <Term kTerm, class AnySelector, int kAxes, class T>
__global__ void __launch_bounds__(kSelectorWarps* kWarp)
    search_tree(const __grid_constant__ Search<T> search,
                const __grid_constant__ Tree<T, kAxes> tree,
                const __grid_constant__ SelectorSpace<T> space) {
  __shared__ Candidate<T> bounds[kSelectorWarps][kLevels][kWarp];
  const int warp = threadIdx.x / kWarp;
  for (int64_t row = warp_in_grid(); row < search.items.output.total_size();
       row += warps_in_grid()) {
    const auto [item, offset] = SpatialQuery(search, tree, row);
    if (offset < 0) continue;
    auto selector = AnySelector::create(space, warp, kSelectorWarps);
    selector.limit.rank = search.radius;
    Descent<kTerm, AnySelector, kAxes, T> descent{
        search, tree, space, selector, item.corpus, item.query_begin + offset, offset};
    if (read_point(search.query[descent.query_row], search.query.width, descent.query) &&
        search.query_labels.takes_part(descent.query_row) && item.corpus.size > 0) {
      descent.run(bounds[warp]);
    }
    selector.settle(space);
    write_selection(selector, search.output(), item.output.begin + offset, item.index_base);
    __syncwarp();
  }
}

}  // namespace

template <class T, int kAxes>
void launch_spatial_search(const Search<T>& search, const Tree<T, kAxes>& tree,
                           const SelectorGrid<T>& grid, Device device) {
  visit_spatial_term(search.metric, [&](auto term) {
    visit_selector(grid.space, [&](auto selector) {
      SharedMemoryKernel<search_tree<term.value, decltype(selector), kAxes, T>,
                         kSelectorSharedBytes>::launch(grid.blocks, kSelectorWarps * kWarp,
                                                       grid.shared_bytes(), device, search, tree,
                                                       grid.space);
    });
  });
}

#define TORCH_KNN_SEARCH(T, kAxes)                                             \
  template void launch_spatial_search(const Search<T>&, const Tree<T, kAxes>&, \
                                      const SelectorGrid<T>&, Device)

TORCH_KNN_SEARCH(float, kNarrowSpace);
TORCH_KNN_SEARCH(float, kWideSpace);
TORCH_KNN_SEARCH(double, kNarrowSpace);
TORCH_KNN_SEARCH(double, kWideSpace);

}  // namespace torch_knn::cuda
