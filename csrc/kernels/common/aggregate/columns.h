#pragma once

// The run of a row's columns that one thread reads, sums and writes.

#include "kernels/common/rows.h"

namespace torch_knn {

template <class Value>
using SumOf = std::conditional_t<std::is_same_v<Value, double>, double, float>;

// To the nearest, and ties to even.
template <class Value>
TORCH_KNN_PORTABLE Value rounded_to(SumOf<Value> value) {
  if constexpr (std::is_floating_point_v<Value>) {
    return value;
  } else if constexpr (std::is_same_v<Value, BFloat16>) {
    const uint32_t bits = bits_of(value);
    const uint32_t rounded = (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U;
    return {static_cast<uint16_t>(std::isnan(value) ? 0x7fc0U : rounded)};
  } else {
#ifdef __CUDA_ARCH__
    Float16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
    return half;
#else
    const uint32_t size = bits_of(std::abs(value));
    uint32_t half = (size - (112U << 23U) + 0xfffU + (size >> 13U & 1U)) >> 13U;
    // The last place of 0.5 is that of a subnormal half, so this sum does the rounding.
    if (size < bits_of(0x1p-14F)) half = bits_of(std::abs(value) + 0.5F) - bits_of(0.5F);
    if (size >= bits_of(65520.0F)) half = std::isnan(value) ? 0x7e00U : 0x7c00U;
    return {static_cast<uint16_t>(half | (bits_of(value) >> 16U & 0x8000U))};
#endif
  }
}

template <class Value, int kCount>
struct alignas(16) Columns {
  Value values[kCount];
};

// On a GPU, a run fills the widest load.
template <class Value>
inline constexpr int kGpuColumns = sizeof(Value) == 2 ? 8 : 4;
inline constexpr int kCpuColumns = 32;

// A whole run has kCount columns, and on a GPU it starts on 16 bytes.
template <int kCount, bool kIsWhole>
struct ColumnRun {
  int64_t first;
  int64_t width;

  TORCH_KNN_PORTABLE int size() const {
    return kIsWhole || width - first > kCount ? kCount : static_cast<int>(width - first);
  }

  // A GPU keeps columns in registers only if it always loops over all of them.
  TORCH_KNN_PORTABLE int span() const { return kIsGpu ? kCount : size(); }

  template <class Value>
  TORCH_KNN_PORTABLE Columns<Value, kCount> load(const Value* table, int64_t row) const {
    const Value* source = table + row * width + first;
    Columns<Value, kCount> columns;
    if constexpr (kIsGpu && kIsWhole) {
      copy_cells<sizeof(columns)>(&columns, source);
    } else {
      for (int i = 0; i < span(); ++i) columns.values[i] = i < size() ? source[i] : Value{};
    }
    return columns;
  }

  template <class Value, class T>
  TORCH_KNN_PORTABLE void store(Value* table, int64_t row, const Columns<T, kCount>& given) const {
    Value* target = table + row * width + first;
    Columns<Value, kCount> columns;
    for (int i = 0; i < span(); ++i) {
      if constexpr (std::is_same_v<Value, T>) {
        columns.values[i] = given.values[i];
      } else {
        columns.values[i] = rounded_to<Value>(given.values[i]);
      }
    }
    if constexpr (kIsGpu && kIsWhole) {
      copy_cells<sizeof(columns)>(target, &columns);
    } else {
      for (int i = 0; i < span(); ++i) {
        if (i < size()) target[i] = columns.values[i];
      }
    }
  }

 private:
#ifdef __CUDA_ARCH__
  static constexpr bool kIsGpu = true;
  using Cell = uint4;
#else
  static constexpr bool kIsGpu = false;
  using Cell = char;
#endif

  template <size_t kBytes>
  TORCH_KNN_PORTABLE static void copy_cells(void* target, const void* source) {
    for (size_t i = 0; i < kBytes / sizeof(Cell); ++i) {
      static_cast<Cell*>(target)[i] = static_cast<const Cell*>(source)[i];
    }
  }
};

// Cuts rows into runs of columns.
template <int kCount>
struct ColumnRuns {
  int64_t width;
  bool is_aligned;  // Whether every run that is long enough is whole.

  TORCH_KNN_PORTABLE int64_t per_row() const { return ceil_div(width, kCount); }

  // Calls visitor(run).
  template <class Visitor>
  TORCH_KNN_PORTABLE void visit(int64_t run, const Visitor& visitor) const {
    const int64_t first = run * kCount;
    if (is_aligned && first + kCount <= width) {
      visitor(ColumnRun<kCount, true>{first, width});
    } else {
      visitor(ColumnRun<kCount, false>{first, width});
    }
  }
};

}  // namespace torch_knn
