#include "ops/aggregate/aggregate.h"

#include "support/dispatch.h"
#include "support/folded_batch.h"

namespace torch_knn {
namespace {

c10::SymDimVector check_aggregation(const at::Tensor& table, const at::Tensor& indices,
                                    const OptionalTensor& weights, std::string_view reduce) {
  check_same_device({"indices", indices}, {"values", table});
  check_integer({"indices", indices});
  TORCH_CHECK(indices.dim() >= 2, "indices must have shape [..., n, k], got ", indices.sym_sizes());
  TORCH_CHECK(reduce == "sum" || reduce == "mean" || reduce == "max" || reduce == "min",
              "reduce must be one of sum, mean, max, min, got '", reduce, "'");
  c10::SymDimVector batch = broadcast_batch({"indices", indices}, batch_shape(table), "values");
  if (!weights) return batch;
  check_same_device({"weights", *weights}, {"values", table});
  check_aggregated({"weights", *weights});
  TORCH_CHECK(weights->dim() >= 2, "weights must have shape [..., n, k], got ",
              weights->sym_sizes());
  TORCH_SYM_CHECK(weights->sym_size(-2)
                      .sym_eq(indices.sym_size(-2))
                      .sym_and(weights->sym_size(-1).sym_eq(indices.sym_size(-1))),
                  "weights must have one entry for each of indices (shape ", indices.sym_sizes(),
                  "), got ", weights->sym_sizes());
  return broadcast_batch({"weights", *weights}, batch, "values and indices");
}

at::Tensor reduced(const at::Tensor& values, const at::Tensor& indices,
                   const OptionalTensor& weights, std::string_view reduce) {
  if (reduce == "sum") return call_sum_neighbors(values, indices, weights, {});
  if (reduce == "mean") return call_operator<"_average_neighbors">(values, indices, weights);
  return std::get<0>(
      call_operator<"_choose_neighbors", TensorPair>(values, indices, weights, reduce == "max"));
}

at::Tensor aggregate_composite(const at::Tensor& values, const at::Tensor& indices,
                               const OptionalTensor& weights, std::string_view reduce) {
  check_dense({"values", values});
  check_aggregated({"values", values});
  TORCH_CHECK(values.dim() >= 1, "values must have shape [..., rows, columns] or [rows], got []");
  const at::Tensor table = values.dim() == 1 ? values.unsqueeze(1) : values;
  const FoldedBatch batch(table, check_aggregation(table, indices, weights, reduce));
  const at::Tensor folded = batch.fold_rows(table);
  const at::Tensor rows = batch.fold_queries(indices);
  OptionalTensor factors;
  if (weights) factors = batch.fold_queries(weights->to(sum_dtype(values)));
  const at::Tensor results =
      batch.unfold(reduced(folded, rows, factors, reduce), indices.sym_size(-2));
  return values.dim() == 1 ? results.squeeze(-1) : results;
}

}  // namespace

bool can_aggregate(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf ||
         dtype == at::kBFloat16;
}

void check_aggregated(Named values) {
  TORCH_CHECK(can_aggregate(values.tensor.scalar_type()), values.name,
              " must be float32, float64, float16 or bfloat16, got ", values.tensor.scalar_type());
}

at::Tensor call_sum_neighbors(const at::Tensor& values, const at::Tensor& indices,
                              const OptionalTensor& weights, const OptionalTensor& choices) {
  return call_operator<"_sum_neighbors">(values, indices, weights, choices);
}

at::Tensor call_sum_choosers(const at::Tensor& of_queries, const at::Tensor& indices,
                             const OptionalTensor& weights, const OptionalTensor& choices,
                             c10::SymInt rows) {
  return call_operator<"_sum_choosers">(of_queries, indices, weights, choices, rows);
}

at::Tensor aggregate_neighbors(const at::Tensor& values, const at::Tensor& indices,
                               const OptionalTensor& weights, std::string_view reduce) {
  return call_operator<"aggregate_neighbors">(values, indices, weights, reduce);
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&aggregate_composite>(
      library,
      "aggregate_neighbors(Tensor values, Tensor indices, Tensor? weights=None, str reduce='sum') "
      "-> Tensor");
}

}  // namespace torch_knn
