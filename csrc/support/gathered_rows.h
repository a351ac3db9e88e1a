#pragma once

#include "kernels/common/row_list.h"
#include "support/aten.h"

namespace torch_knn {

// The memory of a RowList.
class GatheredRows {
 public:
  // Stands for all rows.
  GatheredRows() = default;

  // Empty, on the device of `like`.
  GatheredRows(const at::Tensor& like, int64_t capacity)
      : offsets_(at::zeros({2}, like.options().dtype(at::kLong))),
        rows_(at::empty({capacity}, offsets_.options())) {}

  bool is_all() const { return !offsets_.defined(); }

  // Only on the CPU can the host know.
  bool is_known_empty() const { return !is_all() && offsets_.is_cpu() && list().is_empty(); }

  RowList list() const {
    if (is_all()) return {nullptr, nullptr};
    return {offsets_.mutable_data_ptr<int64_t>(), rows_.mutable_data_ptr<int64_t>()};
  }

  // Waits for the device.
  at::Tensor read() const { return rows_.slice(0, 0, offsets_[1].item<int64_t>()); }

 private:
  at::Tensor offsets_;
  at::Tensor rows_;
};

}  // namespace torch_knn
