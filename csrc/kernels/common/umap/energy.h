#pragma once

// The energy whose minimum is an equilibrium, and its derivatives. A vertex sums its own pairs, so
// nothing races and the sums repeat. docs/methods/umap.md has the formula.

#include <cmath>

#include "kernels/common/rough_power.h"
#include "kernels/common/umap/edges.h"

namespace torch_knn::umap {

// The vertices stand on a ring in random order, and each pushes this many of those beside it.
inline constexpr int64_t kMaxWindow = 128;

// A pair at difference d adds slope * d to the gradient, and slope * I + bend * d d' to the
// Hessian.
template <class T>
struct Curvature {
  T slope;
  T bend;
};

template <class T>
struct Curve {
  // Added to squared distances. Without it, the curvature at 0 is infinite.
  static constexpr T kSoftening = 0.05;

  T a;
  T b;

  TORCH_KNN_PORTABLE T similarity(T softened) const {
    if constexpr (std::is_same_v<T, float>) return 1 / (1 + a * rough_power(softened, b));
    return 1 / (1 + a * std::pow(softened, b));
  }

  // Of an edge or a push of weight 1. An edge counts twice: as head and tail, and the reverse.
  template <bool kPulls>
  TORCH_KNN_PORTABLE Curvature<T> at(T square) const {
    const T inverse = 1 / (square + kSoftening);
    const T near = similarity(square + kSoftening);
    const T slope = 2 * b * inverse * (kPulls ? 2 * (1 - near) : -near);
    return {slope, 2 * slope * inverse * (b * (kPulls ? near : near - 1) - 1)};
  }

  // The greatest curvature that a pair can have, for each unit of its slope.
  template <bool kPulls>
  TORCH_KNN_PORTABLE T stiffness() const {
    return !kPulls ? -1 - 2 * b : b > 1 ? 2 * b - 1 : 1;
  }
};

// One thread's share of some pairs of a vertex. Spare places have the vertex itself, and no slope.
template <class T, int kCount>
struct PairRun {
  int64_t others[kCount];  // Where their rows start.
  T slopes[kCount];
  T bends[kCount];
};

template <class T>
struct Energy {
  const int64_t* starts;  // Of each vertex's links.
  const int32_t* neighbors;
  const T* link_weights;
  const int32_t* ring;  // The vertex at each place.
  const T* charges;     // A pair pushes with the sum of its two.
  int64_t vertices;
  int64_t width;
  Curve<T> curve;
  T spring;

  // In a small graph, all the others.
  TORCH_KNN_PORTABLE int64_t window() const {
    return vertices - 1 < kMaxWindow ? vertices - 1 : kMaxWindow;
  }

  TORCH_KNN_PORTABLE int64_t pushed(int64_t place, int64_t number) const {
    const int64_t behind = window() / 2;
    const int64_t other = place - behind + number + (number >= behind ? 1 : 0);
    return ring[other < 0 ? other + vertices : other < vertices ? other : other - vertices];
  }

  // Calls visit(run) for the links or the pushes of the vertex at a place. Without kWeighted, each
  // has weight 1. The loops have fixed lengths and no branches, so that a CPU's vectorise.
  template <bool kPulls, bool kWeighted = true, class Team, class Visit>
  TORCH_KNN_PORTABLE void for_each_run(int64_t place, const T* layout, Team team,
                                       const Visit& visit) const {
    constexpr int kCount = Team::kSize == 1 ? 16 : kPulls ? 1 : 4;
    const int64_t vertex = ring[place];
    const int64_t count = kPulls ? starts[vertex + 1] - starts[vertex] : window();
    for (int64_t first = 0; first < count; first += int64_t{kCount} * Team::kSize) {
      PairRun<T, kCount> run;
      T squares[kCount] = {};
      for (int j = 0; j < kCount; ++j) {
        const int64_t number = first + int64_t{j} * Team::kSize + team.rank();
        const int64_t held = number < count ? number : first;
        const int64_t other = kPulls ? neighbors[starts[vertex] + held] : pushed(place, held);
        const T weight = !kWeighted ? 1
                         : kPulls   ? link_weights[starts[vertex] + held]
                                    : charges[vertex] + charges[other];
        run.others[j] = (number < count ? other : vertex) * width;
        run.slopes[j] = number < count ? weight : 0;
      }
      for (int64_t column = 0; column < width; ++column) {
        for (int j = 0; j < kCount; ++j) {
          const T step = layout[vertex * width + column] - layout[run.others[j] + column];
          squares[j] += step * step;
        }
      }
      for (int j = 0; j < kCount; ++j) {
        const Curvature<T> unit = curve.template at<kPulls>(squares[j]);
        run.bends[j] = run.slopes[j] * unit.bend;
        run.slopes[j] *= unit.slope;
      }
      visit(run);
    }
  }

  // For each pair of a run, the dot product of its differences in two matrices.
  template <int kCount>
  TORCH_KNN_PORTABLE void dot_differences(int64_t own, const PairRun<T, kCount>& run,
                                          const T* first, const T* second,
                                          T (&dots)[kCount]) const {
    for (int64_t column = 0; column < width; ++column) {
      for (int j = 0; j < kCount; ++j) {
        const int64_t other = run.others[j] + column;
        dots[j] += (first[own + column] - first[other]) * (second[own + column] - second[other]);
      }
    }
  }
};

// A vertex's share of the repulsion follows its total weight. An item is a vertex.
template <class T>
struct Charges {
  const int64_t* starts;
  const T* link_weights;
  T scale;
  T* charges;

  TORCH_KNN_PORTABLE void operator()(int64_t vertex) const {
    double total = 0;
    for (int64_t link = starts[vertex]; link < starts[vertex + 1]; ++link) {
      total += link_weights[link];
    }
    charges[vertex] = static_cast<T>(total) * scale;
  }
};

// In these three, an item is a place on the ring.

template <class T>
struct EnergyGradient {
  // A pair's curvature is shared by two vertices. With less than their whole sum, steps are longer,
  // and still short enough for momentum to be stable.
  static constexpr T kShare = 1.6;

  Energy<T> energy;
  const T* layout;
  const T* anchor;
  T* gradient;
  T* stiffnesses;  // For each vertex, about the greatest curvature that it meets.

  template <bool kPulls, class Team>
  TORCH_KNN_PORTABLE T add(int64_t place, Team team) const {
    const int64_t own = energy.ring[place] * energy.width;
    T slopes = 0;
    energy.template for_each_run<kPulls>(
        place, layout, team, [&]<int kCount>(const PairRun<T, kCount>& run) {
          for (int64_t column = 0; column < energy.width; ++column) {
            T sum = 0;
            for (int j = 0; j < kCount; ++j) {
              sum += run.slopes[j] * (layout[own + column] - layout[run.others[j] + column]);
            }
            sum = team.sum(sum);
            if (team.rank() == 0) gradient[own + column] += sum;
          }
          for (const T slope : run.slopes) slopes += slope;
        });
    return team.sum(slopes) * energy.curve.template stiffness<kPulls>();
  }

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t place, Team team) const {
    const int64_t own = energy.ring[place] * energy.width;
    for (int64_t i = own; team.rank() == 0 && i < own + energy.width; ++i) {
      gradient[i] = energy.spring * (layout[i] - anchor[i]);
    }
    const T pulls = add<true>(place, team);
    const T pushes = add<false>(place, team);
    if (team.rank() == 0) {
      stiffnesses[energy.ring[place]] = energy.spring + kShare * (pulls + pushes);
    }
  }
};

template <class T>
struct HessianProduct {
  Energy<T> energy;
  const T* layout;
  const T* direction;
  T* product;

  template <bool kPulls, class Team>
  TORCH_KNN_PORTABLE void add(int64_t place, Team team) const {
    const int64_t own = energy.ring[place] * energy.width;
    energy.template for_each_run<kPulls>(
        place, layout, team, [&]<int kCount>(const PairRun<T, kCount>& run) {
          T dots[kCount] = {};
          energy.dot_differences(own, run, layout, direction, dots);
          for (int64_t column = 0; column < energy.width; ++column) {
            T sum = 0;
            for (int j = 0; j < kCount; ++j) {
              const int64_t other = run.others[j] + column;
              sum += run.slopes[j] * (direction[own + column] - direction[other]) +
                     run.bends[j] * dots[j] * (layout[own + column] - layout[other]);
            }
            sum = team.sum(sum);
            if (team.rank() == 0) product[own + column] += sum;
          }
        });
  }

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t place, Team team) const {
    const int64_t own = energy.ring[place] * energy.width;
    for (int64_t i = own; team.rank() == 0 && i < own + energy.width; ++i) {
      product[i] = energy.spring * direction[i];
    }
    add<true>(place, team);
    add<false>(place, team);
  }
};

// The derivative of gradient . direction in each vertex's charge.
template <class T>
struct ChargeGradient {
  Energy<T> energy;
  const T* layout;
  const T* direction;
  T* results;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t place, Team team) const {
    T sum = 0;
    energy.template for_each_run<false, false>(
        place, layout, team, [&]<int kCount>(const PairRun<T, kCount>& run) {
          T dots[kCount] = {};
          energy.dot_differences(energy.ring[place] * energy.width, run, layout, direction, dots);
          for (int j = 0; j < kCount; ++j) sum += run.slopes[j] * dots[j];
        });
    sum = team.sum(sum);
    if (team.rank() == 0) results[energy.ring[place]] = sum;
  }
};

// The derivative of -gradient . direction in each weight. An item is an edge.
template <class T>
struct WeightGradient {
  Energy<T> energy;
  Edges<T> edges;
  const T* layout;
  const T* direction;
  const T* by_charge;
  T charge_scale;
  T* results;

  TORCH_KNN_PORTABLE void operator()(int64_t edge) const {
    const int64_t head = edges.heads[edge];
    const int64_t tail = edges.tails[edge];
    results[edge] = 0;
    if (!edges.has_ends(edge) || head == tail) return;
    const PairRun<T, 1> run = {{tail * energy.width}, {}, {}};
    T square[1] = {};
    T dot[1] = {};
    energy.dot_differences(head * energy.width, run, layout, layout, square);
    energy.dot_differences(head * energy.width, run, layout, direction, dot);
    results[edge] = -energy.curve.template at<true>(square[0]).slope * dot[0] -
                    charge_scale * (by_charge[head] + by_charge[tail]);
  }
};

}  // namespace torch_knn::umap
