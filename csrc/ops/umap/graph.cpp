#include "kernels/common/umap/mirrors.h"
#include "ops/umap/arguments.h"
#include "ops/umap/memberships.h"
#include "support/batch_layout.h"
#include "support/dispatch.h"
#include "support/parallel_for.h"

namespace torch_knn::umap {
namespace {

constexpr int64_t kMaxScannedList = 64;

// The outputs of the Mirrors kernel, in its order.
using Slots = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

Slots mirrors_host(bool is_meta, const at::Tensor& given_distances,
                   const at::Tensor& given_indices) {
  check_neighbors(given_distances, given_indices);
  check_working_dtype({"distances", given_distances}, {"distances", given_distances});
  const c10::SymInt count = given_indices.sym_numel();
  const auto empty = [&](c10::SymIntArrayRef shape, at::ScalarType dtype) {
    return at::empty_symint(shape, given_indices.options().dtype(dtype));
  };
  Slots slots = {empty({2, count}, at::kLong), empty({count}, at::kLong), empty({count}, at::kBool),
                 empty(given_indices.sym_sizes(), at::kBool)};
  if (is_meta) return slots;
  const at::Tensor distances = given_distances.contiguous();
  const at::Tensor indices = given_indices.to(at::kLong).contiguous();
  if (indices.is_cpu()) check_index_range({"indices", indices}, indices.size(0));
  at::Tensor sorted;
  at::Tensor columns;
  if (indices.size(1) > kMaxScannedList) {
    std::tie(sorted, columns) =
        indices.masked_fill(~distances.isfinite(), -1).sort(std::optional<bool>(true), 1, false);
  }
  visit_dtype(distances, [&]<class T>(T) {
    parallel_for(
        indices, indices.numel(), 4 * indices.size(1),
        Mirrors<T>{distances.const_data_ptr<T>(), indices.const_data_ptr<int64_t>(),
                   data_or_null<int64_t>(sorted), data_or_null<int64_t>(columns), indices.size(0),
                   indices.size(1), std::get<0>(slots).mutable_data_ptr<int64_t>(),
                   std::get<1>(slots).mutable_data_ptr<int64_t>(),
                   std::get<2>(slots).mutable_data_ptr<bool>(),
                   std::get<3>(slots).mutable_data_ptr<bool>()});
  });
  return slots;
}

std::tuple<at::Tensor, at::Tensor> fuzzy_graph(const at::Tensor& given, const at::Tensor& indices,
                                               double local_connectivity, double mix) {
  check_neighbors(given, indices);
  check_share("set_op_mix_ratio", mix);
  const at::Tensor distances = given.to(working_dtype({"distances", given}, {"distances", given}));
  const auto [edge_index, mirrors, is_mutual, is_unused] =
      call_operator<"_umap_mirrors", Slots>(distances.detach(), indices);
  const at::Tensor own =
      memberships_of(distances.masked_fill(is_unused, kInfinity<double>), local_connectivity)
          .reshape_symint(mirrors.sym_sizes());
  const at::Tensor other = own.index_select(0, mirrors) * is_mutual;
  // `mix` of the fuzzy union, and the rest of the intersection.
  const at::Tensor weights = mix * (own + other) + (1 - 2 * mix) * (own * other);
  const at::Tensor is_loop = edge_index[0].eq(edge_index[1]);
  return {edge_index,
          weights.masked_fill(is_loop, kNaN<double>).masked_fill(edge_index[0].lt(0), 0)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&fuzzy_graph>(
      library,
      "umap_fuzzy_graph(Tensor distances, Tensor indices, float local_connectivity=1.0, "
      "float set_op_mix_ratio=1.0) -> (Tensor, Tensor)");
  define_operator<&mirrors_host>(
      library,
      "_umap_mirrors(Tensor distances, Tensor indices) -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace torch_knn::umap
