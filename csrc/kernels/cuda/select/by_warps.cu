#include "kernels/cuda/select/warp_pass.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kLoadsInFlight = 16;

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

}  // namespace

template <class Source, class T>
void launch_warp_select(const Source& source, const SelectPass<T>& pass, Device device) {
  launch_warp_pass(StoredStream<Source>{source}, pass, device);
}

#define TORCH_KNN_SELECT(Source)                                                            \
  template void launch_warp_select(const Source<float>&, const SelectPass<float>&, Device); \
  template void launch_warp_select(const Source<double>&, const SelectPass<double>&, Device)

TORCH_KNN_SELECT(ValueRows);
TORCH_KNN_SELECT(CandidateRows);

}  // namespace torch_knn::cuda
