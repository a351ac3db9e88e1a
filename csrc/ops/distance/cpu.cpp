#include "kernels/cpu/distance/measure.h"
#include "ops/distance/back_ends.h"
#include "support/cpu_context.h"

namespace torch_knn {
template <class T>
void measure_on_cpu(const Pairs<T>& pairs, T* distances) {
  if (cpu_blocks_pay(pairs)) return measure_by_cpu_blocks(pairs, distances);
  parallel_rows(pairs.count(), pairs.query.width, [&](Span range) {
    cpu::measure_pairs(pairs, range, instruction_set(), distances);
  });
}

template <class T>
void differentiate_on_cpu(const PairGradients<T>& work) {
  for (const Side side : {Side::Query, Side::Corpus}) {
    if (!work.gradient(side)) continue;
    if (cpu_blocks_pay(work.pairs)) {
      differentiate_by_cpu_blocks(work, side);
      continue;
    }
    const TypedRows<T>& input = work.pairs.side(side);
    // A share reads through all the pairs to find its own, so it is not cut any further.
    const int64_t row_cost = ceil_div(work.pairs.count() * input.width, input.rows);
    parallel_shares(input.rows, ceil_div(kParallelGrain, row_cost), [&](Span rows) {
      cpu::accumulate_gradient(work, side, rows, instruction_set());
    });
  }
}

TORCH_KNN_INSTANTIATE(measure_on_cpu);
TORCH_KNN_INSTANTIATE(differentiate_on_cpu);

}  // namespace torch_knn
