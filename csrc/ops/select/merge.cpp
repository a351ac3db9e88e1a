#include "kernels/common/order.h"
#include "ops/gather/gather.h"
#include "support/checks.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

TensorPair merge(at::TensorList distances, at::TensorList indices, c10::SymInt k, bool largest) {
  TORCH_CHECK(!distances.empty() && indices.size() == distances.size(),
              "distances and indices must be lists of one length, at least 1, got ",
              distances.size(), " and ", indices.size());
  const Named first = {"distances", distances[0]};
  for (size_t i = 0; i < distances.size(); ++i) {
    const at::Tensor& part = distances[i];
    check_same_device({"distances", part}, first);
    TORCH_CHECK(part.is_floating_point(), "distances must be floating-point, got ",
                part.scalar_type());
    TORCH_CHECK(part.dim() >= 1 && part.dim() == distances[0].dim() &&
                    part.sym_sizes().slice(0, part.dim() - 1) ==
                        distances[0].sym_sizes().slice(0, part.dim() - 1),
                "distances must have shapes [..., k] that differ in k alone, got ",
                distances[0].sym_sizes(), " and ", part.sym_sizes());
    check_same_device({"indices", indices[i]}, first);
    check_integer({"indices", indices[i]});
    check_same_shape({"indices", indices[i]}, {"distances", part});
  }
  // In the order of their indices, ties go the way they do in one search.
  const at::Tensor given = at::cat(indices, -1);
  const auto [sorted, order] =
      call_valid_indices(given, kLargest<int64_t>).sort(std::optional<bool>(true), -1, false);
  const at::Tensor joined = at::cat(distances, -1);
  const at::Tensor values = joined.to(working_dtype({"distances", joined}, {"distances", joined}))
                                .gather(-1, order)
                                .masked_fill(sorted.lt(0), kNaN<double>);
  const auto [chosen, places] = select_k(values, std::move(k), largest, false, {});
  // A query that failed in any part has failed in the whole.
  const at::Tensor has_failed =
      ((joined.isnan() & given.lt(0)) | given.lt(-1)).any(-1, /*keepdim=*/true);
  return {chosen.masked_fill(has_failed, kNaN<double>),
          take_columns(sorted, places, -1).masked_fill(has_failed, -1)};
}

}  // namespace

Neighbors merge_neighbors(at::TensorList distances, at::TensorList indices, c10::SymInt k,
                          bool largest) {
  return call_search<"merge_neighbors">(distances, indices, k, largest);
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&merge>(
      library,
      "merge_neighbors(Tensor[] distances, Tensor[] indices, SymInt k, bool largest=False) "
      "-> (Tensor, Tensor)");
}

}  // namespace torch_knn
