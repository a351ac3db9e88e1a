#pragma once

// A softmin's pairs by the distance function, with one other row to each lane of a warp.

#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/softmin/softmin.h"

namespace torch_knn::cuda {

// Some consecutive rows of one side against a lane's row of the other. Offsets count within the
// item, and a lane without a row has -1.
template <Term kTerm, int kOwn, class T>
struct WarpPairs {
  int64_t own_rows[kOwn];  // Past the end of the item, the last one again.
  int64_t other_row;
  T distances[kOwn];
  T costs[kOwn];

  __device__ __forceinline__ WarpPairs(const Softmin<T>& softmin, Side side, int64_t number,
                                       int64_t first, int64_t other) {
    const Search<T>& search = softmin.search;
    const Item item = search.items[number];
    const bool is_query = side == Side::Query;
    const Span own_part = is_query ? item.output : item.corpus;
    other_row = (is_query ? item.corpus : item.output).begin + max(other, int64_t{0});
    TypedRow<T> own[kOwn];
    bool is_eligible[kOwn];
    bool has_any = false;
#pragma unroll
    for (int r = 0; r < kOwn; ++r) {
      own_rows[r] = own_part.begin + min(first + r, own_part.size - 1);
      own[r] = softmin.rows(side)[own_rows[r]];
      is_eligible[r] =
          other >= 0 && first + r < own_part.size &&
          search.is_eligible(item, is_query ? first + r : other, is_query ? other : first + r);
      has_any |= is_eligible[r];
      distances[r] = costs[r] = kInfinity<T>;
    }
    if (!__any_sync(kAllLanes, has_any)) return;
    const TypedRow<T> theirs = softmin.rows(opposite(side))[other_row];
    T sums[kOwn];
    sums_of_tile<kTerm, kTeamLanes>(own, theirs, search.query.width,
                                    is_aligned(search.query) && is_aligned(search.corpus), sums);
#pragma unroll
    for (int r = 0; r < kOwn; ++r) {
      if (!is_eligible[r]) continue;
      distances[r] = distance_from_sum(product_metric(search.metric), sums[r], own[r], theirs,
                                       search.query.width);
      costs[r] = softmin.cost(distances[r], softmin.biases[is_query ? other_row : own_rows[r]]);
    }
  }

  __device__ __forceinline__ PairGrad<T> grad(const SoftminUpstream<T>& work, Side side, int r,
                                              T rate) const {
    return {work.weights(side == Side::Query ? own_rows[r] : other_row).at(costs[r], rate),
            distances[r], work.softmin.rows(side)[own_rows[r]].inverse_norm,
            work.softmin.rows(opposite(side))[other_row].inverse_norm};
  }

 private:
  // Tells the compiler which metrics cannot occur.
  __device__ static Metric product_metric(Metric metric) {
    if (kTerm == Term::Product) return {Metric::InnerProduct, 0};
    if (kTerm == Term::UnitDifference) return {Metric::Cosine, 0};
    return {metric == Metric::Euclidean ? Metric::Euclidean : Metric::SqEuclidean, 0};
  }
};

// The first of each kLanes lanes gets the sum of them all.
template <int kLanes, class T>
__device__ __forceinline__ SoftSum<T> merge_lanes(SoftSum<T> own, T rate) {
  const T least = reduce_lanes<kLanes>(own.base, [](T a, T b) { return fmin(a, b); });
  if (least < own.base) own.lower_to(least, rate);
  return {least, sum_lanes<kLanes>(own.sum), sum_lanes<kLanes>(own.moment)};
}

}  // namespace torch_knn::cuda
