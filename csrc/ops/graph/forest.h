#pragma once

#include "kernels/common/graph/forest.h"
#include "support/aten.h"

namespace torch_knn::graph {

struct Forest {
  at::Tensor orders;  // int32 [trees, rows]
  at::Tensor splits;  // int32 [trees, leaves, 4]

  // Grows all the trees together, until leaves have at most `leaf_size` of the contiguous float32
  // rows. `members` [trees, count] names each one's, and becomes its order.
  static Forest grow(const at::Tensor& rows, const at::Tensor& members, int64_t leaf_size,
                     uint64_t key);

  Trees trees() const;
};

}  // namespace torch_knn::graph
