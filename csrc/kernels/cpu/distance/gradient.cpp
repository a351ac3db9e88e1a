#include <algorithm>

#include "kernels/cpu/core/interrupt.h"
#include "kernels/cpu/distance/measure.h"
#include "kernels/cpu/distance/pair_gradient.h"

namespace torch_knn::cpu {
namespace {

template <Term kTerm, class T>
TORCH_KNN_INLINE void accumulate(const PairGradients<T>& work, Side side, Span owned,
                                 PairReader<T>& reader) {
  const Pairs<T>& pairs = work.pairs;
  const int64_t width = pairs.query.width;
  const auto overlaps = [&](Span rows) {
    return rows.begin < owned.begin + owned.size && owned.begin < rows.begin + rows.size;
  };
  const int64_t rows_between_checks = ceil_div(1 << 22, pairs.k * width);
  int64_t rows_to_go = rows_between_checks;
  for (int64_t index = 0; index < pairs.items.output.count; ++index) {
    const Item item = pairs.items[index];
    if (side == Side::Corpus && !overlaps(item.corpus)) continue;
    // Without indices, the pairs of the owned rows are known.
    const bool is_direct = side == Side::Corpus && !pairs.indices;
    const int64_t first = is_direct ? std::max<int64_t>(owned.begin - item.corpus.begin, 0) : 0;
    const int64_t end =
        is_direct ? std::min(owned.begin + owned.size - item.corpus.begin, pairs.k) : pairs.k;
    for (int64_t row = item.output.begin; row < item.output.begin + item.output.size; ++row) {
      if (side == Side::Query && !overlaps({item.query_row(row), 1})) continue;
      if (--rows_to_go == 0) {
        check_interrupt();
        rows_to_go = rows_between_checks;
      }
      for (int64_t pair = row * pairs.k + first; pair < row * pairs.k + end; ++pair) {
        const PairRows rows = pairs.rows(item, row, pair);
        if (rows.corpus < 0 || (side == Side::Corpus && !overlaps({rows.corpus, 1}))) continue;
        const T* query = reader.query[rows.query].values;
        const T* corpus = reader.corpus[rows.corpus].values;
        if (side == Side::Query) {
          add_pair_grad<kTerm>(work.query_gradient + rows.query * width, work.pair_grad(pair, rows),
                               pairs.metric, query, corpus, width);
        } else {
          add_pair_grad<kTerm>(work.corpus_gradient + rows.corpus * width,
                               work.pair_grad(pair, rows).swapped(), pairs.metric, corpus, query,
                               width);
        }
      }
    }
  }
}

}  // namespace

template <class T>
void accumulate_gradient(const PairGradients<T>& work, Side side, Span owned,
                         InstructionSet instructions) {
  PairReader<T> reader(work.pairs, instructions);
  visit_gradient_term(work.pairs.metric, [&](auto term) {
    run_with<accumulate<term.value, T>>(instructions, work, side, owned, reader);
  });
}

TORCH_KNN_INSTANTIATE(accumulate_gradient);

}  // namespace torch_knn::cpu
