#pragma once

// The forms in which some metrics need their rows.

#include "kernels/common/rows.h"

namespace torch_knn {

// Measuring from the first value makes a constant row exactly zero. An item is a row.
template <class T>
struct RowOffsets {
  TypedRows<T> rows;
  double* offsets;

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    double sum = 0;
    rows[row].visit([&](const auto* own) {
      for (int64_t i = 1; i < rows.width; ++i) sum += double{T(own[i])} - T(own[0]);
    });
    offsets[row] = sum / static_cast<double>(rows.width);
  }
};

// An item is a value.
template <class T>
struct CentreRows {
  TypedRows<T> rows;
  const double* offsets;
  T* centred;

  TORCH_KNN_PORTABLE void operator()(int64_t place) const {
    const int64_t row = place / rows.width;
    rows[0].visit([&](const auto* all) {
      centred[place] = T((double{T(all[place])} - T(all[row * rows.width])) - offsets[row]);
    });
  }
};

inline constexpr int64_t kWordBits = 32;

// Four words are one vector load.
constexpr int64_t word_count(int64_t bits) { return round_up(ceil_div(bits, kWordBits), 4); }

// Words are stored as floats, so that they pass through the kernels of the other metrics. An item
// is a word.
struct PackBits {
  const uint8_t* bits;
  int64_t width;
  int64_t words_per_row;
  float* words;

  TORCH_KNN_PORTABLE void operator()(int64_t place) const {
    const int64_t first = place % words_per_row * kWordBits;
    const uint8_t* row = bits + place / words_per_row * width;
    uint32_t word = 0;
    for (uint32_t bit = 0; bit < kWordBits && first + bit < width; ++bit) {
      word |= (row[first + bit] != 0 ? 1U : 0U) << bit;
    }
    words[place] = from_bits<float>(word);
  }
};

// An item is a row.
struct CountOnes {
  const float* words;
  int64_t words_per_row;
  float* counts;

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    int64_t count = 0;
    for (int64_t i = 0; i < words_per_row; ++i) {
      count += count_ones(bits_of(words[row * words_per_row + i]));
    }
    counts[row] = static_cast<float>(count);
  }
};

}  // namespace torch_knn
