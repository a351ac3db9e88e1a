#pragma once

#include <cstdint>

namespace torch_knn {

// "Filter" is the device's best filter. Those from Mma to Skip are for CUDA alone. The last three
// are recorded but not forced: two methods of a graph, and an index's search for a recall.
enum class SearchPath : uint8_t {
  Auto,
  Direct,
  Filter,
  Spatial,
  Mma,
  Wgmma,
  Sweep,
  Stream,
  Matrix,
  Int8,
  Fused,
  Nearest,
  Pruned,
  Skip,
  Ivf,
  NnDescent,
  Index
};

}  // namespace torch_knn
