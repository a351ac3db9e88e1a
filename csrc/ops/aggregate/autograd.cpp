#include <array>

#include "ops/aggregate/aggregate.h"
#include "support/autograd_node.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

// The three factors, and the pairs that join them. An operator leaves one factor out, and returns
// the derivative in it.
struct Product {
  enum Factor : uint8_t { Values, Weights, OfQueries };

  std::array<OptionalTensor, 3> factors;
  at::Tensor indices;
  OptionalTensor choices;
  c10::SymInt rows = 0;  // Only where the values are left out.

  at::Tensor derivative_in(int64_t factor) const {
    const auto given = [&](Factor which) { return factors[which].value_or(at::Tensor()); };
    if (factor == OfQueries) {
      return call_sum_neighbors(given(Values), indices, factors[Weights], choices);
    }
    if (factor == Weights) {
      return call_operator<"_dot_neighbors">(given(Values), indices, given(OfQueries), choices);
    }
    return call_sum_choosers(given(OfQueries), indices, factors[Weights], choices,
                             factors[Values] ? given(Values).sym_size(1) : rows);
  }

  Product with(int64_t factor, const at::Tensor& tensor) const {
    Product other = *this;
    other.factors[factor] = tensor;
    return other;
  }
};

// A context's constants are the indices, any choices, and any weights that are not an input. Its
// options are the factor left out, whether there are choices, the rows, and each input's factor.
constexpr size_t kFirstInputOption = 3;

int64_t factor_of(const Derivative::Context& context, size_t input) {
  return context.options[kFirstInputOption + input].toInt();
}

Product product_of(const Derivative::Context& context) {
  const bool has_choices = context.options[1].toBool();
  Product product = {{}, context.saved[0], {}, context.options[2].toSymInt()};
  if (has_choices) product.choices = context.saved[1];
  if (context.saved.size() > (has_choices ? 2 : 1)) {
    product.factors[Product::Weights] = context.saved.back();
  }
  for (size_t i = 0; i < context.inputs.size(); ++i) {
    product.factors[factor_of(context, i)] = context.inputs[i];
  }
  return product;
}

Tensors product_backward(const Derivative::Context& context, const Tensors& gradients,
                         const std::vector<bool>& needed) {
  const Product product = product_of(context).with(context.options[0].toInt(), gradients[0]);
  Tensors results(needed.size());
  for (size_t i = 0; i < needed.size(); ++i) {
    if (needed[i]) results[i] = product.derivative_in(factor_of(context, i));
  }
  return results;
}

Tensors product_forward(const Derivative::Context& context, const Tensors& tangents) {
  const Product product = product_of(context);
  const auto along = [&](size_t i) {
    return product.with(factor_of(context, i), tangents[i])
        .derivative_in(context.options[0].toInt());
  };
  return {tangents.size() == 1 ? along(0) : along(0) + along(1)};
}

void attach_product(const Product& product, Product::Factor left_out, const at::Tensor& result) {
  Derivative::Context context = {
      {}, {product.indices}, {int64_t{left_out}, product.choices.has_value(), product.rows}};
  if (product.choices) context.saved.push_back(*product.choices);
  for (int64_t factor = 0; factor < std::ssize(product.factors); ++factor) {
    const OptionalTensor& tensor = product.factors[factor];
    if (!tensor) continue;
    if (factor == Product::Weights && !is_differentiated({*tensor})) {
      context.saved.push_back(*tensor);
    } else {
      context.inputs.push_back(*tensor);
      context.options.emplace_back(factor);
    }
  }
  // Only the weights' gradient reads the values, so without it a memory bank may move on.
  const bool reads_inputs = context.inputs.size() > 1;
  attach_derivative({"AggregateNeighborsBackward", product_backward, product_forward, reads_inputs},
                    std::move(context), {result});
}

at::Tensor differentiable(const Product& product, Product::Factor left_out) {
  at::Tensor result = below_autograd([&] { return product.derivative_in(left_out); });
  attach_product(product, left_out, result);
  return result;
}

}  // namespace

at::Tensor sum_neighbors_autograd(const at::Tensor& values, const at::Tensor& indices,
                                  const OptionalTensor& weights, const OptionalTensor& choices) {
  return differentiable({{values, weights, {}}, indices, choices}, Product::OfQueries);
}

at::Tensor sum_choosers_autograd(const at::Tensor& of_queries, const at::Tensor& indices,
                                 const OptionalTensor& weights, const OptionalTensor& choices,
                                 c10::SymInt rows) {
  return differentiable({{std::nullopt, weights, of_queries}, indices, choices, std::move(rows)},
                        Product::Values);
}

at::Tensor dot_neighbors_autograd(const at::Tensor& values, const at::Tensor& indices,
                                  const at::Tensor& of_queries, const OptionalTensor& choices) {
  return differentiable({{values, std::nullopt, of_queries}, indices, choices}, Product::Weights);
}

// A mean has the derivatives of a sum whose weights are divided by the count. Such a sum would not
// give equal values back exactly.
at::Tensor average_neighbors_autograd(const at::Tensor& values, const at::Tensor& indices,
                                      const OptionalTensor& weights) {
  at::Tensor results =
      below_autograd([&] { return call_operator<"_average_neighbors">(values, indices, weights); });
  if (!is_differentiated({values, weights.value_or(values)})) return results;
  const at::Tensor counts =
      indices.ne(-1).sum(-1, /*keepdim=*/true, sum_dtype(values)).clamp_min(1);
  const at::Tensor shares = weights ? *weights / counts : counts.reciprocal().expand_as(indices);
  attach_product({{values, shares, {}}, indices, {}}, Product::OfQueries, results);
  return results;
}

// With its choices held fixed, a maximum is a sum.
TensorPair choose_neighbors_autograd(const at::Tensor& values, const at::Tensor& indices,
                                     const OptionalTensor& weights, bool largest) {
  const auto [results, choices] = below_autograd([&] {
    return call_operator<"_choose_neighbors", TensorPair>(values, indices, weights, largest);
  });
  attach_product({{values, weights, {}}, indices, choices}, Product::OfQueries, results);
  return {results, choices};
}

}  // namespace torch_knn
