#include "kernels/common/umap/sampling.h"

#include "ops/umap/arguments.h"
#include "support/batch_layout.h"
#include "support/dispatch.h"
#include "support/parallel_for.h"
#include "support/seed.h"

namespace torch_knn::umap {
namespace {

at::Tensor sample_host(bool is_meta, const at::Tensor& edge_index, const at::Tensor& weights,
                       c10::SymInt n_edges, c10::SymInt seed,
                       const std::optional<at::Tensor>& drawn) {
  check_edges(edge_index, weights);
  TORCH_SYM_CHECK(n_edges.sym_ge(0), "n_edges must not be negative, got ", n_edges);
  at::Tensor samples = at::empty_symint({2, n_edges}, edge_index.options().dtype(at::kLong));
  if (is_meta) return samples;
  const EdgeList graph(edge_index, weights, kLargest<int64_t>);
  if (weights.is_cpu()) graph.check_values();
  const int64_t edges = weights.numel();
  const Buffer<double> heaviest(samples, 1);
  const at::Tensor tickets = at::empty({edges}, samples.options());
  visit_dtype(graph.weights(), [&]<class T>(T) {
    parallel_reduce(samples, edges, HeaviestWeight<T>{graph.view<T>(), heaviest.data()});
    parallel_for(samples, edges, 8,
                 Tickets<T>{graph.view<T>(), heaviest.data(), tickets.mutable_data_ptr<int64_t>()});
  });
  const at::Tensor running = tickets.cumsum(0);
  parallel_for(
      samples, samples.size(1), 200,
      DrawEdges{graph.edge_index().const_data_ptr<int64_t>(), running.const_data_ptr<int64_t>(),
                edges, seed_of(seed.expect_int(), drawn, {"edge_index", edge_index}),
                samples.size(1), samples.mutable_data_ptr<int64_t>()});
  return samples;
}

at::Tensor sample_edges(const at::Tensor& edge_index, const at::Tensor& weights,
                        c10::SymInt n_edges, OptionalSeed seed) {
  check_edges(edge_index, weights);
  const SeedArguments arguments(seed, edge_index);
  return call_operator<"_umap_sample_edges">(edge_index, weights.detach(), n_edges, arguments.given,
                                             arguments.drawn);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&sample_edges>(library,
                                  "umap_sample_edges(Tensor edge_index, Tensor weights, "
                                  "SymInt n_edges, SymInt? seed=None) -> Tensor");
  define_operator<&sample_host>(
      library,
      "_umap_sample_edges(Tensor edge_index, Tensor weights, SymInt n_edges, "
      "SymInt seed, Tensor? drawn) -> Tensor");
}

}  // namespace torch_knn::umap
