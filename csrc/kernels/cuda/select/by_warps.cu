#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/select/select.h"
#include "kernels/cuda/select/selector.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 4 * kWarp;
constexpr int kLoadsInFlight = 16;

template <class T>
using WarpfulSelector = LaneSelector<T, 1>;

// A lane's share of a run: every 32nd candidate from `first`, with NaN ranks past the end.

template <class T>
struct ValueRun {
  T ranks[kLoadsInFlight];
  uint32_t first;
  int64_t excluded;

  __device__ ValueRun(const typename ValueRows<T>::Row& row, int64_t first)
      : first(first), excluded(row.excluded) {
    const int left = min(row.length - first, int64_t{kLoadsInFlight * kWarp});
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      ranks[j] = j * kWarp < left ? __ldcs(row.values + first + j * kWarp) : kNaN<T>;
    }
#pragma unroll
    for (T& rank : ranks) rank = fma(rank, T(row.largest ? -1 : 1), T(0));
  }

  // Of the given least rank. Columns ascend, so the first such is the best.
  __device__ Candidate<T> take(T rank) {
    int place = 0;
#pragma unroll
    for (int j = kLoadsInFlight - 1; j >= 0; --j) place = ranks[j] == rank ? j : place;
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) ranks[j] = j == place ? kNaN<T> : ranks[j];
    const uint32_t column = first + place * kWarp;
    return {column == excluded ? kNaN<T> : rank, column};
  }

  __device__ uint32_t least_index() const { return first; }
};

template <class T>
struct CandidateRun {
  T ranks[kLoadsInFlight];
  uint32_t indices[kLoadsInFlight];

  __device__ CandidateRun(const typename CandidateRows<T>::Row& row, int64_t first) {
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      const Candidate<T> loaded = first + j * kWarp < row.length ? row.candidates[first + j * kWarp]
                                                                 : Candidate<T>::padding();
      ranks[j] = loaded.is_padding() ? kNaN<T> : loaded.rank;
      indices[j] = loaded.index;
    }
  }

  __device__ Candidate<T> take(T rank) {
    uint32_t index = Candidate<T>::kNoIndex;
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      index = ranks[j] == rank ? min(index, indices[j]) : index;
    }
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) ranks[j] = indices[j] == index ? kNaN<T> : ranks[j];
    return {rank, index};
  }

  __device__ uint32_t least_index() const { return 0; }
};

template <class Rows>
struct StoredStream {
  Rows rows;

  template <class T>
  __device__ void scan(int64_t number, int64_t split, const SelectPass<T>& pass,
                       WarpfulSelector<T>& selector) const {
    using Run =
        std::conditional_t<std::is_same_v<Rows, ValueRows<T>>, ValueRun<T>, CandidateRun<T>>;
    constexpr int kRun = kLoadsInFlight * kWarp;
    const auto row = rows[number];
    const int64_t runs = ceil_div(ceil_div(row.length, kRun) - split, pass.splits);
    // From both ends inwards, so that the limit falls at once on a sorted row too.
    for (int64_t turn = 0; turn < runs; ++turn) {
      const int64_t place = turn % 2 == 0 ? turn / 2 : runs - 1 - turn / 2;
      Run run(row, (place * pass.splits + split) * kRun + lane_id());
      // Each lane offers its best first, so that few candidates enter only to be displaced.
      while (true) {
        T least = kNaN<T>;
#pragma unroll
        for (const T rank : run.ranks) least = fmin(least, rank);
        if (!__any_sync(kAllLanes, Candidate<T>{least, run.least_index()} < selector.limit)) break;
        selector.offer(run.take(least), pass.space);
      }
    }
  }
};

template <Term kTerm, int kLanes, class T>
struct MeasuredStream {
  Search<T> search;

  __device__ void scan(int64_t number, int64_t split, const SelectPass<T>& pass,
                       WarpfulSelector<T>& selector) const {
    const Item item = search.items[number / search.items.output.max_size];
    const int64_t query_row = item.query_row(number);
    if (!search.query_labels.takes_part(query_row)) return;
    const Row<T> query = search.query[query_row];
    const int64_t width = search.query.width;
    const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
    for (int64_t first = split * kWarp; first < item.corpus.size; first += pass.splits * kWarp) {
      const int64_t index = first + lane_id();
      const int64_t corpus_row = item.corpus.begin + min(index, item.corpus.size - 1);
      const Row<T> row = search.corpus[corpus_row];
      T sum[1];
      sums_of_tile<kTerm, kLanes>(&query, row, width, aligned, sum);
      Candidate<T> candidate = Candidate<T>::padding();
      if (index < item.corpus.size && search.is_eligible(item, number - item.output.begin, index)) {
        const T distance = distance_from_sum(search.metric, sum[0], query, row, width);
        candidate = {rank_of(distance, search.largest), static_cast<uint32_t>(index)};
      }
      selector.offer(candidate, pass.space);
    }
  }
};

template <class Stream, class T>
__global__ void __launch_bounds__(kThreads)
    select_rows(const __grid_constant__ Stream stream, const __grid_constant__ SelectPass<T> pass) {
  // Neighbouring warps take the same split, and so may share a corpus in the cache.
  for (int64_t task = thread_in_grid() / kWarp; task < pass.rows * pass.splits;
       task += threads_in_grid() / kWarp) {
    const int64_t row = task % pass.rows;
    const int64_t split = task / pass.rows;
    auto selector = WarpfulSelector<T>::create(pass.space, 0, 0);
    stream.scan(row, split, pass, selector);
    for (int64_t i = lane_id(); i < pass.places(); i += kWarp) {
      pass.write(row, split, i, selector[i]);
    }
    __syncwarp();
  }
}

template <class Stream, class T>
void launch_stream(const Stream& stream, const SelectPass<T>& pass, Device device) {
  select_rows<<<blocks_for(pass.rows * pass.splits * kWarp, kThreads), kThreads, 0,
                device.stream>>>(stream, pass);
}

}  // namespace

template <class Source, class T>
void launch_warp_select(const Source& source, const SelectPass<T>& pass, Device device) {
  if constexpr (std::is_same_v<Source, Search<T>>) {
    visit_measure<T>(source.metric, source.query.width, [&](auto term, auto lanes) {
      launch_stream(MeasuredStream<term.value, lanes.value, T>{source}, pass, device);
    });
  } else {
    launch_stream(StoredStream<Source>{source}, pass, device);
  }
}

#define TORCH_KNN_SELECT(Source)                                                            \
  template void launch_warp_select(const Source<float>&, const SelectPass<float>&, Device); \
  template void launch_warp_select(const Source<double>&, const SelectPass<double>&, Device)

TORCH_KNN_SELECT(ValueRows);
TORCH_KNN_SELECT(CandidateRows);
TORCH_KNN_SELECT(Search);

}  // namespace torch_knn::cuda
