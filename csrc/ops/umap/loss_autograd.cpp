#include "kernels/common/umap/loss.h"
#include "ops/gather/gather.h"
#include "ops/umap/loss.h"
#include "support/autograd_node.h"
#include "support/dispatch.h"

namespace torch_knn::umap {
namespace {

// The derivative's context, by name.
struct Saved {
  const at::Tensor& embedding;
  const at::Tensor& weights;
  const at::Tensor& edge_index;
  const at::Tensor& totals;
  const at::Tensor& key;
  double a;
  double b;
  int64_t negatives;
  double repulsion;

  explicit Saved(const Derivative::Context& context)
      : embedding(context.inputs[0]),
        weights(context.inputs[1]),
        edge_index(context.saved[0]),
        totals(context.saved[1]),
        key(context.saved[2]),
        a(context.options[0].toDouble()),
        b(context.options[1].toDouble()),
        negatives(context.options[2].toInt()),
        repulsion(context.options[3].toDouble()) {}
};

// The loss's gradients in ATen operators, which autograd can differentiate again. They serve
// forward mode and higher orders; the first-order backward is fused.
class Formulas {
 public:
  explicit Formulas(const Saved& saved)
      : embedding_(saved.embedding),
        pairs_(call_operator<"_umap_loss_pairs">(saved.edge_index, saved.weights.detach(),
                                                 embedding_.sym_size(0), saved.negatives,
                                                 saved.key)),
        is_padding_(pairs_[1].select(1, 0).lt(0)) {
    const at::Tensor difference = differences(embedding_);
    const at::Tensor given_square = difference.square().sum(-1);
    // Coincident points have no derivative, at any order.
    const at::Tensor coincide = given_square.eq(0);
    const at::Tensor square = given_square.masked_fill(coincide, 1);
    const at::Tensor odds = (saved.a * square.pow(saved.b)).masked_fill(coincide, 0);
    const at::Tensor edge_odds = odds.slice(1, 0, 1);
    const at::Tensor negative_odds = odds.slice(1, 1);
    const at::Tensor floored = negative_odds + kOddsFloor;
    const at::Tensor losses =
        edge_odds.log1p().sum(1) + saved.repulsion * floored.reciprocal().log1p().sum(1);
    const at::Tensor by_log_odds = at::cat(
        {edge_odds / (1 + edge_odds), -saved.repulsion * negative_odds / floored / (1 + floored)},
        1);

    const at::Tensor weights = saved.weights.masked_fill(is_padding_, 0);
    const at::Tensor total = weights.sum();
    // The kernel's total is NaN where an edge is broken, and then so is every derivative.
    const at::Tensor poison = (0 * saved.totals[1]).to(total.scalar_type());
    const at::Tensor inverse_total = total.gt(0) / at::where(total.gt(0), total, 1) + poison;
    const at::Tensor shares = weights * inverse_total;
    by_difference_ =
        (shares.unsqueeze(1) * by_log_odds * (2 * saved.b) / square).unsqueeze(-1) * difference;
    by_weight_ = ((losses - (shares * losses).sum()) * inverse_total).masked_fill(is_padding_, 0);
  }

  at::Tensor tangent(const at::Tensor& embedding_step, const at::Tensor& weight_step) const {
    return (by_difference_ * differences(embedding_step)).sum() +
           (by_weight_ * weight_step.masked_fill(is_padding_, 0)).sum();
  }

  Tensors gradients(const at::Tensor& upstream) const {
    const at::Tensor rows = pairs_.clamp_min(0);
    return {upstream * (scatter_rows(embedding_, rows[0], by_difference_) -
                        scatter_rows(embedding_, rows[1], by_difference_)),
            upstream * by_weight_};
  }

 private:
  // [edges, 1 + negatives, columns].
  at::Tensor differences(const at::Tensor& points) const {
    const at::Tensor ends = gather_rows(points, pairs_.clamp_min(0), pairs_.lt(0), 0);
    return ends[0] - ends[1];
  }

  at::Tensor embedding_;
  at::Tensor pairs_;
  at::Tensor is_padding_;
  at::Tensor by_difference_;
  at::Tensor by_weight_;
};

Tensors backward(const Derivative::Context& context, const Tensors& gradients,
                 const std::vector<bool>& /*needed*/) {
  const Saved saved(context);
  if (is_differentiated({saved.embedding, saved.weights, gradients[0]})) {
    return Formulas(saved).gradients(gradients[0]);
  }
  const auto [on_embedding, on_weights] = call_operator<"_umap_loss_backward", TensorPair>(
      gradients[0], saved.embedding, saved.edge_index, saved.weights, saved.a, saved.b,
      saved.negatives, saved.repulsion, saved.totals, saved.key);
  return {on_embedding, on_weights};
}

Tensors forward(const Derivative::Context& context, const Tensors& tangents) {
  return {Formulas(Saved(context)).tangent(tangents[0], tangents[1])};
}

}  // namespace

LossResults loss_autograd(const at::Tensor& embedding, const at::Tensor& edge_index,
                          const at::Tensor& weights, double a, double b,
                          int64_t negative_sample_rate, double repulsion_strength, c10::SymInt seed,
                          const std::optional<at::Tensor>& drawn) {
  LossResults results = below_autograd([&] {
    return call_operator<"_umap_loss", LossResults>(embedding, edge_index, weights, a, b,
                                                    negative_sample_rate, repulsion_strength, seed,
                                                    drawn);
  });
  attach_derivative({"UmapLossBackward", backward, forward},
                    {{embedding, weights},
                     {edge_index, std::get<1>(results), std::get<2>(results)},
                     {a, b, negative_sample_rate, repulsion_strength}},
                    {std::get<0>(results)});
  return results;
}

}  // namespace torch_knn::umap
