#include "ops/umap/memberships.h"

#include "kernels/common/umap/memberships.h"
#include "ops/umap/arguments.h"
#include "support/autograd_node.h"
#include "support/batch_layout.h"
#include "support/dispatch.h"
#include "support/parallel_for.h"

namespace torch_knn::umap {
namespace {

// The kernel's memberships and sharpness, which are differentiable, then its two kinds of shares.
using Results = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

constexpr int64_t kCostPerNeighbor = 200;

Results call_memberships(const at::Tensor& distances, double local_connectivity) {
  return call_operator<"_umap_memberships", Results>(distances, local_connectivity);
}

void check_arguments(const at::Tensor& distances, double local_connectivity) {
  check_matrix({"distances", distances});
  check_working_dtype({"distances", distances}, {"distances", distances});
  check_not_negative("local_connectivity", local_connectivity);
}

Results memberships_host(bool is_meta, const at::Tensor& given, double local_connectivity) {
  check_arguments(given, local_connectivity);
  const auto per_slot = [&] { return at::empty_symint(given.sym_sizes(), given.options()); };
  const auto per_row = [&] {
    return at::empty_symint({given.sym_size(0), 1}, given.options().dtype(at::kDouble));
  };
  Results results = {per_slot(), per_row(), per_slot(), per_row()};
  if (is_meta) return results;
  const at::Tensor distances = given.contiguous();
  const int64_t k = distances.size(1);
  visit_dtype(distances, [&]<class T>(T) {
    parallel_for(distances, distances.size(0), k * kCostPerNeighbor,
                 Memberships<T>{distances.const_data_ptr<T>(), k, local_connectivity,
                                std::get<0>(results).mutable_data_ptr<T>(),
                                std::get<2>(results).mutable_data_ptr<T>(),
                                std::get<1>(results).mutable_data_ptr<double>(),
                                std::get<3>(results).mutable_data_ptr<double>()});
  });
  return results;
}

at::Tensor gradient_host(bool is_meta, const at::Tensor& given_upstream, const at::Tensor& given,
                         double local_connectivity) {
  check_arguments(given, local_connectivity);
  check_same_device({"upstream", given_upstream}, {"distances", given});
  check_working_dtype({"upstream", given_upstream}, {"distances", given});
  check_same_shape({"upstream", given_upstream}, {"distances", given});
  at::Tensor gradient = at::empty_symint(given.sym_sizes(), given.options());
  if (is_meta) return gradient;
  const at::Tensor upstream = given_upstream.contiguous();
  const at::Tensor distances = given.contiguous();
  const int64_t k = distances.size(1);
  visit_dtype(distances, [&]<class T>(T) {
    parallel_for(distances, distances.size(0), k * kCostPerNeighbor,
                 MembershipGradient<T>{upstream.const_data_ptr<T>(), distances.const_data_ptr<T>(),
                                       k, local_connectivity, gradient.mutable_data_ptr<T>()});
  });
  return gradient;
}

at::Tensor row_sum(const at::Tensor& values) { return values.sum(-1, /*keepdim=*/true); }

// The derivatives in ATen operators, which autograd can differentiate again. They serve forward
// mode and higher orders, in float64.
class MembershipFormulas {
 public:
  explicit MembershipFormulas(const Derivative::Context& context)
      : dtype_(context.inputs[0].scalar_type()),
        counted_(context.inputs[0].isfinite() & context.inputs[0].gt(0)) {
    const auto [memberships, sharpness, rho_shares, floor_shares] =
        call_memberships(context.inputs[0].to(at::kDouble), context.options[0].toDouble());
    sharpness_ = sharpness;
    rho_shares_ = rho_shares;
    const at::Tensor distances = counted(context.inputs[0]);
    excess_ = (distances - row_sum(rho_shares * distances)).relu();
    moving_ = at::where(excess_.gt(0), memberships, 0);
    const at::Tensor slope = row_sum(moving_ * excess_);
    const at::Tensor is_solved = floor_shares.eq(0) & slope.gt(0);
    sharpness_by_excess_ =
        at::where(is_solved, -sharpness / at::where(is_solved, slope, 1), 0) * moving_;
    sharpness_by_distance_ = -sharpness * floor_shares * sharpness;
  }

  Tensors tangents(const at::Tensor& given_step) const {
    const at::Tensor step = counted(given_step);
    const at::Tensor excess_step = step - row_sum(rho_shares_ * step);
    const at::Tensor sharpness_step =
        row_sum(sharpness_by_excess_ * excess_step) + sharpness_by_distance_ * row_sum(step);
    return {(-moving_ * (sharpness_ * excess_step + excess_ * sharpness_step)).to(dtype_),
            sharpness_step};
  }

  at::Tensor gradient(const Tensors& upstream) const {
    const at::Tensor on_exponent =
        upstream[0].defined() ? -counted(upstream[0]) * moving_ : at::zeros_like(moving_);
    at::Tensor on_sharpness = row_sum(on_exponent * excess_);
    if (upstream[1].defined()) on_sharpness = on_sharpness + upstream[1];
    const at::Tensor on_excess = on_exponent * sharpness_ + on_sharpness * sharpness_by_excess_;
    return counted(on_excess - rho_shares_ * row_sum(on_excess) +
                   on_sharpness * sharpness_by_distance_)
        .to(dtype_);
  }

 private:
  at::Tensor counted(const at::Tensor& values) const {
    return at::where(counted_, values.to(at::kDouble), 0);
  }

  at::ScalarType dtype_;
  at::Tensor counted_;
  at::Tensor sharpness_;
  at::Tensor rho_shares_;
  at::Tensor excess_;
  at::Tensor moving_;  // The memberships below 1.
  at::Tensor sharpness_by_excess_;
  at::Tensor sharpness_by_distance_;
};

Tensors memberships_backward(const Derivative::Context& context, const Tensors& gradients,
                             const std::vector<bool>& /*needed*/) {
  if (gradients[1].defined() || is_differentiated({context.inputs[0], gradients[0]})) {
    return {MembershipFormulas(context).gradient(gradients)};
  }
  return {call_operator<"_umap_memberships_backward">(gradients[0], context.inputs[0],
                                                      context.options[0].toDouble())};
}

Tensors memberships_forward(const Derivative::Context& context, const Tensors& tangents) {
  return MembershipFormulas(context).tangents(tangents[0]);
}

Results memberships_autograd(const at::Tensor& distances, double local_connectivity) {
  Results results = below_autograd([&] { return call_memberships(distances, local_connectivity); });
  attach_derivative({"UmapMembershipsBackward", memberships_backward, memberships_forward},
                    {{distances}, {}, {local_connectivity}},
                    {std::get<0>(results), std::get<1>(results)});
  return results;
}

}  // namespace

at::Tensor memberships_of(const at::Tensor& distances, double local_connectivity) {
  return std::get<0>(call_memberships(distances, local_connectivity));
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_operator<&memberships_host, &memberships_autograd>(
      library,
      "_umap_memberships(Tensor distances, float local_connectivity) "
      "-> (Tensor, Tensor, Tensor, Tensor)");
  define_operator<&gradient_host>(library,
                                  "_umap_memberships_backward(Tensor upstream, Tensor distances, "
                                  "float local_connectivity) -> Tensor");
}

}  // namespace torch_knn::umap
