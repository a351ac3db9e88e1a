#include "kernels/cpu/distance/gradient.h"
#include "kernels/cpu/distance/measure.h"
#include "ops/distance/cpu_products.h"
#include "ops/distance/host.h"
#include "support/cpu_context.h"

namespace torch_knn {
namespace {

struct CpuBackend {
  template <class T>
  static void measure(const Pairs<T>& pairs, const at::Tensor& distances) {
    if constexpr (std::is_same_v<T, float>) {
      if (!pairs.indices && cpu_products_pay(pairs)) {
        measure_by_cpu_products(pairs, distances.mutable_data_ptr<T>());
        return;
      }
    }
    T* values = distances.mutable_data_ptr<T>();
    parallel_rows(pairs.count(), pairs.query.width,
                  [&](Span range) { cpu::measure_pairs(pairs, range, instruction_set(), values); });
  }

  template <class T>
  static void differentiate(const PairGradients<T>& work, at::TensorOptions /*options*/) {
    for (const Side side : {Side::Query, Side::Corpus}) {
      if (!work.gradient(side)) continue;
      const TypedRows<T>& input = side == Side::Query ? work.pairs.query : work.pairs.corpus;
      // A share reads through all the pairs to find its own, so it is not cut any further.
      const int64_t row_cost = ceil_div(work.pairs.count() * input.width, input.rows);
      parallel_shares(input.rows, ceil_div(kParallelGrain, row_cost), [&](Span rows) {
        cpu::accumulate_gradient(work, side, rows, instruction_set());
      });
    }
  }
};

}  // namespace

at::Tensor cpu_inverse_norms(const at::Tensor& rows) {
  at::Tensor result = at::empty(rows.sizes().slice(0, rows.dim() - 1), distance_options(rows));
  visit_dtype(rows, [&]<class T>(T) {
    const TypedRows<T> view = typed_rows<T>(rows);
    T* values = result.mutable_data_ptr<T>();
    parallel_rows(view.rows, view.width, [&](Span span) {
      cpu::RowReader<T> reader(view, instruction_set());
      for (int64_t row = span.begin; row < span.begin + span.size; ++row) {
        values[row] = cpu::inverse_norm(reader[row].values, view.width);
      }
    });
  });
  return result;
}

TORCH_LIBRARY_IMPL(torch_knn, CPU, library) { DistanceHost<CpuBackend>::register_in(library); }

}  // namespace torch_knn
