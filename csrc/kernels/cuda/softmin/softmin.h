#pragma once

// The three ways to a softmin and its gradients. docs/methods/softmin.md has the method.

#include "kernels/common/softmin/softmin.h"
#include "kernels/cuda/distance/window.h"

namespace torch_knn::cuda {

// For few columns: a thread holds a row, and a block of them walks the other side's.

inline constexpr int64_t kMaxThreadWidth = 16;
inline constexpr int kSoftminThreads = 128;

template <class T>
void launch_softmin_by_threads(const SoftminSums<T>& work, Device device);

template <class T>
void launch_softmin_gradient_by_threads(const SoftminGradient<T>& work, Device device);

// For any rows: a warp holds a few, and measures them against 32 others at a time.

inline constexpr int kWarpRows = 4;

template <class T>
void launch_softmin_by_warps(const SoftminSums<T>& work, Device device);

template <class T>
void launch_softmin_gradient_by_warps(const SoftminGradient<T>& work, Device device);

// On tensor cores, a window at a time.

struct SoftminWindow {
  Window window;
  // For each packed corpus row.
  float* units;
  float* squares;
  float* biases;    // +inf for padding and masked rows.
  int64_t* groups;  // Null without groups.
  int splits;       // Of the window's corpus tiles.
  bool uses_wgmma;

  // Of one split.
  TORCH_KNN_PORTABLE int64_t tasks() const {
    return window.items.size * (window.query.taken.size / kWindowQueryRows);
  }
};

// After the corpus rows were packed.
void launch_pack_terms(const SoftminWindow& window, const Softmin<float>& softmin, Device device);

// Fills `partials`, [split][item][taken query], with all pairs but those that it marks as near.
void launch_softmin_scan(const SoftminWindow& window, const Softmin<float>& softmin,
                         SoftSum<float>* partials, Device device);

// Adds the partials and the near pairs to the queries' sums. An item's first window starts those.
void launch_softmin_near(const SoftminWindow& window, const SoftminSums<float>& work,
                         const SoftSum<float>* partials, Device device);

// Fills the window's weights and near pairs. Under the Euclidean metric, the weights for the rows'
// gradients are divided by the distances, and so do not serve the biases'.
void launch_softmin_weights(const SoftminWindow& window, const SoftminUpstream<float>& work,
                            bool is_for_rows, Device device);

void launch_softmin_near_gradients(const Window& window, const SoftminUpstream<float>& work,
                                   WindowGradients gradients, Device device);

}  // namespace torch_knn::cuda
