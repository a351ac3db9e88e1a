#pragma once

// How much scratch a step may take. Larger jobs go in runs. docs/contract.md promises a limit that
// rests on this one budget.

#include <cstdint>

namespace torch_knn::tuning {

inline constexpr int64_t kWorkspaceBytes = 768 << 20;

// Steps that hold other memory beside theirs, or gain little from more, take a share of it.
constexpr int64_t workspace_share(int64_t parts, int64_t of) {
  return kWorkspaceBytes * parts / of;
}

// The distances of the matrix search, unless one tile of queries needs more.
inline constexpr int64_t kMatrixBytes = workspace_share(1, 3);

// The scores of the pruned matrix search, and then its distances.
inline constexpr int64_t kPrunedBytes = workspace_share(2, 3);

}  // namespace torch_knn::tuning
