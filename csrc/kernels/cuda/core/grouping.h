#pragma once

// Grouping's sort. Unlike ATen's, it passes only over the bits that a label can have.

#include <cstddef>

#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

struct GroupingSort {
  int count;
  int groups;
  // Two buffers of each, for the passes to alternate between.
  uint32_t* keys[2];
  int* places[2];
  void* scratch;
  size_t scratch_bytes;
};

size_t grouping_scratch_bytes(const GroupingSort& sort);

// Label is int32_t or int64_t.
template <class Label>
void launch_grouping(const GroupingSort& sort, const Label* labels, int64_t* order,
                     int64_t* offsets, Device device);

}  // namespace torch_knn::cuda
