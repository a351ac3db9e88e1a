#include <ATen/ops/full_like.h>

#include "ops/gather/gather.h"
#include "ops/umap/arguments.h"
#include "support/dispatch.h"

namespace torch_knn::umap {
namespace {

// Keeps the derivatives of the curve's power finite at a neighbour's own position.
constexpr double kSoftening = 1e-6;
// Where all neighbours are equally far, this makes them count alike.
constexpr double kLeastRoom = 1e-9;
// Of a squared distance, as a share of the reach's.
constexpr double kLeastSquare = 1e-30;

// Points are [n, k, c], weights [n, k, 1] and the result [n, 1, c]; 0 without any weight.
at::Tensor weighted_mean(const at::Tensor& points, const at::Tensor& weights) {
  const at::Tensor total = weights.sum(1, /*keepdim=*/true);
  return (weights * points).sum(1, /*keepdim=*/true) / total.masked_fill(total.eq(0), 1);
}

// Both are [n, k, 1]. They fall to 0 at the last distance, so nothing jumps when a neighbour is
// exchanged for another.
struct Influence {
  at::Tensor smooth;
  at::Tensor peaked;  // At a fitted row, on that row alone (Franke and Nielson, 1980).
};

Influence influence_of(const at::Tensor& given, const at::Tensor& is_padding) {
  // A further column of padding gives a row of none something to reduce.
  const at::Tensor distances = given.nan_to_num(0, 0, 0).clamp_min(0);
  const at::Tensor farthest = at::constant_pad_nd(distances, {0, 1}).amax(1, /*keepdim=*/true);
  // A list that is not full has no one to exchange.
  const at::Tensor reach =
      at::where(given.isfinite().all(1, /*keepdim=*/true), farthest, 2 * farthest);
  const at::Tensor squares = (distances / reach.masked_fill(reach.eq(0), 1)).square();
  const at::Tensor least =
      at::constant_pad_nd(squares.masked_fill(is_padding, 1), {0, 1}, 1).amin(1, /*keepdim=*/true);
  // As tensors, since the ONNX exporter drops the addition of a number as small as these.
  const at::Tensor room = at::full_like(least, kLeastRoom);
  const at::Tensor floor = at::full_like(least, kLeastSquare);
  const at::Tensor smooth = (1 - squares + room).square().masked_fill(is_padding, 0);
  return {smooth.unsqueeze(2), (smooth * ((least + floor) / (squares + floor))).unsqueeze(2)};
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
  const Influence influence = influence_of(given_distances.to(at::kDouble), is_padding);
  const at::Tensor points = gather_neighbors(embedding, indices).to(at::kDouble);
  // One step of mean shift. A row whose neighbours lie in two clusters then leans to one, where a
  // plain mean would leave it in the void between. More steps would make the map too steep.
  const at::Tensor squares =
      (points - weighted_mean(points, influence.peaked)).square().sum(2, /*keepdim=*/true);
  const at::Tensor similarity = 1 / (1 + a * (squares + kSoftening).pow(b));
  const at::Tensor estimate = weighted_mean(points, influence.smooth * similarity).squeeze(1);
  const at::Tensor is_broken =
      (given_distances.isnan() | valid.ne(given_indices)).any(1, /*keepdim=*/true);
  if (!residuals) return estimate.masked_fill(is_broken, kNaN<double>).to(dtype);

  check_floating({"residuals", *residuals});
  check_same_device({"residuals", *residuals}, {"embedding", embedding});
  check_same_shape({"residuals", *residuals}, {"embedding", embedding});
  const at::Tensor position =
      estimate + weighted_mean(gather_neighbors(*residuals, indices).to(at::kDouble),
                               influence.peaked * similarity)
                     .squeeze(1);
  // A fitted row gets its very bits back, and keeps the derivative.
  const at::Tensor first = at::constant_pad_nd(given_distances, {0, 1}, 1).narrow(1, 0, 1);
  const at::Tensor nearest = at::constant_pad_nd(indices, {0, 1}, -1).narrow(1, 0, 1);
  const at::Tensor fitted = gather_neighbors(embedding.detach(), nearest).squeeze(1);
  return at::where(first.eq(0) & nearest.ge(0), fitted + (position - position.detach()), position)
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
