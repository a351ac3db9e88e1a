#pragma once

// Which lists a query must read, if its k-th neighbour is at a given distance. docs/recall.md
// explains the rule.

#include <cmath>

#include "kernels/common/index/ivf/search.h"

namespace torch_knn::ivf {

// A search's distance as a length, in which the rule works. Products stay as they are.
TORCH_KNN_PORTABLE inline float length_of(Metric metric, float distance) {
  return metric == Metric::SqEuclidean || metric == Metric::Cosine ? std::sqrt(distance) : distance;
}

// The nearest list, and those whose centroids are within `limit`. Under the inner product, each
// list has `slope` times its radius to spare.
struct Reach {
  float limit;
  float slope;
  int32_t count;
};

// A query's distances to all the centroids. A team works on it together.
template <class Team>
class ListDistances {
 public:
  TORCH_KNN_PORTABLE ListDistances(const Store& store, Metric metric, const float* distances,
                                   float inverse_norm)
      : store_(store), metric_(metric), distances_(distances), inverse_norm_(inverse_norm) {
    float first = kInfinity<float>;
    float second = kInfinity<float>;
    int32_t own = 0;
    TORCH_KNN_UNROLL
    for (int32_t list = Team::rank(); list < size(); list += Team::kSize) {
      const float distance = distances[list];
      if (distance < second) second = distance < first ? first : distance;
      if (distance < first) own = list;
      if (distance < first) first = distance;
    }
    first_ = Team::least(first);
    // The lowest of the members that have it.
    const auto rank = static_cast<float>(Team::rank());
    const bool has_it = Team::least(first == first_ ? rank : kInfinity<float>) == rank;
    nearest_ = Team::sum(has_it ? own : 0);
    second_ = Team::least(has_it ? second : first);
  }

  TORCH_KNN_PORTABLE int32_t nearest() const { return nearest_; }

  // The k-th neighbour's distance, on a scale that is alike for all queries; and back.
  TORCH_KNN_PORTABLE float relative(float kth) const { return (kth - origin()) / unit(); }
  TORCH_KNN_PORTABLE float absolute(float relative) const { return origin() + relative * unit(); }

  // The least `breadth` with which `reach` takes the list.
  TORCH_KNN_PORTABLE float breadth_for(int32_t list, float kth) const {
    const float distance = distances_[list];
    const float gap = is_product() ? (distance - kth) * inverse_norm_ / store_.radius(list)
                                   : (from_centroid_units(distance) - first_length()) / kth;
    if (list == nearest_ || !(gap > 0)) return 0;
    return gap * std::sqrt(static_cast<float>(within(gap, kth).count));
  }

  // Takes the list with the c-th least gap if that gap times √c is at most `breadth`. To stay
  // within `most` lists it may take fewer.
  TORCH_KNN_PORTABLE Reach reach(float kth, float breadth, int64_t most) const {
    constexpr int kHalvings = 6;
    if (!(kth < kInfinity<float>)) return counted({kInfinity<float>, 0, 0});
    float high_gap = breadth;
    Reach high = within(high_gap, kth);
    float low_gap = breadth / std::sqrt(static_cast<float>(high.count));
    Reach low = high.count == 1 ? high : within(low_gap, kth);
    for (int i = 0; i < kHalvings && low.count < high.count && low.count <= most; ++i) {
      const float gap = std::sqrt(low_gap * high_gap);
      const Reach middle = within(gap, kth);
      if (middle.count <= most && gap * std::sqrt(static_cast<float>(middle.count)) <= breadth) {
        low = middle;
        low_gap = gap;
      } else {
        high = middle;
        high_gap = gap;
      }
    }
    return high.count > most ? low : high;
  }

  // Adds the lists whose centroids are about as near as the k-th neighbour. They matter where that
  // lies far beyond the query's own list.
  TORCH_KNN_PORTABLE Reach widened(Reach reach, float kth, float breadth) const {
    if (is_product()) return reach;
    const float limit = to_centroid_units(kth * (1 + std::fmax(0.15F, breadth / 4)));
    return limit > reach.limit ? counted({limit, 0, 0}) : reach;
  }

  TORCH_KNN_PORTABLE bool takes(Reach reach, int32_t list) const {
    const float limit = reach.limit + (is_product() ? reach.slope * store_.radius(list) : 0);
    return list == nearest_ || !(distances_[list] > limit);
  }

 private:
  TORCH_KNN_PORTABLE int32_t size() const { return static_cast<int32_t>(store_.n_lists); }

  TORCH_KNN_PORTABLE bool is_product() const { return metric_ == Metric::InnerProduct; }

  TORCH_KNN_PORTABLE float from_centroid_units(float distance) const {
    return metric_ == Metric::Cosine ? std::sqrt(distance) : distance;
  }

  TORCH_KNN_PORTABLE float to_centroid_units(float length) const {
    return metric_ == Metric::Cosine ? length * length : length;
  }

  TORCH_KNN_PORTABLE float first_length() const { return from_centroid_units(first_); }

  TORCH_KNN_PORTABLE float origin() const { return is_product() ? first_ : 0; }

  // A query may lie on its first centroid.
  TORCH_KNN_PORTABLE float unit() const {
    return is_product() ? store_.radius(nearest_) / inverse_norm_ : from_centroid_units(second_);
  }

  TORCH_KNN_PORTABLE Reach within(float gap, float kth) const {
    if (is_product()) return counted({kth, gap / inverse_norm_, 0});
    return counted({std::fmax(first_, to_centroid_units(first_length() + gap * kth)), 0, 0});
  }

  TORCH_KNN_PORTABLE Reach counted(Reach reach) const {
    int own = 0;
    if (is_product()) {
      TORCH_KNN_UNROLL
      for (int32_t list = Team::rank(); list < size(); list += Team::kSize) {
        own += takes(reach, list) ? 1 : 0;
      }
    } else {
      // Most of a choice's time goes here. These limits take the nearest list anyway.
      TORCH_KNN_UNROLL
      for (int32_t list = Team::rank(); list < size(); list += Team::kSize) {
        own += distances_[list] > reach.limit ? 0 : 1;
      }
    }
    reach.count = Team::sum(own);
    return reach;
  }

  const Store& store_;
  Metric metric_;
  const float* distances_;
  float inverse_norm_;
  float first_ = 0;
  float second_ = 0;
  int32_t nearest_ = 0;
};

// The distances of some queries to all the centroids: Euclidean under `sqeuclidean` too.
struct CentroidTable {
  const float* distances;
  const float* inverse_norms;  // Of the queries, under the inner product.

  template <class Team>
  TORCH_KNN_PORTABLE ListDistances<Team> of(int64_t query, const Store& store,
                                            Metric metric) const {
    return {store, metric, distances + query * store.n_lists,
            inverse_norms ? inverse_norms[query] : 1};
  }
};

}  // namespace torch_knn::ivf
