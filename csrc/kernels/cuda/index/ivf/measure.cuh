#pragma once

// How a warp measures stored rows, and keeps its query's matches.

#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/index/ivf/coded_row.cuh"
#include "kernels/cuda/index/ivf/scan.h"
#include "kernels/cuda/select/selector.cuh"

namespace torch_knn::cuda {

inline constexpr int kListThreads = kSelectorWarps * kWarp;

struct alignas(8) ListPlace {
  int32_t slot;  // Negative for none.
  int32_t list;
};

template <Term kTerm, int kLanes>
__device__ __forceinline__ float distance_to(const ivf::ListSearch& search, Row<float> query,
                                             ListPlace place) {
  const ivf::Store& store = search.store;
  const bool aligned = is_aligned(search);
  if (store.storage == ivf::Storage::Float32) {
    const Row<float> row =
        place.slot < 0 ? query
                       : Row<float>{store.values(place.slot), store.inverse_norm(place.slot)};
    float sum[1];
    sums_of_tile<kTerm, kLanes>(&query, row, store.width, aligned, sum);
    return distance_from_sum(search.metric, sum[0], query, row, store.width);
  }
  float distance = 0;
#pragma unroll 1
  for (int r = 0; r < kLanes; ++r) {
    const int slot = max(__shfl_sync(kAllLanes, place.slot, r, kLanes), 0);
    const CodedRow row = {&store, slot, __shfl_sync(kAllLanes, place.list, r, kLanes),
                          store.inverse_norm(slot)};
    const float sum = sum_of_pair<kTerm, kLanes>(query, row, store.width, aligned);
    if (threadIdx.x % kLanes == r) {
      distance = ivf::decoded_distance(search.metric, sum, query, row.inverse_norm);
    }
  }
  return distance;
}

template <Term kTerm>
__device__ __forceinline__ float distance_to(const ivf::ListSearch& search, Row<float> query,
                                             ListPlace place) {
  return search.store.width <= kMaxOneLaneWidth
             ? distance_to<kTerm, 1>(search, query, place)
             : distance_to<kTerm, kTeamLanes>(search, query, place);
}

// Each lane passes a place of its own. One copy of this serves every kernel and every metric.
inline __device__ __noinline__ ivf::Match measure_place(const ivf::ListSearch& search,
                                                        int64_t query, ListPlace place) {
  const int64_t id = place.slot < 0 ? -1 : __ldg(search.store.ids + place.slot);
  if (!search.allows(query, id)) place = {-1, 0};
  if (!__any_sync(kAllLanes, place.slot >= 0)) return ivf::Match::padding();
  const Row<float> row = search.query[query];
  float distance;
  if (search.metric == Metric::InnerProduct) {
    distance = distance_to<Term::Product>(search, row, place);
  } else if (search.metric == Metric::Cosine) {
    distance = distance_to<Term::UnitDifference>(search, row, place);
  } else {
    distance = distance_to<Term::Difference>(search, row, place);
  }
  return place.slot < 0 ? ivf::Match::padding()
                        : ivf::Match{distance, static_cast<uint32_t>(place.slot), id};
}

template <class AnySelector>
__device__ void write_matches(const AnySelector& selector, const ivf::ListSearch& search,
                              int64_t query) {
  const ivf::Matches& output = search.output;
  const bool is_finite = __all_sync(kAllLanes, search.query.is_finite(query, lane_id(), kWarp));
  for (int64_t column = lane_id(); column < output.k; column += kWarp) {
    ivf::Match match = selector[column];
    if (!is_finite) match.rank = kNaN<float>;
    output.write(query, column, match);
  }
  __syncwarp();
}

template <class AnySelector>
__device__ void offer_earlier_matches(AnySelector& selector, const SelectorSpace<ivf::ById>& space,
                                      const ivf::ListSearch& search, int64_t query) {
  for (int64_t first = 0; search.continues && first < space.k; first += kWarp) {
    selector.offer(search.output.read(query, first + lane_id()), space);
  }
  selector.settle(space);
}

}  // namespace torch_knn::cuda
