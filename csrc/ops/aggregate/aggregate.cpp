#include "ops/aggregate/aggregate.h"

#include "support/dispatch.h"

namespace torch_knn {
namespace {

// Kernels take one batch dimension. Those along which the values are shared join the queries
// instead, so that the values are never copied.
class FoldedBatch {
 public:
  FoldedBatch(const at::Tensor& values, c10::SymIntArrayRef batch)
      : batch_(batch.begin(), batch.end()) {
    const c10::SymIntArrayRef own = batch_shape(values);
    const size_t missing = batch.size() - own.size();
    std::vector<int64_t> shared;
    for (size_t i = 0; i < batch.size(); ++i) {
      const bool is_shared = i < missing || TORCH_GUARD_OR_FALSE(own[i - missing].sym_eq(1));
      (is_shared ? shared : order_).push_back(static_cast<int64_t>(i));
      (is_shared ? sharers_ : parts_) *= batch[i];
    }
    order_.insert(order_.end(), shared.begin(), shared.end());
    order_.insert(order_.end(), {std::ssize(batch), std::ssize(batch) + 1});
  }

  at::Tensor fold_values(const at::Tensor& values) const {
    return values.reshape_symint({parts_, values.sym_size(-2), values.sym_size(-1)});
  }

  at::Tensor fold_pairs(const at::Tensor& pairs) const {
    c10::SymDimVector shape = batch_;
    shape.append({pairs.sym_size(-2), pairs.sym_size(-1)});
    return pairs.expand_symint(shape).permute(order_).reshape_symint(
        {parts_, sharers_ * pairs.sym_size(-2), pairs.sym_size(-1)});
  }

  at::Tensor unfold(const at::Tensor& results, const c10::SymInt& queries) const {
    c10::SymDimVector shape;
    std::vector<int64_t> back(order_.size());
    for (size_t i = 0; i < order_.size(); ++i) {
      if (i < batch_.size()) shape.push_back(batch_[order_[i]]);
      back[order_[i]] = static_cast<int64_t>(i);
    }
    shape.append({queries, results.sym_size(-1)});
    return results.view_symint(shape).permute(back).contiguous();
  }

 private:
  c10::SymDimVector batch_;
  std::vector<int64_t> order_;
  c10::SymInt parts_ = 1;
  c10::SymInt sharers_ = 1;
};

c10::SymDimVector check_aggregation(const at::Tensor& table, const at::Tensor& indices,
                                    const OptionalTensor& weights, std::string_view reduce) {
  check_same_device({"indices", indices}, {"values", table});
  check_integer({"indices", indices});
  TORCH_CHECK(indices.dim() >= 2, "indices must have shape [..., n, k], got ", indices.sym_sizes());
  TORCH_CHECK(reduce == "sum" || reduce == "mean" || reduce == "max" || reduce == "min",
              "reduce must be one of sum, mean, max, min, got '", reduce, "'");
  const c10::SymDimVector batch =
      broadcast_batch({"indices", indices}, batch_shape(table), "values");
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

at::Tensor aggregate_composite(const at::Tensor& values, const at::Tensor& indices,
                               const OptionalTensor& weights, std::string_view reduce) {
  check_dense({"values", values});
  check_aggregated({"values", values});
  TORCH_CHECK(values.dim() >= 1, "values must have shape [..., rows, columns] or [rows], got []");
  const at::Tensor table = values.dim() == 1 ? values.unsqueeze(1) : values;
  const FoldedBatch batch(table, check_aggregation(table, indices, weights, reduce));
  const at::ScalarType working = working_dtype({"values", values}, {"values", values});
  const at::Tensor rows = batch.fold_pairs(indices);
  OptionalTensor factors;
  if (weights) factors = batch.fold_pairs(weights->to(working));
  if (reduce == "mean") {
    const at::Tensor counts = rows.ne(-1).sum(-1, /*keepdim=*/true, working).clamp_min(1);
    factors = factors ? *factors / counts : counts.reciprocal().expand_as(rows);
  }
  const at::Tensor folded = batch.fold_values(table);
  const at::Tensor results =
      batch.unfold(reduce == "sum" || reduce == "mean"
                       ? call_sum_neighbors(folded, rows, factors, {})
                       : std::get<0>(call_operator<"_choose_neighbors", TensorPair>(
                             folded, rows, factors, reduce == "max")),
                   indices.sym_size(-2));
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
