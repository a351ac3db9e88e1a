#pragma once

// Farthest-point sampling. A step lowers each row's gap to the sample, and takes the row of the
// greatest gap.

#include "kernels/common/problem.h"
#include "kernels/common/random.h"

namespace torch_knn {

template <class T>
struct Farthest {
  TypedRows<T> rows;
  Labels labels;
  Partition items;
  int64_t samples;  // The most that an item takes.
  Seed seed;
  bool random_start;
  T* gaps;                 // Squared, by row. Negative for a row that is taken, or takes no part.
  int64_t* indices;        // Item after item.
  const int64_t* offsets;  // Into the indices. Null if all items take as many.

  TORCH_KNN_PORTABLE Span samples_of(int64_t item) const {
    return Partition{items.count, samples, offsets}.span(item);
  }

  TORCH_KNN_PORTABLE static Candidate<T> candidate(T gap, uint32_t index) {
    return gap < 0 ? Candidate<T>::padding() : Candidate<T>{-gap, index};
  }

  // The best of these is the first sample: a row chosen at random, or the first that takes part.
  TORCH_KNN_PORTABLE Candidate<T> start(int64_t item, Span span, int64_t index) const {
    const int64_t row = span.begin + index;
    const bool takes_part = labels.takes_part(row) && rows[row].is_finite(rows.width);
    gaps[row] = takes_part ? kInfinity<T> : -1;
    if (!takes_part) return Candidate<T>::padding();
    RandomStream random(derive_key(seed.key(), item), index);
    return {random_start ? static_cast<T>(random.fraction()) : T(0), static_cast<uint32_t>(index)};
  }

  // The best of these is the sample after `last`.
  TORCH_KNN_PORTABLE Candidate<T> follow(const auto* values, Span span, int64_t last,
                                         int64_t index) const {
    const auto* own = values + index * rows.width;
    const auto* taken = values + last * rows.width;
    T square = 0;
    for (int64_t column = 0; column < rows.width; ++column) {
      square = add_term<Term::Difference>(square, T(own[column]), T(taken[column]));
    }
    T& gap = gaps[span.begin + index];
    gap = index == last ? -1 : square < gap ? square : gap;
    return candidate(gap, static_cast<uint32_t>(index));
  }

  // The best of every `stride`-th row in `range`, for a step that follows `last`.
  TORCH_KNN_PORTABLE Candidate<T> best_of(int64_t item, int64_t step, Candidate<T> last, Span range,
                                          int64_t stride) const {
    const Span span = items.span(item);
    const int64_t end = range.begin + range.size < span.size ? range.begin + range.size : span.size;
    Candidate<T> best = Candidate<T>::padding();
    if (step > 0 && last.is_padding()) return best;
    rows[span.begin].visit([&](const auto* values) {
      for (int64_t index = range.begin; index < end; index += stride) {
        const Candidate<T> own =
            step == 0 ? start(item, span, index) : follow(values, span, last.index, index);
        if (own < best) best = own;
      }
    });
    return best;
  }

  TORCH_KNN_PORTABLE void write(int64_t item, int64_t step, Candidate<T> chosen) const {
    const int64_t base = items.ptr ? items.ptr[item] : 0;
    const Span own = samples_of(item);
    if (step < own.size) indices[own.begin + step] = chosen.is_padding() ? -1 : base + chosen.index;
  }
};

}  // namespace torch_knn
