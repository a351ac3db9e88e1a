#pragma once

// Gathers queries into groups. The whole crew makes each call.

#include "kernels/cuda/core/crew.cuh"
#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/exact/refine/refine.h"

namespace torch_knn::cuda {

// A row's squared distance from another, or its unit vector's under cosine.
inline constexpr Term kLengthTerm = Term::UnitDifference;

// The i-th Vec4 of a row's probe. They are spread out, and no column is there twice.
template <class T>
__device__ Vec4<T> probe_of(const TypedRows<T>& rows, int64_t row, int i) {
  constexpr int kVecs = kProbeColumns / kVecSize;
  const int64_t vecs = ceil_div(rows.width, kVecSize);
  if (i >= vecs) return {};
  const TypedRow<T> own = rows[row];
  Vec4<T> vec =
      load_vec4(own, i * max(vecs / kVecs, int64_t{1}) * kVecSize, rows.width, is_aligned(rows));
  for (T& value : vec.values) value *= own.inverse_norm;
  return vec;
}

template <class T>
class QueryGrouper {
 public:
  // With `takes_whole_items`, a group is an item's queries, and its ball holds all the rows.
  __device__ QueryGrouper(const Refinement<T>& refinement, RowList queries, bool takes_whole_items)
      : own_(refinement),
        search_(refinement.work.search),
        queries_(queries.rows),
        count_(queries.offsets[1]),
        takes_whole_items_(takes_whole_items) {}

  // A warpful of leaders at a time, until every query has one. Returns how many groups it used.
  __device__ int run(ResidentCrew& crew) const {
    for (int64_t place = crew.thread(); place < count_; place += crew.threads()) {
      const Reach reach = reach_of(place);
      const bool is_near = takes_whole_items_ || reach.radius < kMostSpread * reach.norm;
      own_.members[place].group = is_near ? Membership::kNoGroup : Membership::kTooFar;
    }
    crew.sync();
    for (int first = 0; first < own_.max_groups; first += kWarp) {
      for (int64_t i = crew.warp(); i < kWarp; i += crew.warps()) {
        elect(first + i, count_ * i / kWarp, count_ * (i + 1) / kWarp);
      }
      crew.sync();
      const int64_t item = own_.groups[first + lane_id()].item;
      if (!__any_sync(kAllLanes, item >= 0)) return first;
      const TypedRow<T> leader = search_.query[own_.groups[first + lane_id()].leader];
      for (int64_t place = crew.warp(); place < count_; place += crew.warps()) {
        join(place, first, item, leader);
      }
      crew.sync();
    }
    return own_.max_groups;
  }

 private:
  // A query joins a leader within this share of its norm, so that the new centre is much nearer
  // than the last. It must also be within this many radii, so that nested clusters come apart.
  static constexpr float kMostSpread = 0.5F;
  static constexpr float kMostRadii = 16;

  __device__ Reach reach_of(int64_t place) const {
    return own_.work.retry.reaches[queries_[place]];
  }

  // The first query in a range that has no group yet.
  __device__ void elect(int group, int64_t begin, int64_t end) const {
    QueryGroup found = {-1, 0, 0, 0, 0, 0, -1};
    for (int64_t first = begin; first < end && found.item < 0; first += kWarp) {
      const int64_t own = first + lane_id();
      const unsigned votes =
          __ballot_sync(kAllLanes, own < end && own_.members[own].group == Membership::kNoGroup);
      if (votes == 0) continue;
      const int64_t place = first + __ffs(votes) - 1;
      found.item = search_.items.output.part_of(queries_[place]);
      found.leader = search_.items[found.item].query_row(queries_[place]);
      found.norm = reach_of(place).norm;
    }
    if (lane_id() == 0) own_.groups[group] = found;
    if (lane_id() < kProbeColumns / kVecSize) {
      reinterpret_cast<Vec4<T>*>(own_.probes + group * kProbeColumns)[lane_id()] =
          probe_of(search_.query, found.leader, lane_id());
    }
  }

  // Each lane brings a leader. Taking the first that is near keeps a cluster together.
  __device__ void join(int64_t place, int first_group, int64_t leader_item,
                       TypedRow<T> leader) const {
    if (own_.members[place].group != Membership::kNoGroup) return;
    const int64_t item = search_.items.output.part_of(queries_[place]);
    if (!__any_sync(kAllLanes, leader_item == item)) return;
    float radius = kInfinity<float>;
    bool is_near = leader_item == item;
    if (!takes_whole_items_) {
      const TypedRow<T> query = search_.query[search_.items[item].query_row(queries_[place])];
      T square[1];
      sums_of_tile<kLengthTerm, kTeamLanes>(&query, leader, search_.query.width,
                                            is_aligned(search_.query), square);
      const Reach reach = reach_of(place);
      const auto length = static_cast<float>(sqrt(square[0]));
      is_near &= length <= fminf(kMostSpread * reach.norm, kMostRadii * reach.radius);
      // The margins are for the rounding and the underflow of this length, and of each row's.
      radius = (length + reach.radius) * (1 + 0x1p-10F) + 0x1p-60F;
    }
    if (lane_id() != __ffs(__ballot_sync(kAllLanes, is_near)) - 1) return;
    QueryGroup& group = own_.groups[first_group + lane_id()];
    atomicMax(reinterpret_cast<int*>(&group.radius), __float_as_int(radius));
    own_.members[place] = {first_group + lane_id(), atomicAdd(&group.queries, 1)};
  }

  const Refinement<T>& own_;
  const Search<T>& search_;
  const int64_t* queries_;
  int64_t count_;
  bool takes_whole_items_;
};

}  // namespace torch_knn::cuda
