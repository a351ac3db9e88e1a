#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/points/point.cuh"
#include "kernels/cuda/points/points.h"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 128;

// The whole warp appends those of its rows that are within the ball, and counts them.
template <class T>
__device__ void append_within(const Search<T>& search, int64_t output, int64_t index,
                              bool is_within, int& found) {
  const unsigned votes = __ballot_sync(kAllLanes, is_within);
  const int64_t column = found + votes_before(votes);
  if (is_within && column < search.k) search.indices[output * search.k + column] = index;
  found += __popc(votes);
}

// A warp takes several queries through their item, a row to a lane, until all have k. NaN marks a
// row or a query that is out.
template <int kAxes, class T>
__global__ void __launch_bounds__(kThreads) find_first_points(const Search<T> search) {
  constexpr int kQueries = kHeldPoints<T, kAxes>;
  const Partition& outputs = search.items.output;
  for (int64_t block = warp_in_grid(); block < outputs.block_count(kQueries);
       block += warps_in_grid()) {
    const auto [part, offset] = outputs.locate(block, kQueries);
    const Item item = search.items[part];
    T queries[kQueries][kAxes] = {};
    int found[kQueries] = {};
    int open = 0;
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      const int64_t row = item.query_begin + offset + q;
      const bool is_open = offset + q < item.output.size && search.query_labels.takes_part(row) &&
                           read_point(search.query[row], search.query.width, queries[q]);
      if (!is_open) queries[q][0] = kNaN<T>;
      open += is_open;
    }
    const auto load = [&](int64_t index, T(&values)[kAxes]) {
      const int64_t row = item.corpus.begin + index;
      values[0] = kNaN<T>;
      if (index < item.corpus.size && search.corpus_labels.takes_part(row)) {
        load_point(search.corpus, row, values);
      }
    };
    T next[kAxes] = {};
    load(lane_id(), next);
    for (int64_t first = 0; first < item.corpus.size && open > 0; first += kWarp) {
      T sums[kQueries];
      T least = kNaN<T>;
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        sums[q] = square_between(queries[q], next);
        least = fmin(least, sums[q]);
      }
      load(first + kWarp + lane_id(), next);
      if (!__any_sync(kAllLanes, least <= search.radius)) continue;
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        if (!__any_sync(kAllLanes, sums[q] <= search.radius)) continue;
        append_within(search, item.output.begin + offset + q, item.index_base + first + lane_id(),
                      sums[q] <= search.radius, found[q]);
        if (found[q] < search.k) continue;
        queries[q][0] = kNaN<T>;
        --open;
      }
    }
  }
}

// For all other rows, a warp takes one query.
template <int kLanes, class T>
__global__ void __launch_bounds__(kThreads) find_first_within(const Search<T> search) {
  const int64_t width = search.query.width;
  const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
  for (int64_t output = warp_in_grid(); output < search.items.output.total_size();
       output += warps_in_grid()) {
    const int64_t part = search.items.output.part_of(output);
    if (part < 0 || part == search.items.output.count) continue;
    const Item item = search.items[part];
    if (!search.query_labels.takes_part(item.query_row(output))) continue;
    const TypedRow<T> query = search.query[item.query_row(output)];
    int found = 0;
    for (int64_t first = 0; first < item.corpus.size && found < search.k; first += kWarp) {
      const int64_t index = first + lane_id();
      const int64_t row = item.corpus.begin + (index < item.corpus.size ? index : first);
      T sums[1];
      sums_of_tile<Term::Difference, kLanes>(&query, search.corpus[row], width, aligned, sums);
      const bool is_within = index < item.corpus.size && search.corpus_labels.takes_part(row) &&
                             sums[0] <= search.radius;
      append_within(search, output, item.index_base + index, is_within, found);
    }
  }
}

}  // namespace

template <class T>
void launch_first_within(const Search<T>& search, Device device) {
  const Partition& outputs = search.items.output;
  if (search.query.width <= kWideSpace && search.corpus.stored == Stored::Working) {
    return visit_either<kNarrowSpace, kWideSpace>(
        search.query.width <= kNarrowSpace, [&](auto axes) {
          const int64_t warps = outputs.block_count(kHeldPoints<T, axes.value>);
          find_first_points<axes.value>
              <<<blocks_for(warps * kWarp, kThreads), kThreads, 0, device.stream>>>(search);
        });
  }
  const unsigned blocks = blocks_for(outputs.total_size() * kWarp, kThreads);
  visit_lanes(search.query.width, [&](auto lanes) {
    find_first_within<lanes.value><<<blocks, kThreads, 0, device.stream>>>(search);
  });
}

TORCH_KNN_INSTANTIATE(launch_first_within);

}  // namespace torch_knn::cuda
