#pragma once

// Views of rows. T is the working type, in which they are measured. The typed views also know how
// their values are stored, and kernels convert those as they read them.

#include <cmath>

#include "kernels/common/bits.h"

namespace torch_knn {

// The narrow types are read only as float, which holds all their values exactly.
enum class Stored : uint8_t { Working, Float16, BFloat16, Int8, UInt8 };

struct Float16 {
  uint16_t bits;

  TORCH_KNN_PORTABLE explicit operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const uint32_t size = bits & 0x7fffU;
    // Subnormal values go through an integer, since the CPU may be set to flush such floats.
    const uint32_t wide = size < 0x400U ? bits_of(static_cast<float>(size) * 0x1p-24F)
                                        : (size << 13U) + ((size < 0x7c00U ? 112U : 224U) << 23U);
    return from_bits<float>(wide | (bits & 0x8000U) << 16U);
#endif
  }
};

struct BFloat16 {
  uint16_t bits;

  TORCH_KNN_PORTABLE explicit operator float() const {
    return from_bits<float>(uint32_t{bits} << 16U);
  }
};

template <class T>
struct Row {
  const T* values;
  T inverse_norm;  // Under cosine.
};

template <class T>
struct TypedRow {
  const void* data;
  T inverse_norm;
  Stored stored;

  TypedRow() = default;
  TORCH_KNN_PORTABLE TypedRow(const void* data, T inverse_norm, Stored stored = Stored::Working)
      : data(data), inverse_norm(inverse_norm), stored(stored) {}
  TORCH_KNN_PORTABLE TypedRow(Row<T> row)
      : TypedRow(row.values, row.inverse_norm) {}  // NOLINT(*-explicit-*)

  TORCH_KNN_PORTABLE bool is_narrow() const {
    return std::is_same_v<T, float> && stored != Stored::Working;
  }

  // Of a row that is not narrow.
  TORCH_KNN_PORTABLE const T* values() const { return static_cast<const T*>(data); }

  // Calls visitor(values) with a pointer of the stored type.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // A kernel's visitor runs on the device alone.
#endif
  template <class Visitor>
  TORCH_KNN_PORTABLE decltype(auto) visit(Visitor&& visitor) const {
    if constexpr (std::is_same_v<T, float>) {
      if (is_narrow()) {
        if (stored == Stored::BFloat16) return visitor(static_cast<const BFloat16*>(data));
        if (stored == Stored::Float16) return visitor(static_cast<const Float16*>(data));
        if (stored == Stored::Int8) return visitor(static_cast<const int8_t*>(data));
        return visitor(static_cast<const uint8_t*>(data));
      }
    }
    return visitor(values());
  }

  TORCH_KNN_PORTABLE T operator[](int64_t column) const {
    return visit([&](const auto* own) { return static_cast<T>(own[column]); });
  }

  // Threads that share a row each look at every step-th column.
  TORCH_KNN_PORTABLE bool is_finite(int64_t width, int64_t first = 0, int64_t step = 1) const {
    bool all = true;
    for (int64_t column = first; column < width; column += step) {
      all &= std::isfinite((*this)[column]);
    }
    return all;
  }

  // Under Jaccard, the place of the norm holds the row's number of ones.
  TORCH_KNN_PORTABLE T ones() const { return inverse_norm; }
};

template <class T>
struct RowsView {
  const T* values;
  int64_t rows;
  int64_t width;
  const T* inverse_norms;  // Null unless the metric needs them.

  TORCH_KNN_PORTABLE Row<T> operator[](int64_t row) const {
    return {values + row * width, inverse_norms ? inverse_norms[row] : T(1)};
  }

  TORCH_KNN_PORTABLE bool is_finite(int64_t row, int64_t first = 0, int64_t step = 1) const {
    return TypedRow<T>(values + row * width, 1).is_finite(width, first, step);
  }
};

template <class T>
struct TypedRows {
  const void* data = nullptr;
  int64_t rows = 0;
  int64_t width = 0;
  const T* inverse_norms = nullptr;
  Stored stored = Stored::Working;
  uint8_t value_bytes = sizeof(T);

  TypedRows() = default;
  TORCH_KNN_PORTABLE TypedRows(const void* data, int64_t rows, int64_t width,
                               const T* inverse_norms, Stored stored = Stored::Working)
      : data(data),
        rows(rows),
        width(width),
        inverse_norms(inverse_norms),
        stored(stored),
        value_bytes(
            TypedRow<T>(data, 1, stored).visit([](const auto* own) { return sizeof(*own); })) {}
  TORCH_KNN_PORTABLE TypedRows(const RowsView<T>& view)  // NOLINT(*-explicit-*)
      : TypedRows(view.values, view.rows, view.width, view.inverse_norms) {}

  TORCH_KNN_PORTABLE TypedRow<T> operator[](int64_t row) const {
    const int64_t row_bytes = width * value_bytes;
    return {static_cast<const char*>(data) + row * row_bytes,
            inverse_norms ? inverse_norms[row] : T(1), stored};
  }

  // For kernels that have a second form without the branch on the stored type, to spare registers.
  template <bool kMayBeNarrow>
  TORCH_KNN_PORTABLE auto at(int64_t row) const {
    if constexpr (kMayBeNarrow) {
      return (*this)[row];
    } else {
      return RowsView<T>{static_cast<const T*>(data), rows, width, inverse_norms}[row];
    }
  }

  TORCH_KNN_PORTABLE bool is_same(const TypedRows& other) const {
    return data == other.data && rows == other.rows && stored == other.stored;
  }
};

}  // namespace torch_knn
