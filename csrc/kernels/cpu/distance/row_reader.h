#pragma once

#include <bit>
#include <vector>

#include "kernels/common/rows.h"
#include "kernels/cpu/core/simd.h"

namespace torch_knn::cpu {

void widen(TypedRow<float> row, int64_t width, InstructionSet instructions, float* values);

// Gives one thread rows of the working type. Narrow rows are converted into a buffer, which keeps
// up to `kept` consecutive ones. A row is valid until the next is read.
template <class T>
class RowReader {
 public:
  RowReader(const TypedRows<T>& rows, InstructionSet instructions, int64_t kept = 1)
      : rows_(rows), instructions_(instructions), mask_(std::bit_ceil<uint64_t>(kept) - 1) {}

  Row<T> operator[](int64_t number) {
    const TypedRow<T> row = rows_[number];
    if constexpr (std::is_same_v<T, float>) {
      if (row.is_narrow()) {
        const uint64_t place = static_cast<uint64_t>(number) & mask_;
        if (held_.empty() || held_[place] != number) hold(number, place);
        return {buffer_.data() + place * rows_.width, row.inverse_norm};
      }
    }
    return {row.values(), row.inverse_norm};
  }

 private:
  __attribute__((noinline)) void hold(int64_t number, uint64_t place) {
    if (held_.empty()) {
      buffer_.resize((mask_ + 1) * rows_.width);
      held_.resize(mask_ + 1, -1);
    }
    widen(rows_[number], rows_.width, instructions_, buffer_.data() + place * rows_.width);
    held_[place] = number;
  }

  TypedRows<T> rows_;
  InstructionSet instructions_;
  uint64_t mask_;
  std::vector<T> buffer_;
  std::vector<int64_t> held_;
};

// For both sides of a Search or of Pairs.
template <class T>
struct PairReader {
  RowReader<T> query;
  RowReader<T> corpus;

  template <class Work>
  PairReader(const Work& work, InstructionSet instructions, int64_t kept_queries = 1)
      : query(work.query, instructions, kept_queries), corpus(work.corpus, instructions) {}
};

}  // namespace torch_knn::cpu
