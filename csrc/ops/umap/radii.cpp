#include "ops/umap/arguments.h"
#include "ops/umap/incidence.h"
#include "support/dispatch.h"

namespace torch_knn::umap {
namespace {

at::Tensor local_radii(const at::Tensor& distances, const at::Tensor& edge_index,
                       const at::Tensor& weights) {
  check_matrix({"distances", distances});
  check_edges(edge_index, weights);
  check_same_device({"edge_index", edge_index}, {"distances", distances});
  TORCH_SYM_CHECK(weights.sym_size(0).sym_eq(distances.sym_numel()),
                  "weights must have one entry for each of the distances (", distances.sym_numel(),
                  "), got ", weights.sym_size(0));
  const Incidence graph(edge_index, distances.sym_size(0));
  const at::Tensor shares = weights.to(at::kDouble);
  const at::Tensor lengths = distances.flatten().to(at::kDouble).masked_fill(shares.eq(0), 0);
  const at::Tensor total = graph.sums(shares.expand_as(edge_index));
  const at::Tensor mean = graph.sums((shares * lengths.square()).expand_as(edge_index)) /
                          total.masked_fill(total.eq(0), 1);
  return mean.masked_fill(mean.eq(0), 1)
      .log()
      .masked_fill(mean.eq(0) | graph.is_broken().any(), kNaN<double>)
      .to(working_dtype({"distances", distances}, {"weights", weights}));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&local_radii>(
      library, "umap_local_radii(Tensor distances, Tensor edge_index, Tensor weights) -> Tensor");
}

}  // namespace torch_knn::umap
