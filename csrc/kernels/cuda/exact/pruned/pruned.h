#pragma once

// The search for many neighbours among wide rows. A rerank would read each of a query's rows from
// memory. Here a block of queries shares them in shared memory, and each measures only those that
// the scores do not rule out. docs/methods/exact.md has the method.

#include "kernels/cuda/exact/filter/steps.h"

namespace torch_knn::cuda {

// A thread block takes this many queries against a tile.
inline constexpr int kPrunedQueries = 64;
// One block of columns of the tile's rows, and a total and a place for each pair.
inline constexpr int kPrunedSharedBytes =
    kTileRows * (kSumBlock * sizeof(float) + kPrunedQueries * (sizeof(double) + 1));

// Replaces the products of the chunk's first queries with ranks, or with NaN where a pair is ruled
// out. The corpus must have over 16 columns, and packed in its own order.
void launch_measure_pruned(const FilterWork<float>& work, ProductMatrix matrix, int64_t queries,
                           Device device);

}  // namespace torch_knn::cuda
