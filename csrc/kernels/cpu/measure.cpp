#include "kernels/cpu/measure.h"

#include <algorithm>
#include <array>

namespace torch_knn::cpu {
namespace {

// Value is T or a vector of T.
template <Term kTerm, class Value, class T>
TORCH_KNN_INLINE void add_term(Value& sum, Row<T> query, Row<T> corpus, int64_t column) {
  Value q;
  Value x;
  load(q, query.values + column);
  load(x, corpus.values + column);
  if constexpr (kTerm == Term::UnitDifference) {
    q *= query.inverse_norm;
    x *= corpus.inverse_norm;
  }
  if constexpr (kTerm == Term::Product) {
    sum += q * x;
  } else {
    sum += (q - x) * (q - x);
  }
}

template <Term kTerm, class T>
TORCH_KNN_INLINE T sum_terms(Row<T> query, Row<T> corpus, int64_t width) {
  using Vector = typename Lanes<T, 32>::Vector;
  constexpr int64_t kCount = Lanes<T, 32>::kCount;
  double total = 0;
  int64_t column = 0;
  while (width - column >= kCount) {
    const int64_t end = std::min(width, column + kSumBlock);
    Vector even = {};
    Vector odd = {};
    for (; end - column >= 2 * kCount; column += 2 * kCount) {
      add_term<kTerm>(even, query, corpus, column);
      add_term<kTerm>(odd, query, corpus, column + kCount);
    }
    if (end - column >= kCount) {
      add_term<kTerm>(even, query, corpus, column);
      column += kCount;
    }
    even += odd;
    T block = (even[0] + even[2]) + (even[1] + even[3]);
    if constexpr (kCount == 8) block += (even[4] + even[6]) + (even[5] + even[7]);
    total += block;
  }
  T rest = 0;
  for (; column < width; ++column) add_term<kTerm>(rest, query, corpus, column);
  return static_cast<T>(total + rest);
}

template <Term kTerm, class T>
T sum_baseline(Row<T> query, Row<T> corpus, int64_t width) {
  return sum_terms<kTerm>(query, corpus, width);
}

template <Term kTerm, class T>
TORCH_KNN_AVX2 T sum_avx2(Row<T> query, Row<T> corpus, int64_t width) {
  return sum_terms<kTerm>(query, corpus, width);
}

}  // namespace

template <class T>
Measure<T>::Measure(Metric metric, int64_t width, InstructionSet instructions)
    : metric_(metric), width_(width), sum_(visit_term(metric, [&](auto term) {
        return instructions == InstructionSet::Baseline ? &sum_baseline<term.value, T>
                                                        : &sum_avx2<term.value, T>;
      })) {}

template <class T>
T inverse_norm(const T* row, int64_t width) {
  constexpr int64_t kChains = 8;
  std::array<double, kChains> sums = {};
  int64_t column = 0;
  for (; width - column >= kChains; column += kChains) {
    for (int64_t i = 0; i < kChains; ++i) sums[i] += double{row[column + i]} * row[column + i];
  }
  double total = 0;
  for (; column < width; ++column) total += double{row[column]} * row[column];
  for (const double sum : sums) total += sum;
  return inverse_norm_from<T>(total);
}

template <class T>
void measure_pairs(const Pairs<T>& pairs, Span output_rows, InstructionSet instructions,
                   T* distances) {
  const Measure<T> measure(pairs.metric, pairs.query.width, instructions);
  const auto row_of = [&](const Matrix<T>& matrix, int64_t index) {
    Row<T> row = matrix[index];
    if (pairs.metric == Metric::Cosine) row.inverse_norm = inverse_norm(row.values, matrix.width);
    return row;
  };
  for (int64_t row = output_rows.begin; row < output_rows.begin + output_rows.size; ++row) {
    const Item item = pairs.item_of(row);
    const Row<T> query = row_of(pairs.query, item.query_row(row));
    for (int64_t pair = row * pairs.k; pair < (row + 1) * pairs.k; ++pair) {
      const int64_t corpus_row = pairs.rows(item, row, pair).corpus;
      distances[pair] =
          corpus_row < 0 ? kInfinity<T> : measure(query, row_of(pairs.corpus, corpus_row));
    }
  }
}

template class Measure<float>;
template class Measure<double>;
template float inverse_norm(const float*, int64_t);
template double inverse_norm(const double*, int64_t);
template void measure_pairs(const Pairs<float>&, Span, InstructionSet, float*);
template void measure_pairs(const Pairs<double>&, Span, InstructionSet, double*);

}  // namespace torch_knn::cpu
