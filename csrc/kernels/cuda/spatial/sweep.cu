// A warp sums one query against a run of rows at a time, and offers only the few sums that can
// still matter.

#include "kernels/cuda/select/selector.cuh"
#include "kernels/cuda/spatial/spatial.h"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 128;

template <class T>
__host__ __device__ int64_t column_size(const Search<T>& search) {
  return search.corpus.rows + kSweepRun;
}

// Rows that take no part become NaN, as does the spare run at the end.
template <int kAxes, class T>
__global__ void __launch_bounds__(kThreads) store_by_column(const Search<T> search, T* columns) {
  for (int64_t row = thread_in_grid(); row < column_size(search); row += threads_in_grid()) {
    T values[kAxes] = {};
    const bool takes_part = row < search.corpus.rows && search.corpus_labels.takes_part(row) &&
                            read_point(search.corpus[row], search.corpus.width, values);
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      columns[axis * column_size(search) + row] = takes_part ? values[axis] : kNaN<T>;
    }
  }
}

// The least value that at least `count` lanes do not exceed. Values are not negative.
template <class T>
__device__ T bound_of_lanes(T own, int count) {
  int within = 0;
#pragma unroll
  for (int lane = 0; lane < kWarp; ++lane) within += __shfl_sync(kAllLanes, own, lane) <= own;
  return from_bits<T>(min_lanes(bits_of(within >= count ? own : kInfinity<T>)));
}

template <Term kTerm, int kAxes, class T>
__global__ void __launch_bounds__(kThreads,
                                  sizeof(T) == sizeof(float) && kAxes == kNarrowSpace ? 7 : 3)
    sweep(const __grid_constant__ Search<T> search, const SelectorSpace<T> space,
          const T* __restrict__ columns) {
  __shared__ uint16_t queues[kThreads / kWarp][kSweepRun];
  uint16_t* queue = queues[threadIdx.x / kWarp];
  const Partition& outputs = search.items.output;
  for (int64_t row = warp_in_grid(); row < outputs.total_size(); row += warps_in_grid()) {
    const int64_t part = outputs.part_of(row);
    if (part < 0 || part == outputs.count) continue;
    const Item item = search.items[part];
    const int64_t query_row = item.query_row(row);
    T query[kAxes];
    const bool takes_part = read_point(search.query[query_row], search.query.width, query) &&
                            search.query_labels.takes_part(query_row);
    auto selector = LaneSelector<T, 1>::create(space, 0, 0);
    selector.limit.rank = search.radius;

    for (int64_t first = 0; takes_part && first < item.corpus.size; first += kSweepRun) {
      const T* run = columns + item.corpus.begin + first;
      // The distance function's own order, at this width.
      const auto sum_at = [&](const T* place) {
        T sum = 0;
#pragma unroll
        for (int axis = 0; axis < kAxes; ++axis) {
          sum = add_term<kTerm>(sum, query[axis], place[axis * column_size(search)]);
        }
        return sum;
      };
      const int steps = min(ceil_div(item.corpus.size - first - lane_id(), kWarp), int64_t{kWarp});
      T sums[kWarp];
#pragma unroll
      for (int step = 0; step < kWarp; ++step) sums[step] = sum_at(run + lane_id() + step * kWarp);

      T greatest = greatest_sum(search.metric, selector.limit.rank);
      if (first == 0) {
        // One lane's least sum may be the query's own.
        T least = kInfinity<T>;
#pragma unroll
        for (int step = 0; step < kWarp; ++step) {
          least = step < steps ? fmin(least, sums[step]) : least;
        }
        greatest =
            fmin(greatest, greatest_sum({Metric::SqEuclidean, 0},
                                        bound_of_lanes(least, space.k + search.exclude_self)));
      }
      uint32_t passed = 0;
#pragma unroll
      for (int step = 0; step < kWarp; ++step) {
        if (sums[step] <= greatest) passed |= 1U << step;
      }
      if (steps < kWarp) passed &= (1U << steps) - 1;

      // Gathered into whole warpfuls, they take fewer offers.
      int count = 0;
      __syncwarp();
      for (; __any_sync(kAllLanes, passed != 0); passed &= passed - 1) {
        push_lanes(queue, count, passed != 0, (__ffs(passed) - 1) * kWarp + lane_id());
      }
      __syncwarp();
      for (int start = 0; start < count; start += kWarp) {
        Candidate<T> candidate = Candidate<T>::padding();
        const int place = queue[min(start + lane_id(), count - 1)];
        const int64_t index = first + place;
        if (start + lane_id() < count && !search.is_excluded_self(row - item.output.begin, index)) {
          candidate = {
              distance_from_sum(search.metric, sum_at(run + place), search.query[query_row],
                                search.corpus[item.corpus.begin + index], search.query.width),
              static_cast<uint32_t>(index)};
        }
        selector.offer(candidate, space);
      }
    }
    write_selection(selector, search.output(), row, item.index_base);
  }
}

template <int kAxes, class T>
void launch(const Search<T>& search, T* columns, Device device) {
  store_by_column<kAxes>
      <<<blocks_for(column_size(search), kThreads), kThreads, 0, device.stream>>>(search, columns);
  const unsigned blocks = blocks_for(search.items.output.total_size() * kWarp, kThreads);
  visit_spatial_term(search.metric, [&](auto term) {
    sweep<term.value, kAxes>
        <<<blocks, kThreads, 0, device.stream>>>(search, SelectorSpace<T>(search), columns);
  });
}

}  // namespace

template <class T>
void launch_sweep(const Search<T>& search, T* columns, Device device) {
  visit_either<kNarrowSpace, kWideSpace>(search.query.width <= kNarrowSpace, [&](auto axes) {
    launch<axes.value>(search, columns, device);
  });
}

TORCH_KNN_INSTANTIATE(launch_sweep);

}  // namespace torch_knn::cuda
