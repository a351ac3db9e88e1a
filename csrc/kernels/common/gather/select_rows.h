#pragma once

#include "kernels/common/divisor.h"

namespace torch_knn {

// Copies rows of any dtype in units of kBytes, which hold whole values. An item is one unit.
template <int kBytes>
struct SelectRows {
  struct alignas(kBytes) Unit {
    char bytes[kBytes];
  };

  const void* table;
  int64_t table_rows;
  int64_t row_stride;  // Like the next two, in units.
  int64_t unit_stride;
  Divisor width;
  const int64_t* rows;
  const char* fillers;  // A value for each of `rows`; or null, to clamp those out of range.
  int value_bytes;
  void* selected;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t place = item / width;
    const int64_t row = rows[place];
    const int64_t clamped = row < 0 ? 0 : row < table_rows ? row : table_rows - 1;
    Unit unit;
    if (fillers && (row < 0 || row >= table_rows)) {
      const char* filler = fillers + place * value_bytes;
      for (unsigned i = 0; i < kBytes; ++i) unit.bytes[i] = filler[i & (value_bytes - 1U)];
    } else {
      const int64_t column = item - place * width;
      unit = static_cast<const Unit*>(table)[clamped * row_stride + column * unit_stride];
    }
    static_cast<Unit*>(selected)[item] = unit;
  }
};

}  // namespace torch_knn
