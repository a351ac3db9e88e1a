#pragma once

#include <algorithm>
#include <array>

#include "kernels/common/problem.h"
#include "support/aten.h"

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

// Positions in this are those of Stored.
inline constexpr std::array kStoredDtypes = {at::kFloat, at::kHalf, at::kBFloat16, at::kChar,
                                             at::kByte};

// Working, unless kernels can read the dtype as float32 without a copy.
inline Stored stored_as(at::ScalarType dtype) {
  return static_cast<Stored>((std::ranges::find(kStoredDtypes, dtype) - kStoredDtypes.begin()) %
                             std::ssize(kStoredDtypes));
}

inline bool is_narrow(const at::Tensor& rows) {
  return stored_as(rows.scalar_type()) != Stored::Working;
}

// Rows that kernels can read as this working dtype.
inline at::Tensor readable(const at::Tensor& rows, at::ScalarType working) {
  return working == at::kFloat && is_narrow(rows) ? rows : rows.to(working);
}

// Views rows that may be narrow.
template <class T>
TypedRows<T> typed_rows(const at::Tensor& rows, const at::Tensor& inverse_norms = {}) {
  const Stored stored = std::is_same_v<T, float> ? stored_as(rows.scalar_type()) : Stored::Working;
  return {stored == Stored::Working ? rows.const_data_ptr<T>() : rows.const_data_ptr(),
          c10::multiply_integers(rows.sizes().slice(0, rows.dim() - 1)), rows.size(-1),
          data_or_null<T>(inverse_norms), stored};
}

// Calls visitor(T{}) with the working type of a tensor.
template <class Visitor>
void visit_dtype(const at::Tensor& tensor, Visitor&& visitor) {
  if (tensor.scalar_type() == at::kDouble) {
    visitor(double{});
  } else {
    visitor(float{});
  }
}

}  // namespace torch_knn
