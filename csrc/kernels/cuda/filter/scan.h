#pragma once

// A scan multiplies a chunk's queries with packed corpus tiles on tensor cores.

#include "kernels/cuda/filter/layout.h"

namespace torch_knn::cuda {

enum class Pass : uint8_t {
  Bound,    // Keep the maxima of lower scores over a sample.
  Collect,  // List every pair whose upper score reaches its query's floor.
  Best,     // Keep the pair with the best lower score. It takes one split, and no groups.
};

struct ScanGrid {
  int sampling;  // One tile in this many is read.
  int splits;    // Thread blocks that share one block of queries.
  int band;      // Query blocks that run together, so that they stay in the L2 cache.
};

struct Scan {
  PackedCorpus corpus;
  Chunk chunk;
  ScanGrid grid;
  bool same_group;
};

// Whether this build holds the kernel for the device.
bool has_wgmma_scan(Device device);
bool has_mma_scan(Device device);

// Whether the wgmma scan loads its queries once, rather than with every corpus tile.
constexpr bool wgmma_keeps_queries(int steps) { return steps <= 16; }

void launch_wgmma_scan(Pass pass, const Scan& scan, Device device);
void launch_mma_scan(Pass pass, const Scan& scan, Device device);

}  // namespace torch_knn::cuda
