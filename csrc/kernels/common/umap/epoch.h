#pragma once

// What every kind of layout does alike in an epoch. A vertex sums its own forces among the
// positions of the last epoch, so nothing races and the result repeats. docs/methods/umap.md
// explains the step.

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

struct Epoch {
  // A hub takes this many of its links an epoch, in turn, so that it holds up no one.
  static constexpr int64_t kMaxLinks = 128;
  static constexpr float kMaxPush = 4;
  // Of the last step, no more than this carries over. Else a push would send a small island far.
  static constexpr float kMaxCarried = 0.5F;

  Adjacency graph;
  Forces forces;
  int64_t width;
  uint64_t key;
  int64_t epoch;
  float rate;
  float momentum;

  // The links that a vertex looks at in this epoch: from `first`, in steps of `stride`.
  struct Turn {
    const Link* links;
    int64_t count;
    int64_t first;
    int64_t stride;
    uint32_t round;
  };

  TORCH_KNN_PORTABLE Turn turn_of(int64_t vertex) const {
    const int64_t count = graph.starts[vertex + 1] - graph.starts[vertex];
    const int64_t stride = count > kMaxLinks ? ceil_div(count, kMaxLinks) : 1;
    return {graph.links + graph.starts[vertex], count, stride > 1 ? epoch % stride : 0, stride,
            static_cast<uint32_t>(stride > 1 ? epoch / stride : epoch)};
  }

  // A link is due in a share of the rounds that equals its weight, evenly spaced.
  static TORCH_KNN_PORTABLE bool is_due(int64_t vertex, Link link, uint32_t round) {
    const auto pace = static_cast<uint32_t>(link.weight * 0x1.fffffep31F);
    const uint32_t phase = (static_cast<uint32_t>(vertex) + link.vertex) * 0x9e3779b9U;
    return phase + round * pace < pace;
  }

  template <class Visit>
  TORCH_KNN_PORTABLE void for_each_due(int64_t vertex, const Visit& visit) const {
    const Turn turn = turn_of(vertex);
    for (int64_t place = turn.first; place < turn.count; place += turn.stride) {
      if (is_due(vertex, turn.links[place], turn.round)) visit(turn.links[place]);
    }
  }

  static TORCH_KNN_PORTABLE float bounded(float value, float bound) {
    const float below = value < bound ? value : bound;
    return below > -bound ? below : -bound;
  }
};

}  // namespace torch_knn::umap
