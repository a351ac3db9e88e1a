#pragma once

// The distances of given pairs, and their gradients.

#include "kernels/common/problem.h"
#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

// With `users`, a count on the device, it does nothing if that is 0.
template <class T>
void launch_inverse_norms(const TypedRows<T>& view, T* inverse_norms,
                          const unsigned long long* users, Device device);

// Needs no inverse norms: it computes those of the rows that it reads.
template <class T>
void launch_pair_distances(const Pairs<T>& pairs, T* distances, Device device);

// Both gradients in one pass, by atomic additions.
template <class T>
void launch_scatter_gradients(const PairGradients<T>& work, Device device);

// Each pair's row on one side, or -1 for padding.
template <class T>
struct FindOwners {
  Pairs<T> pairs;
  Side side;
  int64_t* owners;

  TORCH_KNN_PORTABLE void operator()(int64_t pair) const {
    const PairRows rows = pairs.rows(pair);
    owners[pair] = side == Side::Query && rows.corpus >= 0 ? rows.query : rows.corpus;
  }
};

// One gradient in a fixed order. `by_owner` cuts `order` into each row's pairs.
template <class T>
void launch_gather_gradient(const PairGradients<T>& work, Side side, Partition by_owner,
                            const int64_t* order, Device device);

}  // namespace torch_knn::cuda
