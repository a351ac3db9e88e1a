#pragma once

#include "kernels/common/spatial/tree.h"
#include "kernels/cuda/select/selector_space.h"

namespace torch_knn::cuda {

inline constexpr unsigned kSpatialFanBits = 5;  // A lane for each child.

template <class T, int kAxes>
int64_t ordering_bytes(const Partition& parts);

template <class T, int kAxes>
void order_points(Point<T, kAxes>* points, const Partition& parts, char* scratch, Device device);

// A sweep measures all pairs, from a copy of the corpus that is stored by column.

inline constexpr int kSweepRun = kWarp * kWarp;

template <class T>
int64_t sweep_values(const Search<T>& search) {
  return (search.corpus.rows + kSweepRun) *
         (search.corpus.width <= kNarrowSpace ? kNarrowSpace : kWideSpace);
}

template <class T>
void launch_sweep(const Search<T>& search, T* columns, Device device);

template <class T, int kAxes>
void launch_spatial_search(const Search<T>& search, const Tree<T, kAxes>& tree,
                           const SelectorGrid<T>& grid, Device device);

}  // namespace torch_knn::cuda
