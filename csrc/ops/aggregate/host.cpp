// The private operators' checks, results and launches.

#include "kernels/common/aggregate/sums.h"
#include "kernels/cpu/aggregate/scatter.h"
#include "ops/aggregate/aggregate.h"
#include "support/batch_layout.h"
#include "support/dispatch.h"
#include "support/grouping.h"
#include "support/parallel_for.h"

namespace torch_knn {
namespace {

void check_layout(Named argument, at::ScalarType dtype, at::IntArrayRef shape, Named reference) {
  check_same_device(argument, reference);
  TORCH_CHECK(argument.tensor.scalar_type() == dtype && argument.tensor.sizes() == shape,
              argument.name, " must be ", dtype, " of shape ", shape, ", got ",
              argument.tensor.scalar_type(), " of shape ", argument.tensor.sizes());
}

// An empty result with the parts and columns of `values`.
at::Tensor checked_result(const at::Tensor& values, const at::Tensor& indices,
                          const std::optional<c10::SymInt>& rows = {}) {
  check_dense({"values", values});
  check_aggregated({"values", values});
  check_same_device({"indices", indices}, {"values", values});
  check_integer({"indices", indices});
  TORCH_CHECK(values.dim() == 3 && indices.dim() == 3,
              "values and indices must have 3 dimensions, got ", values.dim(), " and ",
              indices.dim());
  return at::empty_symint(
      {values.sym_size(0), rows.value_or(indices.sym_size(1)), values.sym_size(2)},
      values.options());
}

// Checked inputs, laid out for kernels. `values` are those of the rows or of the queries.
struct PairedValues {
  at::Tensor values;
  at::Tensor indices;
  at::Tensor weights;
  at::Tensor choices;
  int64_t rows;

  PairedValues(const at::Tensor& given_values, const at::Tensor& given_indices,
               const OptionalTensor& given_weights, const OptionalTensor& given_choices,
               int64_t rows)
      : values(given_values.contiguous()),
        indices(given_indices.to(at::kLong).contiguous()),
        rows(rows) {
    const Named named = {"values", values};
    check_layout({"indices", indices}, at::kLong, {values.size(0), indices.size(1), k()}, named);
    check_count("k", k(), 0);
    if (indices.is_cpu()) check_index_range({"indices", indices}, rows);
    if (given_weights) {
      check_layout({"weights", *given_weights}, sum_dtype(values), indices.sizes(), named);
      weights = given_weights->contiguous();
    }
    if (given_choices) {
      check_layout({"choices", *given_choices}, at::kInt, query_shape(), named);
      choices = given_choices->contiguous();
    }
  }

  int64_t k() const { return indices.size(2); }
  int64_t queries() const { return indices.size(0) * indices.size(1); }
  at::DimVector query_shape() const { return {indices.size(0), indices.size(1), values.size(2)}; }

  template <class T>
  NeighborPairs<T> pairs() const {
    return {indices.const_data_ptr<int64_t>(),
            data_or_null<T>(weights),
            data_or_null<int32_t>(choices),
            indices.size(1),
            k(),
            rows};
  }

  // Calls visitor(values, runs, launch), where launch(kernel, count, cost) runs a portable kernel.
  template <class Visitor>
  void visit(const Visitor& visitor, const at::Tensor& also_read = {}) const {
    const auto with_type = [&]<class Value>(Value) {
      const auto* own = static_cast<const Value*>(values.const_data_ptr());
      const int64_t width = values.size(2);
      if (values.is_cpu()) {
        return visitor(own, ColumnRuns<CpuRun>{width}, run_on_cpu);
      }
      const bool is_aligned = width % GpuRun<Value, true>::kCell == 0 && starts_on_vector(values) &&
                              starts_on_vector(choices) && starts_on_vector(also_read);
      visit_either(is_aligned, [&](auto aligned) {
        visitor(own, ColumnRuns<GpuRun<Value, aligned.value>>{width}, run_on_cuda);
      });
    };
    if (values.scalar_type() == at::kHalf) return with_type(Float16{});
    if (values.scalar_type() == at::kBFloat16) return with_type(BFloat16{});
    visit_dtype(values, with_type);
  }

 private:
  static bool starts_on_vector(const at::Tensor& tensor) {
    return !tensor.defined() || reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
  }

  static constexpr auto run_on_cpu = []<class Kernel>(const Kernel& kernel, int64_t count,
                                                      int64_t cost) {
    if constexpr (requires { Kernel::kTeamLanes; }) {
      parallel_for_on_cpu(count, cost, kernel, OneThread{});
    } else {
      parallel_for_on_cpu(count, cost, kernel);
    }
  };

  static constexpr auto run_on_cuda = []<class Kernel>(const Kernel& kernel, int64_t count,
                                                       int64_t /*cost*/) {
    on_cuda([&](auto device) {
      if constexpr (requires { Kernel::kTeamLanes; }) {
        cuda::launch_teams(kernel, count, device);
      } else {
        cuda::launch_for(kernel, count, device);
      }
    });
  };
};

template <class Value>
Value* values_of(const at::Tensor& tensor) {
  return static_cast<Value*>(tensor.mutable_data_ptr());
}

template <bool kAverages>
at::Tensor sum_neighbors_host(bool is_meta, const at::Tensor& values, const at::Tensor& indices,
                              const OptionalTensor& weights, const OptionalTensor& choices) {
  at::Tensor results = checked_result(values, indices);
  if (is_meta) return results;
  const PairedValues inputs(values, indices, weights, choices, values.size(1));
  inputs.visit([&]<class Value, class Shape>(const Value* own, ColumnRuns<Shape> runs, auto run) {
    run(SumNeighbors<Value, Shape>{inputs.pairs<SumOf<Value>>(), runs, own, kAverages,
                                   values_of<Value>(results)},
        inputs.queries() * runs.per_row, runs.cost() * inputs.k());
  });
  return results;
}

at::Tensor average_neighbors_host(bool is_meta, const at::Tensor& values, const at::Tensor& indices,
                                  const OptionalTensor& weights) {
  return sum_neighbors_host<true>(is_meta, values, indices, weights, {});
}

TensorPair choose_neighbors_host(bool is_meta, const at::Tensor& values, const at::Tensor& indices,
                                 const OptionalTensor& weights, bool largest) {
  const at::Tensor results = checked_result(values, indices);
  const at::Tensor choices = at::empty_like(results, at::kInt);
  if (is_meta) return {results, choices};
  const PairedValues inputs(values, indices, weights, {}, values.size(1));
  inputs.visit([&]<class Value, class Shape>(const Value* own, ColumnRuns<Shape> runs, auto run) {
    run(ChooseNeighbors<Value, Shape>{inputs.pairs<SumOf<Value>>(), runs, own,
                                      largest ? 1.0F : -1.0F, values_of<Value>(results),
                                      choices.mutable_data_ptr<int32_t>()},
        inputs.queries() * runs.per_row, runs.cost() * inputs.k());
  });
  return {results, choices};
}

at::Tensor dot_neighbors_host(bool is_meta, const at::Tensor& values, const at::Tensor& indices,
                              const at::Tensor& of_queries, const OptionalTensor& choices) {
  checked_result(values, indices, 0);
  at::Tensor dots =
      at::empty_symint(indices.sym_sizes(), values.options().dtype(sum_dtype(values)));
  if (is_meta) return dots;
  const PairedValues inputs(values, indices, {}, choices, values.size(1));
  check_layout({"of_queries", of_queries}, values.scalar_type(), inputs.query_shape(),
               {"values", values});
  const at::Tensor others = of_queries.contiguous();
  inputs.visit(
      [&]<class Value, class Shape>(const Value* own, ColumnRuns<Shape> runs, auto run) {
        run(DotNeighbors<Value, Shape>{inputs.pairs<SumOf<Value>>(), runs, own,
                                       static_cast<const Value*>(others.const_data_ptr()),
                                       values_of<SumOf<Value>>(dots)},
            dots.numel(), runs.width);
      },
      others);
  return dots;
}

Grouping reverse_adjacency(const PairedValues& inputs) {
  const at::Tensor& indices = inputs.indices;
  const int64_t rows = indices.size(0) * inputs.rows;
  const at::Tensor labels =
      at::empty_like(indices, rows < kLargest<int32_t> ? at::kInt : at::kLong);
  const auto label = [&]<class Label>(Label) {
    parallel_for(indices, indices.numel(), 8,
                 LabelPairs<Label>{{indices.const_data_ptr<int64_t>(), nullptr, nullptr,
                                    indices.size(1), inputs.k(), inputs.rows},
                                   labels.mutable_data_ptr<Label>()});
  };
  labels.scalar_type() == at::kInt ? label(int32_t{}) : label(int64_t{});
  return {labels, rows};
}

// For narrow rows on the CPU, a sort would cost more than the sums. Each thread reads through all
// the pairs instead, and adds those of its own rows, in order.
constexpr int64_t kMostScatteredWidth = 16;

void scatter_on_cpu(const PairedValues& inputs, const at::Tensor& results) {
  const at::Tensor of_queries = inputs.values.to(sum_dtype(results));
  const at::Tensor sums = results.scalar_type() == of_queries.scalar_type()
                              ? results
                              : at::empty_like(results, of_queries.scalar_type());
  sums.zero_();
  const int64_t width = results.size(2);
  const int64_t rows = results.numel() / width;
  visit_dtype(sums, [&]<class T>(T) {
    parallel_shares(rows, ceil_div(kParallelGrain * rows, inputs.indices.numel()), [&](Span owned) {
      cpu::scatter_to_rows(inputs.pairs<T>(), of_queries.const_data_ptr<T>(), width, owned,
                           sums.mutable_data_ptr<T>());
    });
  });
  results.copy_(sums);
}

at::Tensor sum_choosers_host(bool is_meta, const at::Tensor& of_queries, const at::Tensor& indices,
                             const OptionalTensor& weights, const OptionalTensor& choices,
                             c10::SymInt rows) {
  at::Tensor results = checked_result(of_queries, indices, std::move(rows));
  if (is_meta) return results;
  const PairedValues inputs(of_queries, indices, weights, choices, results.size(1));
  check_layout({"of_queries", of_queries}, of_queries.scalar_type(), inputs.query_shape(),
               {"indices", indices});
  if (results.numel() == 0 || indices.numel() == 0) return results.zero_();
  if (results.is_cpu() && results.size(2) <= kMostScatteredWidth) {
    scatter_on_cpu(inputs, results);
    return results;
  }
  const Grouping grouping = reverse_adjacency(inputs);
  const int64_t chunks = indices.numel() / kChunkPairs;
  inputs.visit([&]<class Value, class Shape>(const Value* own, ColumnRuns<Shape> runs, auto run) {
    using T = SumOf<Value>;
    const Buffer<T> chunk_sums(results, chunks * runs.width);
    SumChoosers<Value, Shape> kernel = {inputs.pairs<T>(),
                                        runs,
                                        grouping.partition(),
                                        grouping.order.const_data_ptr<int64_t>(),
                                        own,
                                        chunk_sums.data(),
                                        nullptr};
    run(kernel, chunks * runs.per_row, runs.cost() * kChunkPairs);
    kernel.results = values_of<Value>(results);
    run(kernel, kernel.by_row.count * runs.per_row, runs.cost() * kernel.by_row.mean_size());
  });
  return results;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_operator<&sum_neighbors_host<false>, &sum_neighbors_autograd>(
      library,
      "_sum_neighbors(Tensor values, Tensor indices, Tensor? weights, Tensor? choices) -> Tensor");
  define_operator<&average_neighbors_host, &average_neighbors_autograd>(
      library, "_average_neighbors(Tensor values, Tensor indices, Tensor? weights) -> Tensor");
  define_operator<&choose_neighbors_host, &choose_neighbors_autograd>(
      library,
      "_choose_neighbors(Tensor values, Tensor indices, Tensor? weights, bool largest) "
      "-> (Tensor, Tensor)");
  define_operator<&dot_neighbors_host, &dot_neighbors_autograd>(
      library,
      "_dot_neighbors(Tensor values, Tensor indices, Tensor of_queries, Tensor? choices) "
      "-> Tensor");
  define_operator<&sum_choosers_host, &sum_choosers_autograd>(
      library,
      "_sum_choosers(Tensor of_queries, Tensor indices, Tensor? weights, Tensor? choices, "
      "SymInt rows) -> Tensor");
}

}  // namespace torch_knn
