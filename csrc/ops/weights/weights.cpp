#include "support/checks.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

at::ScalarType check_arguments(const at::Tensor& distances, const at::Tensor& temperature) {
  check_dense({"distances", distances});
  check_dense({"temperature", temperature});
  TORCH_CHECK(distances.dim() >= 1, "distances must have shape [..., k], got []");
  TORCH_CHECK(!temperature.is_complex() && temperature.scalar_type() != at::kBool,
              "temperature must be real, got ", temperature.scalar_type());
  TORCH_CHECK(at::is_expandable_to(temperature.sym_sizes(), distances.sym_sizes()),
              "temperature must broadcast to the shape of distances (", distances.sym_sizes(),
              "), got ", temperature.sym_sizes());
  // As elsewhere in PyTorch, a scalar may stay on the CPU and does not decide the dtype.
  if (temperature.dim() > 0 || !temperature.is_cpu()) {
    check_same_device({"temperature", temperature}, {"distances", distances});
  }
  const bool promotes = temperature.dim() > 0 && temperature.is_floating_point();
  return working_dtype({"distances", distances},
                       {"temperature", promotes ? temperature : distances});
}

at::Tensor neighbor_weights_composite(const at::Tensor& distances, const at::Tensor& temperature) {
  const at::ScalarType dtype = check_arguments(distances, temperature);
  // In float32, the quotient would lose what tells large, close distances apart.
  const at::Tensor values = distances.to(at::kDouble);
  // NaN is no padding, and spreads to its whole row.
  const at::Tensor present = ~values.isinf();
  const at::Tensor logits = at::where(present, values, 0) / -temperature.to(at::kDouble);
  // An empty row keeps finite logits, so that neither it nor its gradient becomes NaN.
  const at::Tensor silenced = ~present & present.any(-1, /*keepdim=*/true);
  return at::where(present, logits.masked_fill(silenced, -kInfinity<double>).softmax(-1), 0)
      .to(dtype);
}

}  // namespace

at::Tensor neighbor_weights(const at::Tensor& distances, const at::Tensor& temperature) {
  return call_operator<"neighbor_weights">(distances, temperature);
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&neighbor_weights_composite>(
      library, "neighbor_weights(Tensor distances, Tensor temperature) -> Tensor");
}

}  // namespace torch_knn
