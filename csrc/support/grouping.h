#pragma once

#include "kernels/common/items.h"
#include "support/aten.h"

namespace torch_knn {

// The places of some labels, sorted by label and otherwise in order. Negative labels are in no
// group. Where the labels are chosen rows, this is the reverse adjacency: who chose each row. A sum
// over it needs no atomics, and so repeats.
struct Grouping {
  at::Tensor order;
  at::Tensor offsets;  // Into `order`; one more than there are groups.

  // The labels' device must be current.
  Grouping(const at::Tensor& labels, int64_t groups);

  at::Tensor sizes() const { return offsets.diff(); }

  Partition partition() const {
    return {offsets.numel() - 1, order.numel(), offsets.const_data_ptr<int64_t>()};
  }
};

}  // namespace torch_knn
