#pragma once

// The search of a few queries against many rows. It reads each row once, as it is stored, and
// converts it in registers. Of each set of rows it keeps the two best upper scores.
// docs/methods/exact.md has the method.

#include "kernels/cuda/exact/filter/steps.h"
#include "kernels/cuda/select/selector_space.h"

namespace torch_knn::cuda {

inline constexpr int kFusedSetRows = kWarp;
inline constexpr int kMaxFusedK = kMaxLaneK;
// A warp takes this many bytes of each row at a time.
inline constexpr int kFusedSliceBytes = 128;
// The queries of one matrix instruction, and the most that a warp takes.
inline constexpr int kFusedGroupQueries = 8;
inline constexpr int kMaxFusedQueries = 128;

// An upper score is the row's factor times the product, plus `margin` times the row's weight, plus
// its bias. A neighbour at rank r scores at least base - slope * r, where r is squared if the
// metric is Euclidean.
struct FusedQuery {
  double base;
  double slope;
  int64_t group;
  float margin;
  QueryState state;
};

// Keys order as their scores do. The low bits of the best one hold its row within the set.
struct alignas(8) SetKeys {
  uint32_t best;
  uint32_t second;
};

struct FusedWork {
  Search<float> search;  // Under cosine, it gets the queries' norms, and never reads the rows'.
  FallbackList fallback;
  const QuantParams* params;
  const float* centre;  // Padded to whole slices.
  int slices;
  int warp_queries;  // 8, 32, 64 or 128.
  int64_t slots;     // The queries, in whole warps' shares.
  int64_t sets;
  float* scale;
  // Both have the columns in the order in which lanes read them.
  float* packed_centre;
  char* packed_queries;
  FusedQuery* queries;
  SetKeys* keys;  // [query][set]

  TORCH_KNN_PORTABLE int padded_width() const {
    return slices * kFusedSliceBytes / search.corpus.value_bytes;
  }
};

void launch_prepare_fused(const FusedWork& work, Device device);
void launch_fused_scan(const FusedWork& work, Device device);

// Measures the rows that may be neighbours, and writes the results.
void launch_fused_rerank(const FusedWork& work, Device device);

}  // namespace torch_knn::cuda
