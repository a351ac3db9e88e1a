#pragma once

#include "kernels/common/order.h"

namespace torch_knn {

// The rows of a given matrix, as candidates. NaN precedes nothing, so it is never selected.
template <class T>
struct ValueRows {
  const T* values;
  int64_t columns;
  const int64_t* lengths;  // Null if rows are whole. Values out of range are clamped.
  int64_t diagonal_rows;   // Of each matrix, if its diagonal is excluded; otherwise 0.
  bool largest;

  struct Row {
    const T* values;
    int64_t length;
    int64_t excluded;
    bool largest;

    TORCH_KNN_PORTABLE Candidate<T> operator[](int64_t column) const {
      return {column == excluded ? kNaN<T> : rank_of(values[column], largest),
              static_cast<uint32_t>(column)};
    }
  };

  TORCH_KNN_PORTABLE Row operator[](int64_t row) const {
    const int64_t length = lengths && lengths[row] < columns ? lengths[row] : columns;
    return {values + row * columns, length > 0 ? length : 0,
            diagonal_rows > 0 ? row % diagonal_rows : -1, largest};
  }
};

}  // namespace torch_knn
