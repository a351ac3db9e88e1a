#include "ops/umap/loss.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <torch_knn/umap.h>

#include "kernels/common/umap/loss.h"
#include "ops/umap/arguments.h"
#include "support/batch_layout.h"
#include "support/dispatch.h"
#include "support/parallel_for.h"
#include "support/seed.h"
#include "support/tensors.h"

namespace torch_knn::umap {
namespace {

void check_graph(const at::Tensor& embedding, const at::Tensor& edge_index,
                 const at::Tensor& weights) {
  check_matrix({"embedding", embedding});
  check_edges(edge_index, weights);
  check_same_device({"edge_index", edge_index}, {"embedding", embedding});
}

// Checked inputs, laid out for kernels.
struct LossInputs {
  at::Tensor embedding;
  EdgeList graph;

  LossInputs(const at::Tensor& given, const at::Tensor& edge_index, const at::Tensor& weights)
      : embedding(given.contiguous()), graph(edge_index, weights, given.size(0)) {}

  template <class T>
  Objective<T> objective(double a, double b, int64_t negatives, double repulsion) const {
    return {embedding.const_data_ptr<T>(),
            embedding.size(1),
            graph.view<T>(),
            static_cast<T>(a),
            static_cast<T>(b),
            negatives,
            static_cast<T>(repulsion)};
  }
};

LossResults loss_meta(const at::Tensor& embedding, const at::Tensor& edge_index,
                      const at::Tensor& weights, double a, double b, int64_t negatives,
                      double repulsion, c10::SymInt /*seed*/,
                      const std::optional<at::Tensor>& /*drawn*/) {
  check_graph(embedding, edge_index, weights);
  check_working_dtype({"embedding", embedding}, {"weights", weights});
  check_forces(a, b, negatives, repulsion);
  const at::TensorOptions options = embedding.options();
  return {at::empty({}, options), at::empty({LossTotals::kFields}, options.dtype(at::kDouble)),
          at::empty({1}, options.dtype(at::kLong))};
}

LossResults loss_host(const at::Tensor& embedding, const at::Tensor& edge_index,
                      const at::Tensor& weights, double a, double b, int64_t negatives,
                      double repulsion, int64_t seed, const std::optional<at::Tensor>& drawn) {
  const c10::DeviceGuard guard(embedding.device());
  LossResults results =
      loss_meta(embedding, edge_index, weights, a, b, negatives, repulsion, seed, drawn);
  const LossInputs inputs(embedding, edge_index, weights);
  visit_dtype(embedding, [&]<class T>(T) {
    parallel_reduce(embedding, weights.numel(),
                    Loss<T>{inputs.objective<T>(a, b, negatives, repulsion),
                            seed_of(seed, drawn, {"embedding", embedding}),
                            std::get<0>(results).mutable_data_ptr<T>(),
                            static_cast<LossTotals*>(std::get<1>(results).mutable_data_ptr()),
                            std::get<2>(results).mutable_data_ptr<int64_t>()});
  });
  return results;
}

TensorPair gradients_meta(const at::Tensor& upstream, const at::Tensor& embedding,
                          const at::Tensor& edge_index, const at::Tensor& weights, double a,
                          double b, int64_t negatives, double repulsion, const at::Tensor& totals,
                          const at::Tensor& key) {
  check_graph(embedding, edge_index, weights);
  check_working_dtype({"embedding", embedding}, {"weights", weights});
  check_forces(a, b, negatives, repulsion);
  const Named reference = {"embedding", embedding};
  check_values({"upstream", upstream}, embedding.scalar_type(), 1, reference);
  check_values({"totals", totals}, at::kDouble, LossTotals::kFields, reference);
  check_values({"key", key}, at::kLong, 1, reference);
  return {at::empty_symint(embedding.sym_sizes(), embedding.options()),
          at::empty_symint(weights.sym_sizes(), weights.options())};
}

TensorPair gradients_host(const at::Tensor& upstream, const at::Tensor& embedding,
                          const at::Tensor& edge_index, const at::Tensor& weights, double a,
                          double b, int64_t negatives, double repulsion,
                          const at::Tensor& given_totals, const at::Tensor& key) {
  const c10::DeviceGuard guard(embedding.device());
  TensorPair gradients = gradients_meta(upstream, embedding, edge_index, weights, a, b, negatives,
                                        repulsion, given_totals, key);
  const LossInputs inputs(embedding, edge_index, weights);
  const at::Tensor dense_totals = given_totals.contiguous();
  const auto* totals = static_cast<const LossTotals*>(dense_totals.const_data_ptr());
  const at::Tensor quanta = at::zeros(embedding.sizes(), key.options());
  visit_dtype(embedding, [&]<class T>(T) {
    parallel_for(embedding, weights.numel(), 100 * (1 + negatives),
                 LossGradient<T>{inputs.objective<T>(a, b, negatives, repulsion),
                                 key.const_data_ptr<int64_t>(), totals,
                                 upstream.const_data_ptr<T>(), quanta.mutable_data_ptr<int64_t>(),
                                 std::get<1>(gradients).mutable_data_ptr<T>()});
    parallel_for(embedding, embedding.numel(), 8,
                 GradientFromQuanta<T>{quanta.const_data_ptr<int64_t>(), totals,
                                       upstream.const_data_ptr<T>(),
                                       std::get<0>(gradients).mutable_data_ptr<T>()});
  });
  return gradients;
}

at::Tensor pairs_meta(const at::Tensor& edge_index, const at::Tensor& weights, c10::SymInt /*n*/,
                      int64_t negatives, const at::Tensor& key) {
  check_edges(edge_index, weights);
  check_count("negative_sample_rate", negatives, 0, kMaxSetting);
  check_values({"key", key}, at::kLong, 1, {"edge_index", edge_index});
  return at::empty_symint({2, weights.sym_size(0), 1 + negatives}, key.options());
}

at::Tensor pairs_host(const at::Tensor& edge_index, const at::Tensor& weights, int64_t n,
                      int64_t negatives, const at::Tensor& key) {
  const c10::DeviceGuard guard(edge_index.device());
  at::Tensor pairs = pairs_meta(edge_index, weights, n, negatives, key);
  const EdgeList graph(edge_index, weights, n);
  visit_dtype(graph.weights(), [&]<class T>(T) {
    parallel_for(pairs, weights.numel(), 10 * (1 + negatives),
                 LossPairs<T>{graph.view<T>(), negatives, key.const_data_ptr<int64_t>(),
                              pairs.mutable_data_ptr<int64_t>()});
  });
  return pairs;
}

at::Tensor loss(const at::Tensor& embedding, const at::Tensor& edge_index,
                const at::Tensor& weights, double a, double b, int64_t negatives, double repulsion,
                OptionalSeed seed) {  // NOLINT(*-value-param)
  check_graph(embedding, edge_index, weights);
  const at::ScalarType dtype = working_dtype({"embedding", embedding}, {"weights", weights});
  const SeedArguments arguments(seed, embedding);
  return std::get<0>(call_loss(embedding.to(dtype), edge_index, weights.to(dtype), a, b, negatives,
                               repulsion, arguments.given, arguments.drawn));
}

// The batch is a graph of its own, whose edge i joins head i to tail i.
at::Tensor edge_loss(const at::Tensor& head, const at::Tensor& tail, double a, double b,
                     int64_t negatives, double repulsion, OptionalSeed seed) {
  check_matrix({"head", head});
  check_matrix({"tail", tail});
  check_same_device({"tail", tail}, {"head", head});
  check_same_shape({"tail", tail}, {"head", head});
  const at::TensorOptions options =
      head.options().dtype(working_dtype({"head", head}, {"tail", tail}));
  const c10::SymInt edges = head.sym_size(0);
  return loss(at::cat({head.to(options), tail.to(options)}),
              at::arange(2 * edges, options.dtype(at::kLong)).view_symint({2, edges}),
              at::ones_symint({edges}, options), a, b, negatives, repulsion, std::move(seed));
}

}  // namespace

LossResults call_loss(const at::Tensor& embedding, const at::Tensor& edge_index,
                      const at::Tensor& weights, double a, double b, int64_t negative_sample_rate,
                      double repulsion_strength, c10::SymInt seed,
                      const std::optional<at::Tensor>& drawn) {
  static const auto op = find_operator<decltype(call_loss)>("_umap_loss");
  return op.call(embedding, edge_index, weights, a, b, negative_sample_rate, repulsion_strength,
                 std::move(seed), drawn);
}

TensorPair call_loss_gradients(const at::Tensor& upstream, const at::Tensor& embedding,
                               const at::Tensor& edge_index, const at::Tensor& weights, double a,
                               double b, int64_t negative_sample_rate, double repulsion_strength,
                               const at::Tensor& totals, const at::Tensor& key) {
  static const auto op = find_operator<decltype(call_loss_gradients)>("_umap_loss_backward");
  return op.call(upstream, embedding, edge_index, weights, a, b, negative_sample_rate,
                 repulsion_strength, totals, key);
}

at::Tensor call_loss_pairs(const at::Tensor& edge_index, const at::Tensor& weights, c10::SymInt n,
                           int64_t negative_sample_rate, const at::Tensor& key) {
  static const auto op = find_operator<decltype(call_loss_pairs)>("_umap_loss_pairs");
  return op.call(edge_index, weights, std::move(n), negative_sample_rate, key);
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&loss>(
      library,
      "umap_loss(Tensor embedding, Tensor edge_index, Tensor weights, float a, float b, "
      "int negative_sample_rate=5, float repulsion_strength=1.0, SymInt? seed=None) -> Tensor");
  define_composite<&edge_loss>(
      library,
      "umap_edge_loss(Tensor head, Tensor tail, float a, float b, int negative_sample_rate=5, "
      "float repulsion_strength=1.0, SymInt? seed=None) -> Tensor");
  define_private(library,
                 "_umap_loss(Tensor embedding, Tensor edge_index, Tensor weights, float a, "
                 "float b, int negative_sample_rate, float repulsion_strength, SymInt seed, "
                 "Tensor? drawn) -> (Tensor, Tensor, Tensor)");
  implement<&loss_meta, &loss_host, &loss_autograd>(library, "_umap_loss");
  define_private(library,
                 "_umap_loss_backward(Tensor upstream, Tensor embedding, Tensor edge_index, "
                 "Tensor weights, float a, float b, int negative_sample_rate, "
                 "float repulsion_strength, Tensor totals, Tensor key) -> (Tensor, Tensor)");
  implement<&gradients_meta, &gradients_host>(library, "_umap_loss_backward");
  define_private(library,
                 "_umap_loss_pairs(Tensor edge_index, Tensor weights, SymInt n, "
                 "int negative_sample_rate, Tensor key) -> Tensor");
  implement<&pairs_meta, &pairs_host>(library, "_umap_loss_pairs");
}

}  // namespace torch_knn::umap

namespace torch_knn {

at::Tensor umap_loss(const at::Tensor& embedding, const at::Tensor& edge_index,
                     const at::Tensor& weights, double a, double b, int64_t negative_sample_rate,
                     double repulsion_strength, const OptionalSeed& seed) {
  static const auto op = find_operator<decltype(umap::loss)>("umap_loss");
  return op.call(embedding, edge_index, weights, a, b, negative_sample_rate, repulsion_strength,
                 seed);
}

at::Tensor umap_edge_loss(const at::Tensor& head, const at::Tensor& tail, double a, double b,
                          int64_t negative_sample_rate, double repulsion_strength,
                          const OptionalSeed& seed) {
  static const auto op = find_operator<decltype(umap::edge_loss)>("umap_edge_loss");
  return op.call(head, tail, a, b, negative_sample_rate, repulsion_strength, seed);
}

}  // namespace torch_knn
