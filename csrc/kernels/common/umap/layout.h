#pragma once

// One epoch of the layout. A vertex sums its own forces among the positions of the last epoch, so
// nothing races and the result repeats. docs/architecture.md explains the step.

#include <cmath>

#include "kernels/common/random.h"
#include "kernels/common/umap/adjacency.h"

namespace torch_knn::umap {

struct Forces {
  float a;
  float b;
  float repulsion;
  int64_t negatives;

  TORCH_KNN_PORTABLE float odds(float square) const {
#ifdef __CUDA_ARCH__
    return a * __powf(square, b);
#else
    return a * std::pow(square, b);
#endif
  }

  // Both are forces for each unit of distance, given its square.

  TORCH_KNN_PORTABLE float pull(float square) const {
    const float own_odds = odds(square);
    return 2 * b * own_odds / ((1 + own_odds) * (square + kTiny));
  }

  TORCH_KNN_PORTABLE float push(float square) const {
    return 2 * b * repulsion / ((1 + odds(square)) * (square + kSoftening));
  }

 private:
  static constexpr float kTiny = 1e-30F;
  static constexpr float kSoftening = 1e-3F;
};

// Unless kWidth is 0, positions are padded from `width` to that many columns, and stay in
// registers. An item is a vertex.
template <int kWidth>
struct LayoutEpoch {
  // A hub takes this many of its links an epoch, in turn, so that it holds up no one.
  static constexpr int64_t kMaxLinks = 128;
  // Negative samples are drawn in groups, whose loads and powers can overlap.
  static constexpr int kGroup = 5;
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
    return value < bound ? (value > -bound ? value : -bound) : bound;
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

  // Returns the pull's stiffness.
  TORCH_KNN_PORTABLE float attract(const float* own, const float* other, float* force) const {
    // An edge pulls each end twice for one set of pushes: once as its head, once as its tail.
    const float pull = 2 * forces.pull(squared_distance(own, other));
    for (int64_t i = 0; i < columns(); ++i) force[i] += pull * (other[i] - own[i]);
    return pull;
  }

  TORCH_KNN_PORTABLE void repel(const float* own, int64_t vertex, int64_t count,
                                RandomStream& random, float* force) const {
    const float* others[kGroup];
    float pushes[kGroup];
    bool coincides = false;
    for (const float*& other : others) other = position(random.other_than(vertex, graph.vertices));
    for (int j = 0; j < kGroup; ++j) {
      const float square = squared_distance(own, others[j]);
      pushes[j] = j < count ? forces.push(square) : 0;
      coincides = coincides || (square == 0 && pushes[j] > 0);
    }
    for (int64_t i = 0; i < columns(); ++i) {
      // Coincident points have no direction to part in but a random one.
      float sum = coincides && i < width ? random.centred() : 0;
      for (int j = 0; j < kGroup; ++j)
        sum += bounded(pushes[j] * (own[i] - others[j][i]), kMaxPush);
      force[i] += sum;
    }
  }

  TORCH_KNN_PORTABLE void operator()(int64_t vertex) const {
    const float* own = position(vertex);
    float registers[kWidth > 0 ? kWidth : 1];
    float* force = kWidth > 0 ? registers : scratch + vertex * width;
    for (int64_t i = 0; i < columns(); ++i) force[i] = 0;
    float stiffness = 0;

    const Link* links = graph.links + graph.starts[vertex];
    const int64_t count = graph.starts[vertex + 1] - graph.starts[vertex];
    const int64_t stride = count > kMaxLinks ? ceil_div(count, kMaxLinks) : 1;
    const auto round = static_cast<uint32_t>(stride > 1 ? epoch / stride : epoch);
    RandomStream random(key, vertex);
    for (int64_t link = stride > 1 ? epoch % stride : 0;; link += stride) {
      // Skipping in a loop of its own keeps a GPU's lanes together for the costly part.
      while (link < count && !is_due(vertex, links[link], round)) link += stride;
      if (link >= count) break;
      stiffness += attract(own, position(links[link].vertex), force);
      for (int64_t left = forces.negatives; left > 0; left -= kGroup) {
        repel(own, vertex, left, random, force);
      }
    }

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
