#include "kernels/cpu/distance/measure.h"

#include <algorithm>
#include <array>
#include <optional>

namespace torch_knn::cpu {
namespace {

// Lane by lane, as join_terms and add_term.

template <Term kTerm, class T, class Vector>
TORCH_KNN_INLINE void join_into(Vector& sum, const Vector& other) {
  using Bits = typename Lanes<std::make_signed_t<BitsOf<T>>, sizeof(Vector)>::Vector;
  if constexpr (kTerm == Term::Largest) {
    sum = reinterpret_cast<Bits>(sum) > reinterpret_cast<Bits>(other) ? sum : other;
  } else {
    sum += other;
  }
}

template <Term kTerm, class Vector, class T>
TORCH_KNN_INLINE void add_terms(Vector& sum, Row<T> query, Row<T> corpus, int64_t column) {
  using Bits = typename Lanes<BitsOf<T>, sizeof(Vector)>::Vector;
  Vector q;
  Vector x;
  load(q, query.values + column);
  load(x, corpus.values + column);
  if constexpr (kTerm == Term::UnitDifference) {
    q *= query.inverse_norm;
    x *= corpus.inverse_norm;
  }
  if constexpr (kTerm == Term::Product) {
    sum += q * x;
  } else if constexpr (kTerm == Term::Absolute || kTerm == Term::Largest) {
    const Bits size = reinterpret_cast<Bits>(q - x) & (~BitsOf<T>{0} >> 1U);
    join_into<kTerm, T>(sum, reinterpret_cast<Vector>(size));
  } else {
    sum += (q - x) * (q - x);
  }
}

TORCH_KNN_INLINE float count_differences(const float* query, const float* corpus, int64_t words) {
  int64_t count = 0;
  // Packed rows have an even number of words.
  for (int64_t word = 0; word < words; word += 2) {
    uint64_t q = 0;
    uint64_t x = 0;
    load(q, query + word);
    load(x, corpus + word);
    count += __builtin_popcountll(q ^ x);
  }
  return static_cast<float>(count);
}

template <Term kTerm, class T>
TORCH_KNN_INLINE T sum_terms(Row<T> query, Row<T> corpus, int64_t width) {
  if constexpr (kTerm == Term::Bits) return count_differences(query.values, corpus.values, width);
  using Vector = typename Lanes<T, 32>::Vector;
  constexpr int64_t kCount = Lanes<T, 32>::kCount;
  constexpr auto join = join_terms<kTerm, T>;
  double total = 0;
  int64_t column = 0;
  while (width - column >= kCount) {
    const int64_t end = std::min(width, column + kSumBlock);
    Vector even = {};
    Vector odd = {};
    for (; end - column >= 2 * kCount; column += 2 * kCount) {
      add_terms<kTerm>(even, query, corpus, column);
      add_terms<kTerm>(odd, query, corpus, column + kCount);
    }
    if (end - column >= kCount) {
      add_terms<kTerm>(even, query, corpus, column);
      column += kCount;
    }
    join_into<kTerm, T>(even, odd);
    T block = join(join(even[0], even[2]), join(even[1], even[3]));
    if constexpr (kCount == 8) {
      block = join(block, join(join(even[4], even[6]), join(even[5], even[7])));
    }
    total = join_terms<kTerm, double>(total, block);
  }
  T rest = 0;
  for (; column < width; ++column) {
    const bool scales = kTerm == Term::UnitDifference;
    rest = add_term<kTerm>(rest, query.values[column] * (scales ? query.inverse_norm : 1),
                           corpus.values[column] * (scales ? corpus.inverse_norm : 1));
  }
  return static_cast<T>(join_terms<kTerm, double>(total, rest));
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
    : metric_(metric), width_(width), sum_(visit_term<T>(metric, [&](auto term) {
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
void measure_pairs(const Pairs<T>& pairs, Span range, InstructionSet instructions, T* distances) {
  const Measure<T> measure(pairs.metric, pairs.query.width, instructions);
  PairReader<T> rows(pairs, instructions);
  const auto row_of = [&](RowReader<T>& reader, int64_t index) {
    Row<T> row = reader[index];
    if (pairs.metric == Metric::Cosine && !pairs.query.inverse_norms) {
      row.inverse_norm = inverse_norm(row.values, pairs.query.width);
    }
    return row;
  };
  const int64_t end = range.begin + range.size;
  for (int64_t pair = range.begin; pair < end;) {
    const int64_t row = pair / pairs.k;
    const Item item = pairs.item_of(row);
    const Row<T> query = row_of(rows.query, item.query_row(row));
    std::optional<T> at_padding;
    for (; pair < std::min(end, (row + 1) * pairs.k); ++pair) {
      const int64_t corpus_row = pairs.rows(item, row, pair).corpus;
      if (corpus_row >= 0) {
        distances[pair] = measure(query, row_of(rows.corpus, corpus_row));
        continue;
      }
      if (!at_padding) at_padding = pairs.at_padding(pair, measure(query, query));
      distances[pair] = *at_padding;
    }
  }
}

template class Measure<float>;
template class Measure<double>;
TORCH_KNN_INSTANTIATE(inverse_norm);
TORCH_KNN_INSTANTIATE(measure_pairs);

}  // namespace torch_knn::cpu
