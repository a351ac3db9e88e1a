#pragma once

#include "kernels/common/points/farthest.h"
#include "kernels/common/spatial/tree.h"
#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

inline constexpr int kMaxSamplingThreads = 1024;

// As many points, with their gaps, as fit in 36 of a thread's registers.
template <class T, int kAxes>
inline constexpr int kHeldPoints = (kAxes == kNarrowSpace ? 32 : 16) / sizeof(T);

// In all of these, rows of up to kWideSpace columns must be of the working type.

// A thread block takes an item through all its steps, in registers if it fits.
template <class T>
void launch_farthest_by_items(const Farthest<T>& work, Device device);

// Takes the first `steps` samples, in a launch for each. `bests` [2][items][shares] carries the
// shares' results to the next. The gaps are left without the last sample.
template <class T>
void launch_farthest_by_steps(const Farthest<T>& work, int64_t steps, int shares,
                              Candidate<T>* bests, Device device);

// A branch is a box of the tree's second level, over a warp's worth of leaves.
inline constexpr int64_t kBranchPlaces = int64_t{kWarp} * kWarp;

// A box may hold rows of several items. Each has a slot for it, at the sum of their two numbers.
TORCH_KNN_PORTABLE inline int64_t box_slots(const Partition& items, int64_t places_per_box) {
  return items.total_size() / places_per_box + items.count;
}

struct BucketCounts {
  CrewCounts crew;
  int finished_items;
};

// The first sample is taken already.
template <class T>
struct FarthestBuckets {
  Farthest<T> work;
  Tree<T, kNarrowSpace> tree;
  uint32_t* places;  // By row.
  T* gaps;           // By place.
  // The farthest row in each slot.
  Candidate<T>* leaves;
  Candidate<T>* branches;
  Span* rounds;  // By item: the steps of its last round. They begin at -1 once it is finished.
  BucketCounts* counts;
};

template <class T>
void launch_farthest_by_buckets(const FarthestBuckets<T>& buckets, Device device);

// Under sqeuclidean. It writes only the indices that it finds.
template <class T>
void launch_first_within(const Search<T>& search, Device device);

}  // namespace torch_knn::cuda
