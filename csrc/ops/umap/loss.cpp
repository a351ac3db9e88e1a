#include "ops/umap/loss.h"

#include "kernels/common/umap/loss.h"
#include "ops/umap/arguments.h"
#include "support/batch_layout.h"
#include "support/dispatch.h"
#include "support/parallel_for.h"
#include "support/seed.h"

namespace torch_knn::umap {
namespace {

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

LossResults loss_host(bool is_meta, const at::Tensor& embedding, const at::Tensor& edge_index,
                      const at::Tensor& weights, double a, double b, int64_t negatives,
                      double repulsion, c10::SymInt seed, const std::optional<at::Tensor>& drawn) {
  check_graph(embedding, edge_index, weights);
  check_working_dtype({"embedding", embedding}, {"weights", weights});
  check_forces(a, b, negatives, repulsion);
  const at::TensorOptions options = embedding.options();
  LossResults results = {at::empty({}, options),
                         at::empty({LossTotals::kFields}, options.dtype(at::kDouble)),
                         at::empty({1}, options.dtype(at::kLong))};
  if (is_meta) return results;
  const LossInputs inputs(embedding, edge_index, weights);
  visit_dtype(embedding, [&]<class T>(T) {
    parallel_reduce(embedding, weights.numel(),
                    Loss<T>{inputs.objective<T>(a, b, negatives, repulsion),
                            seed_of(seed.expect_int(), drawn, {"embedding", embedding}),
                            std::get<0>(results).mutable_data_ptr<T>(),
                            static_cast<LossTotals*>(std::get<1>(results).mutable_data_ptr()),
                            std::get<2>(results).mutable_data_ptr<int64_t>()});
  });
  return results;
}

// Of the embedding and of the weights.
TensorPair gradients_host(bool is_meta, const at::Tensor& upstream, const at::Tensor& embedding,
                          const at::Tensor& edge_index, const at::Tensor& weights, double a,
                          double b, int64_t negatives, double repulsion,
                          const at::Tensor& given_totals, const at::Tensor& key) {
  check_graph(embedding, edge_index, weights);
  check_working_dtype({"embedding", embedding}, {"weights", weights});
  check_forces(a, b, negatives, repulsion);
  const Named reference = {"embedding", embedding};
  check_values({"upstream", upstream}, embedding.scalar_type(), 1, reference);
  check_values({"totals", given_totals}, at::kDouble, LossTotals::kFields, reference);
  check_values({"key", key}, at::kLong, 1, reference);
  TensorPair gradients = {at::empty_symint(embedding.sym_sizes(), embedding.options()),
                          at::empty_symint(weights.sym_sizes(), weights.options())};
  if (is_meta) return gradients;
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

// Each edge and then its negative samples, as [2, edges, 1 + rate].
at::Tensor pairs_host(bool is_meta, const at::Tensor& edge_index, const at::Tensor& weights,
                      c10::SymInt n, int64_t negatives, const at::Tensor& key) {
  check_edges(edge_index, weights);
  check_count("negative_sample_rate", negatives, 0, kMaxSetting);
  check_values({"key", key}, at::kLong, 1, {"edge_index", edge_index});
  at::Tensor pairs = at::empty_symint({2, weights.sym_size(0), 1 + negatives}, key.options());
  if (is_meta) return pairs;
  const EdgeList graph(edge_index, weights, n.expect_int());
  visit_dtype(graph.weights(), [&]<class T>(T) {
    parallel_for(pairs, weights.numel(), 10 * (1 + negatives),
                 LossPairs<T>{graph.view<T>(), negatives, key.const_data_ptr<int64_t>(),
                              pairs.mutable_data_ptr<int64_t>()});
  });
  return pairs;
}

at::Tensor loss(const at::Tensor& embedding, const at::Tensor& edge_index,
                const at::Tensor& weights, double a, double b, int64_t negatives, double repulsion,
                OptionalSeed seed) {
  check_graph(embedding, edge_index, weights);
  const at::ScalarType dtype = working_dtype({"embedding", embedding}, {"weights", weights});
  const SeedArguments arguments(seed, embedding);
  return std::get<0>(call_operator<"_umap_loss", LossResults>(
      embedding.to(dtype), edge_index, weights.to(dtype), a, b, negatives, repulsion,
      arguments.given, arguments.drawn));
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

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&loss>(
      library,
      "umap_loss(Tensor embedding, Tensor edge_index, Tensor weights, float a, float b, "
      "int negative_sample_rate=5, float repulsion_strength=1.0, SymInt? seed=None) -> Tensor");
  define_composite<&edge_loss>(
      library,
      "umap_edge_loss(Tensor head, Tensor tail, float a, float b, int negative_sample_rate=5, "
      "float repulsion_strength=1.0, SymInt? seed=None) -> Tensor");
  define_operator<&loss_host, &loss_autograd>(
      library,
      "_umap_loss(Tensor embedding, Tensor edge_index, Tensor weights, float a, "
      "float b, int negative_sample_rate, float repulsion_strength, SymInt seed, "
      "Tensor? drawn) -> (Tensor, Tensor, Tensor)");
  define_operator<&gradients_host>(
      library,
      "_umap_loss_backward(Tensor upstream, Tensor embedding, Tensor edge_index, "
      "Tensor weights, float a, float b, int negative_sample_rate, "
      "float repulsion_strength, Tensor totals, Tensor key) -> (Tensor, Tensor)");
  define_operator<&pairs_host>(library,
                               "_umap_loss_pairs(Tensor edge_index, Tensor weights, SymInt n, "
                               "int negative_sample_rate, Tensor key) -> Tensor");
}

}  // namespace torch_knn::umap
