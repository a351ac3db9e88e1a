#include "kernels/common/umap/layout.h"

#include <ATen/ops/atan2.h>

#include <cmath>
#include <utility>

#include "kernels/common/umap/curved.h"
#include "kernels/common/umap/density.h"
#include "ops/umap/adjacency.h"
#include "ops/umap/arguments.h"
#include "support/batch_layout.h"
#include "support/dispatch.h"
#include "support/progress.h"

namespace torch_knn::umap {
namespace {

constexpr double kFirstMomentum = 0.95;

// densMAP's settings.
struct DensityTerm {
  at::Tensor wanted;  // Undefined without it.
  double lambda;
  double share;  // Of the epochs: the last ones.
  double variance_shift;
};

struct Annealing {
  Adjacency graph;
  int64_t edges;
  Forces forces;
  int64_t epochs;
  double learning_rate;
  int64_t seed;
  DensityTerm density;

  int64_t vertex_cost(int64_t width) const {
    return ceil_div(edges, graph.vertices) * (2 + forces.negatives) * (16 + width);
  }

  // Calls step(epoch, from, to) for each epoch, and returns the last positions.
  template <class Step>
  at::Tensor run(at::Tensor from, int64_t width, const Step& step) const {
    at::Tensor to = from.clone();
    const DevicePace pace(from, graph.vertices * vertex_cost(width));
    Progress progress("layout", epochs);
    for (int64_t epoch = 0; epoch < epochs; ++epoch) {
      const double left = 1 - static_cast<double>(epoch) / static_cast<double>(epochs);
      // densMAP's forces come late, and need a rate that is still high enough then.
      const double decay = density.wanted.defined() ? left : left * left;
      step(Epoch{graph, forces, width, derive_key(seed, epoch), epoch,
                 static_cast<float>(learning_rate * decay),
                 static_cast<float>(kFirstMomentum * std::sqrt(left))},
           from, to);
      std::swap(from, to);
      if (pace.has_caught_up(epoch + 1)) progress.update(epoch + 1);
    }
    progress.finish();
    return from;
  }
};

template <int kWidth>
at::Tensor descend(const at::Tensor& start, const Annealing& plan) {
  const int64_t n = start.size(0);
  const int64_t width = start.size(1);
  const int64_t stride = kWidth > 0 ? kWidth : width;
  const Buffer<float> scratch(start, kWidth > 0 ? 0 : n * width);
  const DensityTerm& term = plan.density;
  const int64_t dense_rows = term.wanted.defined() ? n : 0;
  const Buffer<Density> densities(start, dense_rows);
  const Buffer<Correlation> correlation(start, 1);
  const Buffer<float> loads(start, dense_rows * (stride + 1));
  const auto epochs = static_cast<double>(plan.epochs);

  const auto step = [&](const Epoch& epoch, const at::Tensor& from, const at::Tensor& to) {
    const auto* positions = from.const_data_ptr<float>();
    const bool is_loaded =
        dense_rows > 0 && static_cast<double>(epoch.epoch + 1) > epochs * (1 - term.share);
    if (is_loaded) {
      const DensityEpoch shared = {epoch,
                                   positions,
                                   stride,
                                   static_cast<float>(1 / epochs),
                                   densities.data(),
                                   correlation.data()};
      parallel_reduce(start, n,
                      MeasureDensities{shared, data_or_null<float>(term.wanted), term.lambda,
                                       term.variance_shift});
      parallel_for(start, n, plan.vertex_cost(width), DensityForces{shared, loads.data()});
    }
    const LayoutEpoch<kWidth> kernel = {epoch, positions, to.mutable_data_ptr<float>(),
                                        scratch.data(), is_loaded ? loads.data() : nullptr};
    if constexpr (kWidth > 0) {
      parallel_for(start, n, plan.vertex_cost(stride), kernel);
    } else {
      parallel_for_teams(start, n, plan.vertex_cost(stride), kernel);
    }
  };
  // Added columns are 0, and stay so.
  at::Tensor padded = at::zeros({n, stride}, start.options());
  padded.narrow(1, 0, width).copy_(start);
  return plan.run(std::move(padded), width, step).narrow(1, 0, width);
}

at::Tensor descend_at_any_width(const at::Tensor& start, const Annealing& plan) {
  const int64_t width = start.size(1);
  if (width <= 2) return descend<2>(start, plan);
  if (width <= 4) return descend<4>(start, plan);
  if (width <= 8) return descend<8>(start, plan);
  return width <= 16 ? descend<16>(start, plan) : descend<0>(start, plan);
}

at::Tensor descend_curved(const at::Tensor& points, double curvature, const Annealing& plan) {
  const int64_t width = points.size(1) - 1;
  const Buffer<double> scratch(points, points.numel());
  return plan.run(points.contiguous(), width,
                  [&](const Epoch& epoch, const at::Tensor& from, const at::Tensor& to) {
                    parallel_for(from, from.size(0), 4 * plan.vertex_cost(width),
                                 CurvedEpoch{epoch, curvature, from.const_data_ptr<double>(),
                                             to.mutable_data_ptr<double>(), scratch.data()});
                  });
}

// Positions are the angle from the pole, and the angle around it.
at::Tensor descend_on_sphere(const at::Tensor& start, const Annealing& plan) {
  const Tensors angles = start.to(at::kDouble).unbind(1);
  const at::Tensor ring = angles[0].sin();
  const Tensors axes =
      descend_curved(
          at::stack({ring * angles[1].cos(), ring * angles[1].sin(), angles[0].cos()}, 1), 1, plan)
          .unbind(1);
  return at::stack({at::atan2(axes[0].hypot(axes[1]), axes[2]), at::atan2(axes[1], axes[0])}, 1);
}

// Positions leave out the height.
at::Tensor descend_on_hyperboloid(const at::Tensor& start, const Annealing& plan) {
  const at::Tensor points = start.to(at::kDouble);
  const at::Tensor heights = (1 + points.square().sum(1, /*keepdim=*/true)).sqrt();
  return descend_curved(at::cat({points, heights}, 1), -1, plan).narrow(1, 0, start.size(1));
}

// With mean 0 and deviation 1 among the finite ones; NaN if those are all alike.
at::Tensor standardised(const at::Tensor& radii) {
  const at::Tensor finite =
      radii.detach().to(at::kDouble).masked_fill(~radii.isfinite(), kNaN<double>);
  const at::Tensor centred = finite - finite.nanmean();
  return (centred / centred.square().nanmean().sqrt()).to(at::kFloat).contiguous();
}

void check_space(const at::Tensor& embedding, std::string_view output_metric,
                 const OptionalTensor& radii) {
  TORCH_CHECK(output_metric == "euclidean" || output_metric == "haversine" ||
                  output_metric == "hyperboloid",
              "output_metric must be 'euclidean', 'haversine' or 'hyperboloid', got '",
              output_metric, "'");
  if (output_metric == "haversine") {
    TORCH_SYM_CHECK(embedding.sym_size(1).sym_eq(2),
                    "embedding must have 2 columns on the sphere, got ", embedding.sym_size(1));
  }
  if (!radii) return;
  TORCH_CHECK(output_metric == "euclidean", "output_metric must be 'euclidean' with radii, got '",
              output_metric, "'");
  check_same_device({"radii", *radii}, {"embedding", embedding});
  check_floating({"radii", *radii});
  TORCH_CHECK(radii->dim() == 1 &&
                  radii->sym_size(0).sym_eq(embedding.sym_size(0)).expect_true(__FILE__, __LINE__),
              "radii must have shape [", embedding.sym_size(0), "], got ", radii->sym_sizes());
}

at::Tensor layout_host(bool is_meta, const at::Tensor& embedding, const at::Tensor& edge_index,
                       const at::Tensor& weights, double a, double b, int64_t n_epochs,
                       double learning_rate, int64_t negatives, double repulsion, c10::SymInt seed,
                       std::string_view output_metric, const OptionalTensor& radii,
                       double dens_lambda, double dens_frac, double dens_var_shift) {
  check_graph(embedding, edge_index, weights);
  check_forces(a, b, negatives, repulsion);
  check_count("n_epochs", n_epochs, 0, kMaxIterations);
  check_not_negative("learning_rate", learning_rate);
  check_space(embedding, output_metric, radii);
  check_not_negative("dens_lambda", dens_lambda);
  check_share("dens_frac", dens_frac);
  check_not_negative("dens_var_shift", dens_var_shift);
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
  const DensityTerm density = {radii ? standardised(*radii) : at::Tensor(), dens_lambda, dens_frac,
                               dens_var_shift};
  const Annealing plan = {graph.view(),  weights.numel(),   forces, n_epochs,
                          learning_rate, seed.expect_int(), density};
  if (output_metric == "euclidean") return result.copy_(descend_at_any_width(start, plan));
  return result.copy_(output_metric == "haversine" ? descend_on_sphere(start, plan)
                                                   : descend_on_hyperboloid(start, plan));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_operator<&layout_host>(
      library,
      "umap_optimize_layout(Tensor embedding, Tensor edge_index, Tensor weights, float a, float b, "
      "int n_epochs=200, float learning_rate=1.0, int negative_sample_rate=5, "
      "float repulsion_strength=1.0, SymInt seed=0, str output_metric='euclidean', "
      "Tensor? radii=None, float dens_lambda=2.0, float dens_frac=0.3, float dens_var_shift=0.1) "
      "-> Tensor");
}

}  // namespace torch_knn::umap
