#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/distance/pairs.h"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 256;

template <int kLanes, class T>
__global__ void __launch_bounds__(kThreads)
    compute_inverse_norms(TypedRows<T> view, T* results, const unsigned long long* users) {
  if (users && *users == 0) return;
  for_each_team<kLanes>(view.rows, [&](int64_t row, bool writes) {
    const T result = inverse_norm<kLanes>(view[row], view.width, is_aligned(view));
    if (writes) results[row] = result;
  });
}

template <Term kTerm, int kLanes, class T>
__global__ void __launch_bounds__(kThreads) measure_pairs(Pairs<T> pairs, T* distances) {
  const int64_t width = pairs.query.width;
  const bool aligned = is_aligned(pairs.query) && is_aligned(pairs.corpus);
  for_each_team<kLanes>(pairs.count(), [&](int64_t pair, bool writes) {
    const PairRows rows = pairs.rows(pair);
    TypedRow<T> query = pairs.query[rows.query];
    TypedRow<T> row = rows.corpus < 0 ? query : pairs.corpus[rows.corpus];
    if (kTerm == Term::UnitDifference && !pairs.query.inverse_norms) {
      query.inverse_norm = inverse_norm<kLanes>(query, width, aligned);
      row.inverse_norm = inverse_norm<kLanes>(row, width, aligned);
    }
    const T sum = sum_of_pair<kTerm, kLanes>(query, row, width, aligned);
    if (!writes) return;
    const T distance = distance_from_sum(pairs.metric, sum, query, row, width);
    distances[pair] = rows.corpus < 0 ? pairs.at_padding(pair, distance) : distance;
  });
}

}  // namespace

template <class T>
void launch_inverse_norms(const TypedRows<T>& view, T* inverse_norms,
                          const unsigned long long* users, Device device) {
  // Even a block that leaves at once takes time.
  const unsigned most = users ? 8 * device.multiprocessors : kLargest<unsigned>;
  visit_lanes(view.width, [&](auto lanes) {
    const unsigned blocks = std::min(blocks_for(view.rows * lanes, kThreads), most);
    compute_inverse_norms<lanes.value>
        <<<blocks, kThreads, 0, device.stream>>>(view, inverse_norms, users);
  });
}

template <class T>
void launch_pair_distances(const Pairs<T>& pairs, T* distances, Device device) {
  visit_measure<T>(pairs.metric, pairs.query.width, [&](auto term, auto lanes) {
    measure_pairs<term.value, lanes.value>
        <<<blocks_for(pairs.count() * lanes, kThreads), kThreads, 0, device.stream>>>(pairs,
                                                                                      distances);
  });
}

TORCH_KNN_INSTANTIATE(launch_inverse_norms);
TORCH_KNN_INSTANTIATE(launch_pair_distances);

}  // namespace torch_knn::cuda
