#pragma once

#include "kernels/cuda/direct.h"
#include "support/search_path.h"

namespace torch_knn {

// With a larger k, one block of queries would outgrow the scratch.
inline constexpr int64_t kMaxFilterK = 1 << 15;

// Searches through the tensor-core filter; `path` is Mma or Wgmma. The queries that the filter
// cannot serve become the contents of `redo`.
void run_filter(const Search<float>& search, SearchPath path, const cuda::RedoList& redo,
                cuda::Device device);

// The same for a rough request: one scan, whose best row is taken on trust.
void run_rough_filter(const Search<float>& search, SearchPath path, const cuda::RedoList& redo,
                      cuda::Device device);

}  // namespace torch_knn
