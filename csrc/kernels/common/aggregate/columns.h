#pragma once

// The run of a row's columns that one thread reads, sums and writes.

#include "kernels/common/divisor.h"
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
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    BFloat16 half;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
    return half;
#else
    const uint32_t bits = bits_of(value);
    const uint32_t rounded = (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U;
    return {static_cast<uint16_t>(std::isnan(value) ? 0x7fc0U : rounded)};
#endif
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

// A thread takes several cells of a row, so that their loads are in flight together and share the
// work of finding the row. Its cells lie apart, so that neighbouring threads read neighbouring
// ones.
template <int kCellValue, int kCells, bool kIsGpuValue, bool kIsAlignedValue>
struct RunShape {
  static constexpr int kCell = kCellValue;  // Its columns.
  static constexpr int kCount = kCells * kCell;
  static constexpr bool kIsGpu = kIsGpuValue;
  static constexpr bool kIsAligned = kIsAlignedValue;  // Whether all cells are whole.
};

template <class Value, bool kIsAligned>
using GpuRun = RunShape<sizeof(Value) == 2 ? 8 : 4, sizeof(Value) == 4 ? 4 : 2, true, kIsAligned>;
using CpuRun = RunShape<256, 1, false, false>;

// On a GPU, whole cells start on 16 bytes.
template <class Shape, bool kHasWholeCells>
struct ColumnRun {
  static constexpr int kCell = Shape::kCell;
  static constexpr int kCount = Shape::kCount;

  int64_t first;
  int64_t cell_stride;
  int64_t width;

  // A GPU keeps columns in registers only if it always loops over all of them.
  TORCH_KNN_PORTABLE int span() const {
    return Shape::kIsGpu || kHasWholeCells ? kCount : static_cast<int>(width - first);
  }

  // On a GPU, columns past the end of the row are 0. A CPU reads the row in place.
  template <class Value>
  TORCH_KNN_PORTABLE auto load(const Value* table, int64_t row) const {
    if constexpr (Shape::kIsGpu) {
      Columns<Value, kCount> columns = {};
      for_each_cell([&](int place, int64_t column) {
        copy_cell(columns.values + place, table + row * width + column, column);
      });
      return columns;
    } else {
      return Row<Value>{table + row * width + first, {}};
    }
  }

  template <class Value, class T>
  TORCH_KNN_PORTABLE void store(Value* table, int64_t row, const Columns<T, kCount>& given) const {
    Columns<Value, kCount> columns;
    for (int i = 0; i < span(); ++i) {
      if constexpr (std::is_same_v<Value, T>) {
        columns.values[i] = given.values[i];
      } else {
        columns.values[i] = rounded_to<Value>(given.values[i]);
      }
    }
    for_each_cell([&](int place, int64_t column) {
      copy_cell(table + row * width + column, columns.values + place, column);
    });
  }

  // Sets only the columns that are in use.
  template <class T>
  TORCH_KNN_PORTABLE Columns<T, kCount> filled(T value) const {
    Columns<T, kCount> columns;
    for (int i = 0; i < span(); ++i) columns.values[i] = value;
    return columns;
  }

  template <class T>
  TORCH_KNN_PORTABLE T sum_of(const Columns<T, kCount>& columns) const {
    constexpr int kChains = Shape::kIsGpu ? 4 : 16;
    T sums[kChains] = {};
    int place = 0;
    for (; place + kChains <= span(); place += kChains) {
      for (int i = 0; i < kChains; ++i) sums[i] += columns.values[place + i];
    }
    for (; place < span(); ++place) sums[0] += columns.values[place];
    for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
    return sums[0];
  }

 private:
  template <class Visit>
  TORCH_KNN_PORTABLE void for_each_cell(const Visit& visit) const {
    for (int cell = 0; cell < kCount / kCell; ++cell) {
      if (cell == 0 || first + cell * cell_stride < width) {
        visit(cell * kCell, first + cell * cell_stride);
      }
    }
  }

  template <class Value>
  TORCH_KNN_PORTABLE void copy_cell(Value* target, const Value* source, int64_t column) const {
    if constexpr (Shape::kIsGpu && kHasWholeCells) {
      using Bits = Columns<uint32_t, 4>;
      for (size_t i = 0; i < kCell * sizeof(Value) / sizeof(Bits); ++i) {
        reinterpret_cast<Bits*>(target)[i] = reinterpret_cast<const Bits*>(source)[i];
      }
    } else {
      for (int i = 0; i < (Shape::kIsGpu ? kCell : span()); ++i) {
        if (!Shape::kIsGpu || column + i < width) target[i] = source[i];
      }
    }
  }
};

// Cuts rows into runs of columns.
template <class Shape>
struct ColumnRuns {
  int64_t width;
  Divisor per_row = ceil_div(width, Shape::kCount);

  // Of one run, for one pair.
  int64_t cost() const { return width < Shape::kCount ? width : Shape::kCount; }

  // Calls visitor(row, run) for an item that counts over the runs of all rows.
  template <class Visitor>
  TORCH_KNN_PORTABLE void visit_item(int64_t item, const Visitor& visitor) const {
    const int64_t row = item / per_row;
    visit(item - row * per_row, [&](auto run) { visitor(row, run); });
  }

  // Calls visitor(run).
  template <class Visitor>
  TORCH_KNN_PORTABLE void visit(int64_t run, const Visitor& visitor) const {
    const int64_t first = run * Shape::kCell;
    const int64_t cell_stride = per_row * Shape::kCell;
    if constexpr (Shape::kIsGpu) {
      visitor(ColumnRun<Shape, Shape::kIsAligned>{first, cell_stride, width});
    } else if (first + Shape::kCell <= width) {
      visitor(ColumnRun<Shape, true>{first, cell_stride, width});
    } else {
      visitor(ColumnRun<Shape, false>{first, cell_stride, width});
    }
  }
};

}  // namespace torch_knn
