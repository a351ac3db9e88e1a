#include <c10/core/GradMode.h>

#include "kernels/common/sparse/pairs.h"
#include "ops/sparse/sparse.h"
#include "support/autograd_node.h"
#include "support/batch_layout.h"
#include "support/grouping.h"
#include "support/parallel_for.h"

namespace torch_knn::sparse {
namespace {

int64_t mean_stored(const PreparedRows& rows) {
  return 1 + rows.values.numel() / rows.given.offsets.numel();
}

// The inputs are the two sides' values. The constants are their offsets and columns, then the
// indices and the distances.
Tensors distances_backward(const Derivative::Context& context, const Tensors& gradients,
                           const std::vector<bool>& needed) {
  // PyTorch's sparse tensors would cut a higher derivative off without a word.
  TORCH_CHECK_NOT_IMPLEMENTED(!c10::GradMode::is_enabled(),
                              "A distance of sparse rows has first derivatives only, so its "
                              "backward needs create_graph=False");
  const auto metric = static_cast<Kind>(context.options[0].toInt());
  const Tensors& saved = context.saved;
  const std::array sides = {PreparedRows({saved[0], saved[1], context.inputs[0]}, metric),
                            PreparedRows({saved[2], saved[3], context.inputs[1]}, metric)};
  const at::Tensor& indices = saved[4];
  const at::Tensor upstream = gradients[0].contiguous();
  Tensors results;
  for (const int side : {0, 1}) {
    const PreparedRows& own = sides[side];
    results.push_back(at::empty({needed[side] ? own.values.numel() : 0}, own.values.options()));
    std::optional<Grouping> choosers;
    if (side == 1 && needed[side]) choosers.emplace(indices, own.sizes.numel());
    visit_dtype(upstream, [&]<class T>(T) {
      parallel_for(indices, results[side].numel(), 32 * (1 + indices.size(1)),
                   ValueGradients<T>{metric, own.view(), sides[1 - side].view(),
                                     data_or_null<double>(own.scales),
                                     data_or_null<int64_t>(indices), indices.size(1),
                                     choosers ? data_or_null<int64_t>(choosers->offsets) : nullptr,
                                     choosers ? data_or_null<int64_t>(choosers->order) : nullptr,
                                     data_or_null<T>(saved[5]), data_or_null<T>(upstream),
                                     results[side].mutable_data_ptr<double>()});
    });
  }
  return {needed[0] ? results[0] : at::Tensor(), needed[1] ? results[1] : at::Tensor()};
}

Tensors distances_forward(const Derivative::Context& /*context*/, const Tensors& /*tangents*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "A distance of sparse rows has no forward mode");
}

}  // namespace

at::Tensor pair_distances(const Operands& operands, const at::Tensor& given_indices) {
  const at::Tensor indices = given_indices.contiguous();
  const c10::DeviceGuard device(indices.device());
  at::Tensor distances = at::empty(indices.sizes(), operands.distance_options);
  visit_dtype(distances, [&]<class T>(T) {
    parallel_for(indices, indices.numel(),
                 8 * (mean_stored(operands.query) + mean_stored(operands.corpus)),
                 PairDistances<T>{operands.measure<T>(), indices.const_data_ptr<int64_t>(),
                                  indices.size(1), distances.mutable_data_ptr<T>()});
  });
  if (operands.metric == Kind::Jaccard) return distances;
  const Csr& query = operands.query.given;
  const Csr& corpus = operands.corpus.given;
  attach_derivative(
      {"SparseDistanceBackward", distances_backward, distances_forward},
      {{query.values, corpus.values},
       {query.offsets, query.columns, corpus.offsets, corpus.columns, indices, distances.detach()},
       {static_cast<int64_t>(operands.metric)}},
      {distances});
  return distances;
}

}  // namespace torch_knn::sparse
