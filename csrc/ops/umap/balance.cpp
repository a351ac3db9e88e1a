#include "ops/umap/balance.h"

#include "kernels/common/umap/energy.h"
#include "kernels/common/umap/solvers.h"
#include "support/batch_layout.h"
#include "support/grouping.h"
#include "support/parallel_for.h"
#include "support/progress.h"

namespace torch_knn::umap {
namespace {

constexpr int64_t kMaxSolverSteps = 5000;
constexpr int64_t kStepsBetweenLooks = 8;

// Calls step(state) until the state says that it is done. Returns the residual.
template <class Step>
double iterate(const at::Tensor& like, const Step& step) {
  const at::Tensor bytes = at::zeros({sizeof(SolverState)}, like.options().dtype(at::kByte));
  for (int64_t done = 1;; ++done) {
    step(static_cast<SolverState*>(bytes.mutable_data_ptr()));
    if (!like.is_cpu() && done % kStepsBetweenLooks != 0) continue;
    const at::Tensor copy = bytes.cpu();
    const auto& state = *static_cast<const SolverState*>(copy.const_data_ptr());
    if (state.is_done != 0 || done >= kMaxSolverSteps) return state.residual;
  }
}

TensorPair gradient_and_stiffnesses_for(const at::Tensor& layout) {
  return {at::empty_like(layout), at::empty({layout.size(0)}, layout.options())};
}

}  // namespace

Balance::Balance(const at::Tensor& edge_index, const at::Tensor& weights, const at::Tensor& layout,
                 const BalanceSettings& settings)
    : settings_(settings),
      vertices_(layout.size(0)),
      width_(layout.size(1)),
      graph_(edge_index, weights, vertices_) {
  const at::Tensor& ends = graph_.edge_index();
  const at::Tensor others = ends.flip(0);
  const Grouping by_owner(ends.masked_fill(others.lt(0) | others.eq(ends), -1), vertices_);
  starts_ = by_owner.offsets;
  neighbors_ = others.take(by_owner.order).to(at::kInt);
  link_edges_ = by_owner.order.remainder(std::max<int64_t>(ends.size(1), 1));

  const at::Tensor keys = at::empty({vertices_}, ends.options());
  parallel_for(keys, vertices_, 8,
               RingKeys{derive_key(settings.seed, 0), keys.mutable_data_ptr<int64_t>()});
  ring_ = keys.argsort(/*stable=*/true, 0, false).to(at::kInt);
  loads_ = loads_of(graph_.weights());
}

double Balance::charge_scale() const {
  return settings_.repulsion / 2 /
         static_cast<double>(std::clamp<int64_t>(vertices_ - 1, 1, kMaxWindow));
}

int64_t Balance::vertex_cost() const {
  return (kMaxWindow + neighbors_.numel() / vertices_) * (16 + 4 * width_);
}

Balance::Loads Balance::loads_of(const at::Tensor& weights) const {
  Loads loads = {weights.index_select(0, link_edges_), at::empty({vertices_}, weights.options())};
  visit_dtype(weights, [&]<class T>(T) {
    parallel_for(weights, vertices_, 1 + neighbors_.numel() / vertices_,
                 Charges<T>{starts_.const_data_ptr<int64_t>(), data_or_null<T>(loads.of_links),
                            static_cast<T>(charge_scale()), loads.charges.mutable_data_ptr<T>()});
  });
  return loads;
}

template <class T>
auto Balance::energy(const Loads& loads) const {
  return Energy<T>{starts_.const_data_ptr<int64_t>(),
                   neighbors_.const_data_ptr<int32_t>(),
                   data_or_null<T>(loads.of_links),
                   ring_.const_data_ptr<int32_t>(),
                   data_or_null<T>(loads.charges),
                   vertices_,
                   width_,
                   {static_cast<T>(settings_.a), static_cast<T>(settings_.b)},
                   static_cast<T>(settings_.spring)};
}

void Balance::differentiate(const Loads& loads, const at::Tensor& layout, const at::Tensor& anchor,
                            const TensorPair& results) const {
  visit_dtype(layout, [&]<class T>(T) {
    parallel_for_teams(
        layout, vertices_, vertex_cost(),
        EnergyGradient<T>{energy<T>(loads), data_or_null<T>(layout), data_or_null<T>(anchor),
                          std::get<0>(results).mutable_data_ptr<T>(),
                          std::get<1>(results).mutable_data_ptr<T>()});
  });
}

at::Tensor Balance::minimum(const at::Tensor& anchor) const {
  at::Tensor layout = at::empty_like(anchor);
  const at::Tensor velocity = at::empty_like(anchor);
  const TensorPair forces = gradient_and_stiffnesses_for(anchor);
  const int64_t count = layout.numel();
  double residual = 0;
  visit_dtype(layout, [&]<class T>(T) {
    Descent<T> descent = {width_,
                          data_or_null<T>(std::get<0>(forces)),
                          data_or_null<T>(std::get<1>(forces)),
                          layout.mutable_data_ptr<T>(),
                          velocity.mutable_data_ptr<T>(),
                          nullptr};
    parallel_for(layout, count, 16,
                 StartDescent<T>{descent, data_or_null<T>(anchor), derive_key(settings_.seed, 1)});
    residual = iterate(layout, [&](SolverState* state) {
      descent.state = state;
      differentiate(loads_, layout, anchor, forces);
      parallel_reduce(layout, count, AssessDescent<T>{descent, vertices_, settings_.tolerance});
      parallel_for(layout, count, 16, Descend<T>{descent});
    });
  });
  if (!(residual <= settings_.tolerance)) {
    warn(c10::str("UMAP's equilibrium did not converge: a force of ", residual,
                  " is left, and the tolerance is ", settings_.tolerance,
                  ". Its gradient may be wrong. A stiffer spring or a nearer anchor can help."));
  }
  return layout;
}

at::Tensor Balance::solve(const at::Tensor& layout, const at::Tensor& given) const {
  const TensorPair forces = gradient_and_stiffnesses_for(layout);
  differentiate(loads_, layout, layout, forces);
  const at::Tensor bent = std::get<0>(forces).zero_();
  const at::Tensor solution = at::zeros_like(layout);
  const at::Tensor direction = at::zeros_like(layout);
  const at::Tensor left = given.clone();
  const int64_t count = layout.numel();
  double residual = 0;
  visit_dtype(layout, [&]<class T>(T) {
    Conjugation<T> steps = {width_,
                            data_or_null<T>(std::get<1>(forces)),
                            data_or_null<T>(bent),
                            solution.mutable_data_ptr<T>(),
                            left.mutable_data_ptr<T>(),
                            direction.mutable_data_ptr<T>(),
                            nullptr};
    residual = iterate(layout, [&](SolverState* state) {
      if (std::exchange(steps.state, state) != nullptr) {
        parallel_for(layout, count, 8, TurnDirection<T>{steps});
        parallel_for_teams(layout, vertices_, 2 * vertex_cost(),
                           HessianProduct<T>{energy<T>(loads_), data_or_null<T>(layout),
                                             steps.direction, bent.mutable_data_ptr<T>()});
        parallel_reduce(layout, count, ChooseLength<T>{steps});
      }
      parallel_reduce(layout, count, TakeStep<T>{steps, settings_.tolerance});
    });
  });
  if (residual > settings_.tolerance) {
    warn(c10::str("The derivative of UMAP's equilibrium did not converge: a share of ", residual,
                  " is left, and the tolerance is ", settings_.tolerance,
                  ". A stiffer spring or a lower tolerance can help."));
  }
  // A gradient scaler must see an overflow.
  return std::isnan(residual) ? solution.fill_(kNaN<double>) : solution;
}

TensorPair Balance::gradients(const at::Tensor& layout, const at::Tensor& upstream) const {
  const at::Tensor response = solve(layout, upstream);
  const at::Tensor of_weights = at::empty_like(graph_.weights());
  visit_dtype(layout, [&]<class T>(T) {
    const Buffer<T> by_charge(layout, vertices_);
    const T* positions = data_or_null<T>(layout);
    const T* direction = data_or_null<T>(response);
    parallel_for_teams(
        layout, vertices_, vertex_cost(),
        ChargeGradient<T>{energy<T>(loads_), positions, direction, by_charge.data()});
    parallel_for(layout, of_weights.numel(), 32 + 8 * width_,
                 WeightGradient<T>{energy<T>(loads_), graph_.view<T>(), positions, direction,
                                   by_charge.data(), static_cast<T>(charge_scale()),
                                   of_weights.mutable_data_ptr<T>()});
  });
  return {response * settings_.spring, of_weights};
}

at::Tensor Balance::tangent(const at::Tensor& layout, const at::Tensor& anchor_step,
                            const at::Tensor& weight_step) const {
  // The forces are linear in the weights.
  const TensorPair change = gradient_and_stiffnesses_for(layout);
  differentiate(loads_of(weight_step), layout, layout, change);
  return solve(layout, anchor_step * settings_.spring - std::get<0>(change));
}

}  // namespace torch_knn::umap
