#include <cmath>

#include "ops/gather/gather.h"
#include "ops/umap/arguments.h"
#include "support/dispatch.h"

namespace torch_knn::umap {
namespace {

// The factors are umap-learn's.
at::Tensor supervise(const at::Tensor& edge_index, const at::Tensor& weights,
                     const at::Tensor& labels, double target_weight) {
  check_edges(edge_index, weights);
  check_same_device({"labels", labels}, {"edge_index", edge_index});
  check_integer({"labels", labels});
  TORCH_CHECK(labels.dim() == 1, "labels must have shape [vertices], got ", labels.sym_sizes());
  check_share("target_weight", target_weight);

  // Padding goes to a spare vertex 0.
  const c10::SymInt vertices = labels.sym_size(0);
  const at::Tensor valid = call_valid_indices(edge_index, vertices);
  const at::Tensor ends = valid + 1;
  const at::Tensor ends_labels = gather_neighbors(labels, valid, -1);
  const at::Tensor live = weights.to(at::kDouble).masked_fill(ends.eq(0).any(0), 0);
  const double across = target_weight < 1 ? std::exp(-2.5 / (1 - target_weight)) : 0;
  const at::Tensor weakened =
      at::where(ends_labels.eq(-1).any(0), live * std::exp(-1.0),
                at::where(ends_labels[0].eq(ends_labels[1]), live, live * across));

  // Each vertex holds its strongest edge fully again.
  const at::Tensor both = weakened.expand_as(ends);
  const at::Tensor strongest = live.new_zeros_symint({vertices + 1})
                                   .scatter_reduce(0, ends.reshape(-1), both.reshape(-1), "amax")
                                   .index_select(0, ends.reshape(-1))
                                   .view_as(ends);
  const at::Tensor held = both / at::where(strongest.gt(0), strongest, 1);
  return (held[0] + held[1] - held[0] * held[1])
      .masked_fill(valid.ne(edge_index).any(0), kNaN<double>)
      .to(working_dtype({"weights", weights}, {"weights", weights}));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&supervise>(library,
                               "umap_supervise(Tensor edge_index, Tensor weights, Tensor labels, "
                               "float target_weight=0.5) -> Tensor");
}

}  // namespace torch_knn::umap
