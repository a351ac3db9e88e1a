#pragma once

#include "kernels/common/points/farthest.h"
#include "kernels/common/spatial/tree.h"
#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

inline constexpr int kMaxSamplingThreads = 1024;

// As many points, with their gaps, as fit in 36 of a thread's registers.
template <class T, int kAxes>
inline constexpr int kHeldPoints = (kAxes == kNarrowSpace ? 32 : 16) / sizeof(T);

// A thread block takes an item through all its steps, in registers if it fits.
template <class T>
void launch_farthest_by_items(const Farthest<T>& work, Device device);

// Takes the first `steps` samples, in a launch for each. `bests` [2][items][shares] carries the
// shares' results to the next. The gaps are left without the last sample.
template <class T>
void launch_farthest_by_steps(const Farthest<T>& work, int64_t steps, int shares,
                              Candidate<T>* bests, Device device);

// The two rows of some part of an item that are farthest from the samples.
template <class T>
struct FarthestTwo {
  Candidate<T> first;
  Candidate<T> second;
};

template <class T>
struct FarthestBuckets {
  Farthest<T> work;
  int64_t taken;  // By launch_farthest_by_steps; at least 1.
  Tree<T, kNarrowSpace> tree;
  T* gaps;                 // By place in the tree.
  FarthestTwo<T>* leaves;  // At the sum of the leaf's number and the item's.
};

template <class T>
void launch_farthest_by_buckets(const FarthestBuckets<T>& buckets, Device device);

// Under sqeuclidean. It writes only the indices that it finds.
template <class T>
void launch_first_within(const Search<T>& search, Device device);

}  // namespace torch_knn::cuda
