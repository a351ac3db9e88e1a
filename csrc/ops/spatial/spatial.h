#pragma once

// The search in few dimensions.

#include "kernels/common/spatial/tree.h"
#include "support/parallel_for.h"

namespace torch_knn {

// `like` is on the search's device.

template <class T>
void run_cpu_spatial_search(const Search<T>& search, const at::Tensor& like);

template <class T>
void run_cuda_spatial_search(const Search<T>& search, const at::Tensor& like, cuda::Device device);

// Without a tree, for small items.

template <class T>
void run_cuda_sweep(const Search<T>& search, const at::Tensor& like);

// Puts each part's points in the order of a k-d tree, whose leaves are 2^leaf_bits aligned places.
template <class T, int kAxes>
void order_points_on_cpu(Point<T, kAxes>* points, const Partition& parts, unsigned leaf_bits);

// Owns a tree of some rows.
template <class T, int kAxes>
class SpatialIndex {
 public:
  // order(points) puts each item's points in the order of the leaves.
  template <class Order>
  SpatialIndex(const TypedRows<T>& rows, Labels labels, const Partition& parts,
               const at::Tensor& like, unsigned fan_bits, const Order& order)
      : points_(like, rows.rows),
        boxes_(like, rows.rows / ((1U << fan_bits) - 1) + Tree<T, kAxes>::kMaxLevels),
        tree_{points_.data(), boxes_.data(), fan_bits, {}} {
    const int64_t fan = 1U << fan_bits;
    int64_t children = rows.rows;
    parallel_for(like, children, 16, MakePoints<T, kAxes>{rows, labels, parts, points_.data()});
    order(points_.data());
    for (int level = 0; level == 0 || children > fan; ++level) {
      const int64_t count = ceil_div(children, fan);
      tree_.level_starts[level + 1] = tree_.level_starts[level] + count;
      parallel_for(like, count, 8 * fan,
                   MakeBoxes<T, kAxes>{tree_, level, children, boxes_.data()});
      children = count;
    }
  }

  const Tree<T, kAxes>& tree() const { return tree_; }

 private:
  Buffer<Point<T, kAxes>> points_;
  Buffer<Box<T, kAxes>> boxes_;
  Tree<T, kAxes> tree_;
};

}  // namespace torch_knn
