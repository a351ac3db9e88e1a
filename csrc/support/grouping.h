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

  Grouping(const at::Tensor& labels, int64_t groups) {
    // A radix sort takes a pass for each byte.
    at::ScalarType dtype = groups < kLargest<int32_t> ? at::kInt : at::kLong;
    if (groups < kLargest<int16_t>) dtype = at::kShort;
    at::Tensor sorted;
    std::tie(sorted, order) = labels.flatten().to(dtype).sort(std::optional<bool>(true), 0, false);
    offsets = at::searchsorted(sorted, at::arange(groups + 1, sorted.options()));
  }

  at::Tensor sizes() const { return offsets.diff(); }

  Partition partition() const {
    return {offsets.numel() - 1, order.numel(), offsets.const_data_ptr<int64_t>()};
  }
};

}  // namespace torch_knn
