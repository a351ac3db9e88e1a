#include <cub/device/device_merge_sort.cuh>

#include "kernels/cuda/each.cuh"
#include "kernels/cuda/spatial.h"

namespace torch_knn::cuda {

template <class T, int kAxes>
cudaError_t sort_points(Point<T, kAxes>* points, int64_t count, void* scratch,
                        size_t& scratch_bytes, Device device) {
  return cub::DeviceMergeSort::SortKeys(scratch, scratch_bytes, points, count,
                                        MortonOrder<T, kAxes>{}, device.stream);
}

#define TORCH_KNN_TREE(T, kAxes)                                                       \
  template cudaError_t sort_points(Point<T, kAxes>*, int64_t, void*, size_t&, Device); \
  template void launch_each(const MakePoints<T, kAxes>&, int64_t, Device);             \
  template void launch_each(const MakeBoxes<T, kAxes>&, int64_t, Device)

TORCH_KNN_TREE(float, kNarrowSpace);
TORCH_KNN_TREE(float, kWideSpace);
TORCH_KNN_TREE(double, kNarrowSpace);
TORCH_KNN_TREE(double, kWideSpace);

}  // namespace torch_knn::cuda
