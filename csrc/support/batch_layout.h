#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/common/problem.h"

namespace torch_knn {

// Describes a batch to kernels, and owns what the description points to. Broadcast inputs are
// indexed, never copied.
class BatchLayout {
 public:
  // `batch` is the broadcast shape, and is not empty of items.
  static BatchLayout dense(const at::Tensor& query, const at::Tensor& corpus,
                           at::IntArrayRef batch);

  // The offsets must already be ordered and in range.
  static BatchLayout ragged(const at::Tensor& query, const at::Tensor& corpus,
                            const at::Tensor& query_ptr, const at::Tensor& corpus_ptr);

  const Items& items() const { return items_; }

 private:
  Items items_ = {};
  at::Tensor query_table_;
  at::Tensor corpus_table_;
};

template <class T>
const T* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<T>() : nullptr;
}

// Views a contiguous [..., rows, width] tensor. `inverse_norms` may be undefined.
template <class T>
RowsView<T> rows_view(const at::Tensor& rows, const at::Tensor& inverse_norms = {}) {
  return {rows.const_data_ptr<T>(), c10::multiply_integers(rows.sizes().slice(0, rows.dim() - 1)),
          rows.size(-1), data_or_null<T>(inverse_norms)};
}

// Calls visitor(T{}) for a tensor of a working dtype.
template <class Visitor>
void visit_dtype(const at::Tensor& tensor, Visitor&& visitor) {
  if (tensor.scalar_type() == at::kDouble) {
    visitor(double{});
  } else {
    visitor(float{});
  }
}

}  // namespace torch_knn
