#pragma once

// When sums over all pairs go by windows on tensor cores, and how large those are.

#include "kernels/common/problem.h"
#include "tuning/device_profile.h"

namespace torch_knn::tuning {

// Queries and rows include their padding.
struct WindowSize {
  int64_t items;
  int64_t queries;
  int64_t rows;
};

// A window without weights keeps one bit for each pair, and so may be larger.
WindowSize window_size(const Pairs<float>& pairs, bool has_weights);

bool gradient_uses_windows(const Pairs<float>& pairs, const DeviceProfile& gpu);

// This goes by the size of an item alone. A softmin's backward must find the very distances that
// its forward did, though vmap may have given it another batch.
bool softmin_uses_windows(const Pairs<float>& pairs, const DeviceProfile& gpu);

// Into how many splits to cut `turns`, so that `tasks` times as many finish soonest.
int splits_for(int64_t tasks, int64_t turns, int multiprocessors);

}  // namespace torch_knn::tuning
