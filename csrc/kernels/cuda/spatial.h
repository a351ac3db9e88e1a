#pragma once

#include "kernels/common/spatial.h"
#include "kernels/cuda/selector_space.h"

namespace torch_knn::cuda {

inline constexpr unsigned kSpatialFanBits = 5;  // A lane for each child.
inline constexpr int kSpatialWarps = 4;

// With null scratch, this only sets `scratch_bytes`.
template <class T, int kAxes>
cudaError_t sort_points(Point<T, kAxes>* points, int64_t count, void* scratch,
                        size_t& scratch_bytes, Device device);

template <class T, int kAxes>
void launch_spatial_search(const Search<T>& search, const Tree<T, kAxes>& tree,
                           const SelectorSpace<T>& space, int64_t blocks, Device device);

}  // namespace torch_knn::cuda
