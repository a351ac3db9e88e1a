#pragma once

// One epoch of a layout in flat space.

#include "kernels/common/parallel_for.h"
#include "kernels/common/umap/epoch.h"

namespace torch_knn::umap {

// Unless kWidth is 0, positions are padded from `width` to that many columns, and stay in
// registers. If it is, a team shares out the columns. An item is a vertex.
template <int kWidth>
struct LayoutEpoch : Epoch {
  // Pairs come in groups without branches, so that loads overlap and a CPU's powers vectorise.
  static constexpr int kGroup = kWidth == 2 || kWidth == 4 ? 8 : 4;
  static constexpr float kMaxStep = 4;
  // Every lane of a team repeats a pair's power and its random draw.
  static constexpr int kTeamLanes = 8;

  const float* from;
  float* to;       // On entry, the positions of the epoch before `from`.
  float* scratch;  // Shaped as the positions, if kWidth is 0.
  // Null, or for each vertex a further force, shaped as a position, and then its stiffness.
  const float* loads;

  TORCH_KNN_PORTABLE int columns() const { return kWidth > 0 ? kWidth : static_cast<int>(width); }

  TORCH_KNN_PORTABLE const float* position(int64_t vertex) const {
    constexpr int kAlignment = sizeof(float) * (kWidth == 0 ? 1 : kWidth == 2 ? 2 : 4);
    return static_cast<const float*>(
        __builtin_assume_aligned(from + vertex * columns(), kAlignment));
  }

  template <class Team>
  TORCH_KNN_PORTABLE void measure(const float* own, const float* const (&others)[kGroup],
                                  float (&squares)[kGroup], Team team) const {
    for (float& square : squares) square = 0;
    for (int i = team.rank(); i < columns(); i += Team::kSize) {
      for (int j = 0; j < kGroup; ++j) {
        squares[j] += (own[i] - others[j][i]) * (own[i] - others[j][i]);
      }
    }
    for (float& square : squares) square = team.sum(square);
  }

  struct Pulls {
    float stiffness = 0;
    int64_t count = 0;
  };

  template <class Team>
  TORCH_KNN_PORTABLE Pulls attract(int64_t vertex, float* force, Team team) const {
    const float* own = position(vertex);
    const auto [links, count, start, stride, round] = turn_of(vertex);
    Pulls total;
    for (int64_t first = start; first < count; first += kGroup * stride) {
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
        total.count += due;
      }
      measure(own, others, pulls, team);
      for (int j = 0; j < kGroup; ++j) pulls[j] = shares[j] * forces.pull(pulls[j]);
      for (const float pull : pulls) total.stiffness += pull;
      for (int i = team.rank(); i < columns(); i += Team::kSize) {
        float sum = force[i];
        for (int j = 0; j < kGroup; ++j) sum += pulls[j] * (others[j][i] - own[i]);
        force[i] = sum;
      }
    }
    return total;
  }

  template <class Team>
  TORCH_KNN_PORTABLE void repel(int64_t vertex, int64_t count, float* force, Team team) const {
    const float* own = position(vertex);
    RandomStream random(key, vertex);
    int coincident = 0;
    for (int64_t left = count; left > 0; left -= kGroup) {
      const float* others[kGroup];
      float pushes[kGroup];
      for (const float*& other : others) {
        other = position(random.other_than(vertex, graph.vertices));
      }
      measure(own, others, pushes, team);
      const int used = left < kGroup ? static_cast<int>(left) : kGroup;
      for (int j = 0; j < kGroup; ++j) {
        const float push = forces.push(pushes[j]);
        coincident += int{pushes[j] == 0};
        pushes[j] = j < used ? push : 0;
      }
      for (int i = team.rank(); i < columns(); i += Team::kSize) {
        float sum = force[i];
        for (int j = 0; j < kGroup; ++j) {
          sum += bounded(pushes[j] * (own[i] - others[j][i]), kMaxPush);
        }
        force[i] = sum;
      }
    }
    if (coincident == 0 || forces.repulsion == 0) return;
    // Coincident points have no direction to part in but a random one.
    for (int i = 0; i < columns(); ++i) {
      const float nudge = i < width ? random.centred() : 0;
      if (i % Team::kSize == team.rank()) force[i] += nudge;
    }
  }

  template <class Team = OneThread>
  TORCH_KNN_PORTABLE void operator()(int64_t vertex, Team team = {}) const {
    const float* own = position(vertex);
    float registers[kWidth > 0 ? kWidth : 1];
    float* force = kWidth > 0 ? registers : scratch + vertex * width;
    const float* load = loads ? loads + vertex * (columns() + 1) : nullptr;
    for (int i = team.rank(); i < columns(); i += Team::kSize) force[i] = load ? load[i] : 0;
    const auto [stiffness, pulls] = attract(vertex, force, team);
    repel(vertex, pulls * forces.negatives, force, team);

    const float compliance = rate / (1 + rate * (stiffness + (load ? load[columns()] : 0)));
    for (int i = team.rank(); i < columns(); i += Team::kSize) {
      float& next = to[vertex * columns() + i];
      // An overflow, at extreme settings, can give NaN.
      const float step = compliance * force[i];
      next = own[i] + momentum * bounded(own[i] - next, kMaxCarried) +
             (std::isnan(step) ? 0 : bounded(step, kMaxStep));
    }
  }
};

}  // namespace torch_knn::umap
