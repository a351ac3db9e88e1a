#pragma once

// One epoch of the layout. A vertex sums its own forces among the positions of the last epoch, so
// nothing races and the result repeats. docs/methods/umap.md explains the step.

#include <cmath>

#include "kernels/common/random.h"
#include "kernels/common/rough_power.h"
#include "kernels/common/umap/adjacency.h"

namespace torch_knn::umap {

struct Forces {
  float a;
  float b;
  float repulsion;
  int64_t negatives;

  TORCH_KNN_PORTABLE float odds(float square) const { return a * rough_power(square, b); }

  // Both are forces for each unit of distance, given its square.

  TORCH_KNN_PORTABLE float pull(float square) const {
    const float own_odds = odds(square);
    return 2 * b * own_odds / ((1 + own_odds) * (square + kTiny));
  }

  TORCH_KNN_PORTABLE float push(float square) const {
    return 2 * b * repulsion / ((1 + odds(square)) * (square + kSoftening));
  }

 private:
  // With less, the pull between coincident points is so stiff that nothing can part them.
  static constexpr float kTiny = 1e-6F;
  static constexpr float kSoftening = 1e-3F;
};

// Unless kWidth is 0, positions are padded from `width` to that many columns, and stay in
// registers. An item is a vertex.
template <int kWidth>
struct LayoutEpoch {
  // A hub takes this many of its links an epoch, in turn, so that it holds up no one.
  static constexpr int64_t kMaxLinks = 128;
  // Pairs come in groups without branches, so that loads overlap and a CPU's powers vectorise.
  static constexpr int kGroup = kWidth == 2 || kWidth == 4 ? 8 : 4;
  static constexpr float kMaxPush = 4;
  static constexpr float kMaxStep = 4;
  // Of the last step, no more than this carries over. Else a push would send a small island far.
  static constexpr float kMaxCarried = 0.5F;

  Adjacency graph;
  Forces forces;
  int64_t width;
  uint64_t key;
  int64_t epoch;
  float rate;
  float momentum;
  const float* from;
  float* to;       // On entry, the positions of the epoch before `from`.
  float* scratch;  // Shaped as the positions, if kWidth is 0.

  TORCH_KNN_PORTABLE int64_t columns() const { return kWidth > 0 ? kWidth : width; }

  TORCH_KNN_PORTABLE const float* position(int64_t vertex) const {
    constexpr int kAlignment = sizeof(float) * (kWidth == 0 ? 1 : kWidth == 2 ? 2 : 4);
    return static_cast<const float*>(
        __builtin_assume_aligned(from + vertex * columns(), kAlignment));
  }

  static TORCH_KNN_PORTABLE float bounded(float value, float bound) {
    const float below = value < bound ? value : bound;
    return below > -bound ? below : -bound;
  }

  TORCH_KNN_PORTABLE float squared_distance(const float* own, const float* other) const {
    float square = 0;
    for (int64_t i = 0; i < columns(); ++i) square += (own[i] - other[i]) * (own[i] - other[i]);
    return square;
  }

  // A link is due in a share of the rounds that equals its weight, evenly spaced.
  TORCH_KNN_PORTABLE bool is_due(int64_t vertex, Link link, uint32_t round) const {
    const auto pace = static_cast<uint32_t>(link.weight * 0x1.fffffep31F);
    const uint32_t phase = (static_cast<uint32_t>(vertex) + link.vertex) * 0x9e3779b9U;
    return phase + round * pace < pace;
  }

  struct Pulls {
    float stiffness = 0;
    int64_t count = 0;
  };

  TORCH_KNN_PORTABLE Pulls attract(int64_t vertex, float* force) const {
    const float* own = position(vertex);
    const Link* links = graph.links + graph.starts[vertex];
    const int64_t count = graph.starts[vertex + 1] - graph.starts[vertex];
    const int64_t stride = count > kMaxLinks ? ceil_div(count, kMaxLinks) : 1;
    const auto round = static_cast<uint32_t>(stride > 1 ? epoch / stride : epoch);
    Pulls total;
    for (int64_t first = stride > 1 ? epoch % stride : 0; first < count; first += kGroup * stride) {
      const float* others[kGroup];
      float shares[kGroup];
      float pulls[kGroup];
      for (int j = 0; j < kGroup; ++j) {
        const int64_t place = first + j * stride;
        const Link link = links[place < count ? place : first];
        const int due = int{is_due(vertex, link, round)} * int{place < count};
        others[j] = position(link.vertex);
        // An edge pulls each end twice for one set of pushes: once as its head, once as its tail.
        shares[j] = static_cast<float>(2 * due);
        pulls[j] = squared_distance(own, others[j]);
        total.count += due;
      }
      for (int j = 0; j < kGroup; ++j) pulls[j] = shares[j] * forces.pull(pulls[j]);
      for (int j = 0; j < kGroup; ++j) {
        total.stiffness += pulls[j];
        for (int64_t i = 0; i < columns(); ++i) force[i] += pulls[j] * (others[j][i] - own[i]);
      }
    }
    return total;
  }

  TORCH_KNN_PORTABLE void repel(int64_t vertex, int64_t count, float* force) const {
    const float* own = position(vertex);
    RandomStream random(key, vertex);
    int coincident = 0;
    for (int64_t left = count; left > 0; left -= kGroup) {
      const float* others[kGroup];
      float pushes[kGroup];
      for (int j = 0; j < kGroup; ++j) {
        others[j] = position(random.other_than(vertex, graph.vertices));
        pushes[j] = squared_distance(own, others[j]);
      }
      const int used = left < kGroup ? static_cast<int>(left) : kGroup;
      for (int j = 0; j < kGroup; ++j) {
        const float push = forces.push(pushes[j]);
        coincident += int{pushes[j] == 0};
        pushes[j] = j < used ? push : 0;
      }
      for (int j = 0; j < kGroup; ++j) {
        for (int64_t i = 0; i < columns(); ++i) {
          force[i] += bounded(pushes[j] * (own[i] - others[j][i]), kMaxPush);
        }
      }
    }
    if (coincident == 0 || forces.repulsion == 0) return;
    // Coincident points have no direction to part in but a random one.
    for (int64_t i = 0; i < columns(); ++i) force[i] += i < width ? random.centred() : 0;
  }

  TORCH_KNN_PORTABLE void operator()(int64_t vertex) const {
    const float* own = position(vertex);
    float registers[kWidth > 0 ? kWidth : 1];
    float* force = kWidth > 0 ? registers : scratch + vertex * width;
    for (int64_t i = 0; i < columns(); ++i) force[i] = 0;
    const auto [stiffness, pulls] = attract(vertex, force);
    repel(vertex, pulls * forces.negatives, force);

    const float compliance = rate / (1 + rate * stiffness);
    for (int64_t i = 0; i < columns(); ++i) {
      float& next = to[vertex * columns() + i];
      // An overflow, at extreme settings, can give NaN.
      const float step = compliance * force[i];
      next = own[i] + momentum * bounded(own[i] - next, kMaxCarried) +
             (std::isnan(step) ? 0 : bounded(step, kMaxStep));
    }
  }
};

}  // namespace torch_knn::umap
