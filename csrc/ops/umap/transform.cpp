#include "ops/gather/gather.h"
#include "ops/umap/arguments.h"
#include "ops/umap/memberships.h"
#include "support/dispatch.h"

namespace torch_knn::umap {
namespace {

constexpr int kShifts = 8;
// A residual has faded to a tenth where the nearest row is half as far as the next.
constexpr int kFadePower = 8;
// Keeps the derivatives of the curve's power finite at a neighbour's own position.
constexpr double kSoftening = 1e-6;

// Points are [n, k, c], weights [n, k, 1] and the result [n, 1, c]; 0 without any weight.
at::Tensor weighted_mean(const at::Tensor& points, const at::Tensor& weights) {
  const at::Tensor total = weights.sum(1, /*keepdim=*/true);
  return (weights * points).sum(1, /*keepdim=*/true) / total.masked_fill(total.eq(0), 1);
}

// Mean shift under the embedding's own similarity. A row whose neighbours lie in two clusters joins
// one, where a plain mean would leave it in the void between.
at::Tensor settle(const at::Tensor& points, const at::Tensor& memberships, double a, double b) {
  at::Tensor position = weighted_mean(points, memberships);
  for (int shift = 0; shift < kShifts; ++shift) {
    const at::Tensor square = (points - position).square().sum(2, /*keepdim=*/true);
    position = weighted_mean(points, memberships / (1 + a * (square + kSoftening).pow(b)));
  }
  return position.squeeze(1);
}

// 1 at the nearest row, and 0 where another is as near. Both are [n, 1].
at::Tensor residual_share(const at::Tensor& first, const at::Tensor& second) {
  const at::Tensor has_next = second.isfinite() & second.gt(first) & first.ge(0);
  const at::Tensor ratio = first.masked_fill(~has_next, 1) / second.masked_fill(~has_next, 1);
  return (1 - ratio.square()).pow(kFadePower);
}

// In float64, so that a float32 result does not show how a batch was split among threads.
at::Tensor transform(const at::Tensor& given_distances, const at::Tensor& given_indices,
                     const at::Tensor& embedding, double a, double b,
                     const std::optional<at::Tensor>& residuals) {
  check_neighbors(given_distances, given_indices);
  check_matrix({"embedding", embedding});
  check_same_device({"embedding", embedding}, {"distances", given_distances});
  check_curve(a, b);
  const at::ScalarType dtype =
      working_dtype({"distances", given_distances}, {"embedding", embedding});
  const at::Tensor valid = call_valid_indices(given_indices, embedding.sym_size(0));
  const at::Tensor is_padding = valid.lt(0) | ~given_distances.isfinite();
  const at::Tensor indices = valid.masked_fill(is_padding, -1);
  const at::Tensor distances =
      given_distances.to(at::kDouble).masked_fill(is_padding, kInfinity<double>);
  const at::Tensor estimate =
      settle(gather_neighbors(embedding, indices).to(at::kDouble),
             memberships_of(distances, /*local_connectivity=*/0).unsqueeze(2), a, b);
  const at::Tensor is_broken =
      (given_distances.isnan() | valid.ne(given_indices)).any(1, /*keepdim=*/true);
  if (!residuals) return estimate.masked_fill(is_broken, kNaN<double>).to(dtype);

  check_floating({"residuals", *residuals});
  check_same_device({"residuals", *residuals}, {"embedding", embedding});
  check_same_shape({"residuals", *residuals}, {"embedding", embedding});
  const at::Tensor padded = at::constant_pad_nd(distances, {0, 2}, kInfinity<double>);
  const at::Tensor first = padded.narrow(1, 0, 1);
  const at::Tensor nearest = at::constant_pad_nd(indices, {0, 1}, -1).narrow(1, 0, 1);
  const at::Tensor position = estimate + residual_share(first, padded.narrow(1, 1, 1)) *
                                             gather_neighbors(*residuals, nearest).squeeze(1);
  // A fitted row gets its very bits back, and keeps the derivative.
  const at::Tensor fitted = gather_neighbors(embedding.detach(), nearest).squeeze(1);
  return at::where(first.eq(0), fitted + (position - position.detach()), position)
      .masked_fill(is_broken, kNaN<double>)
      .to(dtype);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&transform>(library,
                               "umap_transform(Tensor distances, Tensor indices, Tensor embedding, "
                               "float a, float b, Tensor? residuals=None) -> Tensor");
}

}  // namespace torch_knn::umap
