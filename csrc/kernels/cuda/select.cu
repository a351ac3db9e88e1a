#include "kernels/cuda/measure.cuh"
#include "kernels/cuda/select.h"
#include "kernels/cuda/selector.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kLoadsInFlight = 16;

template <class T>
__device__ Candidate<T> candidate_at(const typename ValueRows<T>::Row& row, int64_t column) {
  return row[column];
}

template <class T>
__device__ Candidate<T> candidate_at(const CandidateRows<T>& row, int64_t column) {
  return row.candidates[column];
}

template <class Rows>
struct StoredStream {
  Rows rows;

  template <class AnySelector, class T>
  __device__ void scan(int64_t number, int64_t split, const SelectPass<T>& pass,
                       AnySelector& selector) const {
    constexpr int kRun = kLoadsInFlight * kWarp;
    const auto row = rows[number];
    const int64_t runs = ceil_div(ceil_div(row.length, kRun) - split, pass.splits);
    // From both ends inwards, so that the limit falls at once on a sorted row too.
    for (int64_t turn = 0; turn < runs; ++turn) {
      const int64_t run = turn % 2 == 0 ? turn / 2 : runs - 1 - turn / 2;
      const int64_t first = (run * pass.splits + split) * kRun + lane_id();
      const int64_t left = row.length - first;
      Candidate<T> loaded[kLoadsInFlight];
      bool promising = false;
#pragma unroll
      for (int j = 0; j < kLoadsInFlight; ++j) {
        loaded[j] =
            j * kWarp < left ? candidate_at<T>(row, first + j * kWarp) : Candidate<T>::padding();
      }
#pragma unroll
      for (const Candidate<T>& candidate : loaded)
        promising |= candidate.rank <= selector.limit.rank;
      if (!__any_sync(kAllLanes, promising)) continue;
#pragma unroll
      for (const Candidate<T>& candidate : loaded) selector.offer(candidate, pass.space);
    }
  }
};

template <Term kTerm, int kLanes, class T>
struct MeasuredStream {
  Search<T> search;

  template <class AnySelector>
  __device__ void scan(int64_t number, int64_t split, const SelectPass<T>& pass,
                       AnySelector& selector) const {
    const Item item = search.items[number / search.items.output.max_size];
    const int64_t query_row = item.query_row(number);
    if (!search.query_labels.takes_part(query_row)) return;
    const Row<T> query = search.query[query_row];
    const int64_t group = search.query_group(query_row);
    const int64_t width = search.query.width;
    const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
    for (int64_t first = split * kWarp; first < item.corpus.size; first += pass.splits * kWarp) {
      const int64_t index = first + lane_id();
      const int64_t corpus_row = item.corpus.begin + min(index, item.corpus.size - 1);
      const Row<T> row = search.corpus[corpus_row];
      T sum[1];
      sums_of_tile<kTerm, kLanes>(&query, row, width, aligned, sum);
      Candidate<T> candidate = Candidate<T>::padding();
      if (index < item.corpus.size && search.corpus_labels.takes_part(corpus_row) &&
          search.groups_allow(group, search.corpus_group(corpus_row)) &&
          !search.is_excluded_self(number - item.output.begin, index)) {
        const T distance = distance_from_sum(search.metric, sum[0], query, row, width);
        candidate = {rank_of(distance, search.largest), static_cast<uint32_t>(index)};
      }
      selector.offer(candidate, pass.space);
    }
  }
};

template <class AnySelector, class Stream, class T>
__global__ void __launch_bounds__(kSelectWarps* kWarp)
    select_rows(const __grid_constant__ Stream stream, const __grid_constant__ SelectPass<T> pass) {
  // Neighbouring warps take the same split, and so may share a corpus in the cache.
  for (int64_t task = thread_in_grid() / kWarp; task < pass.rows * pass.splits;
       task += threads_in_grid() / kWarp) {
    const int64_t row = task % pass.rows;
    const int64_t split = task / pass.rows;
    auto selector = AnySelector::create(pass.space, threadIdx.x / kWarp, kSelectWarps);
    stream.scan(row, split, pass, selector);
    selector.settle(pass.space);
    if (pass.splits == 1) write_selection(selector, pass.output, row, 0);
    for (int64_t i = lane_id(); pass.splits > 1 && i < pass.space.k; i += kWarp) {
      pass.partials[(row * pass.space.k + i) * pass.splits + split] = selector[i];
    }
    __syncwarp();
  }
}

template <class Stream, class T>
void launch_stream(const Stream& stream, const SelectPass<T>& pass, Device device) {
  const int64_t shared = pass.space.fits_lanes() ? 0 : pass.space.shared_bytes(kSelectWarps);
  visit_selector(pass.space, [&](auto selector) {
    select_rows<decltype(selector)>
        <<<pass.blocks, kSelectWarps * kWarp, shared, device.stream>>>(stream, pass);
  });
}

}  // namespace

template <class Source, class T>
void launch_select(const Source& source, const SelectPass<T>& pass, Device device) {
  if constexpr (std::is_same_v<Source, Search<T>>) {
    visit_measure<T>(source.metric, source.query.width, [&](auto term, auto lanes) {
      launch_stream(MeasuredStream<term.value, lanes.value, T>{source}, pass, device);
    });
  } else {
    launch_stream(StoredStream<Source>{source}, pass, device);
  }
}

#define TORCH_KNN_SELECT(Source)                                                       \
  template void launch_select(const Source<float>&, const SelectPass<float>&, Device); \
  template void launch_select(const Source<double>&, const SelectPass<double>&, Device)

TORCH_KNN_SELECT(ValueRows);
TORCH_KNN_SELECT(CandidateRows);
TORCH_KNN_SELECT(Search);

}  // namespace torch_knn::cuda
