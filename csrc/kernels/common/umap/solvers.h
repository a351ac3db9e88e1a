#pragma once

// The steps of two solvers. Their state stays on the device, and once it says that they are done,
// further steps change nothing. So results do not depend on how often the host looks.

#include <cmath>

#include "kernels/common/random.h"

namespace torch_knn::umap {

// All zeros at the start.
struct SolverState {
  double residual;
  int64_t is_done;
  double rate;     // The momentum, or the length of the step.
  double carried;  // The steps since the last restart, or the share of the last direction.
  double product;  // Of the residual and its scaled self.
  double first_square;
};

struct TwoSums {
  double first = 0;
  double second = 0;

  TORCH_KNN_PORTABLE void add(TwoSums other) {
    first += other.first;
    second += other.second;
  }
};

// An item is a vertex.
struct RingKeys {
  uint64_t key;
  int64_t* keys;

  TORCH_KNN_PORTABLE void operator()(int64_t vertex) const {
    keys[vertex] = static_cast<int64_t>(derive_key(key, vertex));
  }
};

// Nesterov's descent, scaled by each vertex's stiffness. It drops its momentum whenever that leads
// uphill (O'Donoghue and Candès, 2015). An item is a coordinate.
template <class T>
struct Descent {
  int64_t width;
  const T* gradient;
  const T* stiffnesses;
  T* layout;
  T* velocity;
  SolverState* state;
};

// Points that coincide feel no push, however much they would gain by parting.
template <class T>
struct StartDescent : Descent<T> {
  static constexpr float kJitter = 1e-4F;

  const T* anchor;
  uint64_t key;

  TORCH_KNN_PORTABLE void operator()(int64_t i) const {
    this->layout[i] = anchor[i] + kJitter * RandomStream(key, i).centred();
    this->velocity[i] = 0;
  }
};

template <class T>
struct AssessDescent : Descent<T> {
  using Total = TwoSums;

  static constexpr double kEpsilon = std::numeric_limits<T>::epsilon();
  static constexpr double kMaxMomentum = 0.99;

  int64_t vertices;
  double tolerance;

  TORCH_KNN_PORTABLE Total operator()(int64_t i) const {
    const double force = this->gradient[i];
    // No position that the dtype can hold has less than this.
    const double rounding =
        kEpsilon * std::abs(this->layout[i]) * this->stiffnesses[i / this->width];
    return {std::abs(force) <= rounding ? 0 : force * force, force * this->velocity[i]};
  }

  TORCH_KNN_PORTABLE void finish(Total total) const {
    SolverState& own = *this->state;
    own.residual = std::sqrt(total.first / static_cast<double>(vertices));
    own.is_done = own.residual > tolerance ? 0 : 1;
    own.carried = total.second > 0 ? 0 : own.carried + 1;
    own.rate = std::fmin(own.carried / (own.carried + 3), kMaxMomentum);
  }
};

template <class T>
struct Descend : Descent<T> {
  // The stiffness holds only nearby.
  static constexpr T kMaxStep = 0.5;

  TORCH_KNN_PORTABLE void operator()(int64_t i) const {
    if (this->state->is_done != 0) return;
    const auto momentum = static_cast<T>(this->state->rate);
    const T free = -this->gradient[i] / this->stiffnesses[i / this->width];
    const T step = std::abs(free) > kMaxStep ? std::copysign(kMaxStep, free) : free;
    this->velocity[i] = momentum * this->velocity[i] + step;
    this->layout[i] += momentum * this->velocity[i] + step;
  }
};

// Conjugate gradients, scaled in the same way. An item is a coordinate.
template <class T>
struct Conjugation {
  int64_t width;
  const T* stiffnesses;
  const T* bent;  // The Hessian times the direction.
  T* solution;
  T* residual;
  T* direction;
  SolverState* state;
};

template <class T>
struct ChooseLength : Conjugation<T> {
  using Total = TwoSums;

  TORCH_KNN_PORTABLE Total operator()(int64_t i) const {
    return {double{this->direction[i]} * this->bent[i], 0};
  }

  TORCH_KNN_PORTABLE void finish(Total total) const {
    // The curvature may be negative: within the tolerance, a few points may rest near a saddle.
    if (total.first == 0) this->state->is_done = 1;
    this->state->rate = this->state->product / total.first;
  }
};

// At the start, with a length of 0, it only measures the residual.
template <class T>
struct TakeStep : Conjugation<T> {
  using Total = TwoSums;

  double tolerance;

  TORCH_KNN_PORTABLE Total operator()(int64_t i) const {
    if (this->state->is_done != 0) return {};
    const auto length = static_cast<T>(this->state->rate);
    this->solution[i] += length * this->direction[i];
    this->residual[i] -= length * this->bent[i];
    const double square = double{this->residual[i]} * this->residual[i];
    return {square, square / this->stiffnesses[i / this->width]};
  }

  TORCH_KNN_PORTABLE void finish(Total total) const {
    SolverState& own = *this->state;
    if (own.is_done != 0) return;
    if (own.first_square == 0) own.first_square = total.first;
    own.residual = total.first == 0 ? 0 : std::sqrt(total.first / own.first_square);
    own.is_done = own.residual > tolerance ? 0 : 1;
    own.carried = own.product > 0 ? total.second / own.product : 0;
    own.product = total.second;
  }
};

template <class T>
struct TurnDirection : Conjugation<T> {
  TORCH_KNN_PORTABLE void operator()(int64_t i) const {
    this->direction[i] = this->residual[i] / this->stiffnesses[i / this->width] +
                         static_cast<T>(this->state->carried) * this->direction[i];
  }
};

}  // namespace torch_knn::umap
