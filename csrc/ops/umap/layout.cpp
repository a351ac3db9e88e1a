#include "kernels/common/umap/layout.h"

#include <cmath>
#include <utility>

#include "ops/umap/adjacency.h"
#include "ops/umap/arguments.h"
#include "support/dispatch.h"
#include "support/progress.h"

namespace torch_knn::umap {
namespace {

constexpr double kFirstMomentum = 0.95;

struct Annealing {
  Adjacency graph;
  int64_t edges;
  Forces forces;
  int64_t epochs;
  double learning_rate;
  int64_t seed;
};

template <int kWidth>
at::Tensor descend(const at::Tensor& start, const Annealing& plan) {
  const int64_t n = start.size(0);
  const int64_t width = kWidth > 0 ? kWidth : start.size(1);
  // Added columns are 0, and stay so.
  at::Tensor from = at::zeros({n, width}, start.options());
  from.narrow(1, 0, start.size(1)).copy_(start);
  at::Tensor to = from.clone();
  const Buffer<float> scratch(start, kWidth > 0 ? 0 : n * width);

  const int64_t vertex_cost = ceil_div(plan.edges, n) * (2 + plan.forces.negatives) * (16 + width);
  const DevicePace pace(start, n * vertex_cost);
  Progress progress("layout", plan.epochs);
  for (int64_t epoch = 0; epoch < plan.epochs; ++epoch) {
    const double left = 1 - static_cast<double>(epoch) / static_cast<double>(plan.epochs);
    parallel_for(start, n, vertex_cost,
                 LayoutEpoch<kWidth>{
                     plan.graph, plan.forces, start.size(1), derive_key(plan.seed, epoch), epoch,
                     static_cast<float>(plan.learning_rate * left * left),
                     static_cast<float>(kFirstMomentum * std::sqrt(left)),
                     from.const_data_ptr<float>(), to.mutable_data_ptr<float>(), scratch.data()});
    std::swap(from, to);
    if (pace.has_caught_up(epoch + 1)) progress.update(epoch + 1);
  }
  progress.finish();
  return from.narrow(1, 0, start.size(1));
}

at::Tensor descend_at_any_width(const at::Tensor& start, const Annealing& plan) {
  const int64_t width = start.size(1);
  if (width <= 2) return descend<2>(start, plan);
  if (width <= 4) return descend<4>(start, plan);
  if (width <= 8) return descend<8>(start, plan);
  return width <= 16 ? descend<16>(start, plan) : descend<0>(start, plan);
}

at::Tensor layout_host(bool is_meta, const at::Tensor& embedding, const at::Tensor& edge_index,
                       const at::Tensor& weights, double a, double b, int64_t n_epochs,
                       double learning_rate, int64_t negatives, double repulsion,
                       c10::SymInt seed) {
  check_graph(embedding, edge_index, weights);
  check_forces(a, b, negatives, repulsion);
  check_count("n_epochs", n_epochs, 0, kMaxIterations);
  check_not_negative("learning_rate", learning_rate);
  const Named named = {"embedding", embedding};
  at::Tensor result = at::empty_symint(embedding.sym_sizes(),
                                       embedding.options().dtype(working_dtype(named, named)));
  if (is_meta) return result;
  const at::Tensor start = embedding.detach().to(at::kFloat);
  check_finite({"embedding", start});
  const AdjacencyLists graph(edge_index, weights, start.size(0));
  if (start.numel() == 0) return result;
  const Forces forces = {static_cast<float>(a), static_cast<float>(b),
                         static_cast<float>(repulsion), negatives};
  return result.copy_(descend_at_any_width(
      start, {graph.view(), weights.numel(), forces, n_epochs, learning_rate, seed.expect_int()}));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_operator<&layout_host>(
      library,
      "umap_optimize_layout(Tensor embedding, Tensor edge_index, Tensor weights, float a, float b, "
      "int n_epochs=200, float learning_rate=1.0, int negative_sample_rate=5, "
      "float repulsion_strength=1.0, SymInt seed=0) -> Tensor");
}

}  // namespace torch_knn::umap
