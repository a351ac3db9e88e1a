#pragma once

// UMAP's loss. With odds = a * distance^(2b), an edge costs log(1 + odds), and each of its negative
// samples log(1 + 1 / (odds + kOddsFloor)).

#include <cmath>

#include "kernels/common/atomics.h"
#include "kernels/common/random.h"
#include "kernels/common/umap/edges.h"

namespace torch_knn::umap {

// Bounds a negative sample's push, to about 4 at the default curve, as the layout does. Otherwise
// the few samples that happen to lie close drown all the other gradients.
inline constexpr double kOddsFloor = 0.1;

// An edge's negative samples: one of its ends, and any vertices but that.
class Negatives {
 public:
  TORCH_KNN_PORTABLE Negatives(uint64_t key, int64_t edge, int64_t head, int64_t tail,
                               int64_t vertices)
      : random_(key, edge),
        anchor_(random_.bits() >> 31U == 0 ? head : tail),
        vertices_(vertices) {}

  TORCH_KNN_PORTABLE int64_t anchor() const { return anchor_; }

  TORCH_KNN_PORTABLE int64_t next() {
    return vertices_ < 2 ? anchor_ : random_.other_than(anchor_, vertices_);
  }

 private:
  RandomStream random_;
  int64_t anchor_;
  int64_t vertices_;
};

template <class T>
struct PairTerm {
  int64_t first;
  int64_t second;
  T loss;
  T distance;
  T slope;  // Of the loss, in the distance.
};

template <class T>
struct Objective {
  const T* embedding;
  int64_t width;
  Edges<T> edges;
  T a;
  T b;
  int64_t negatives;
  T repulsion;

  TORCH_KNN_PORTABLE T difference(int64_t first, int64_t second, int64_t column) const {
    return embedding[first * width + column] - embedding[second * width + column];
  }

  TORCH_KNN_PORTABLE PairTerm<T> term(int64_t first, int64_t second, bool is_edge) const {
    T square = 0;
    for (int64_t column = 0; column < width; ++column) {
      const T step = difference(first, second, column);
      square += step * step;
    }
    const T distance = std::sqrt(square);
    const T odds = a * std::pow(square, b);
    const T log_slope = distance > 0 ? 2 * b / distance : 0;
    if (is_edge) return {first, second, std::log1p(odds), distance, odds / (1 + odds) * log_slope};
    const T floored = odds + static_cast<T>(kOddsFloor);
    return {first, second, repulsion * std::log1p(1 / floored), distance,
            -repulsion * (odds / floored) / (1 + floored) * log_slope};
  }

  // Visits the terms of a live edge.
  template <class Visitor>
  TORCH_KNN_PORTABLE void visit(int64_t edge, uint64_t key, const Visitor& visitor) const {
    const int64_t head = edges.heads[edge];
    const int64_t tail = edges.tails[edge];
    visitor(term(head, tail, true));
    Negatives samples(key, edge, head, tail, edges.vertices);
    for (int64_t i = 0; i < negatives; ++i) visitor(term(samples.anchor(), samples.next(), false));
  }
};

// Sums over the edges, by weight.
struct LossTotals {
  double loss = 0;
  double weight = 0;
  double slopes = 0;  // Of magnitudes: no partial sum of a gradient exceeds twice this.

  static constexpr int64_t kFields = 3;

  TORCH_KNN_PORTABLE void add(const LossTotals& other) {
    loss += other.loss;
    weight += other.weight;
    slopes += other.slopes;
  }

  TORCH_KNN_PORTABLE double per_weight(double sum) const { return weight == 0 ? 0 : sum / weight; }

  // Gradients are summed as whole multiples of this, so that their order does not matter.
  TORCH_KNN_PORTABLE double quantum() const { return slopes * 0x1p-61; }

  TORCH_KNN_PORTABLE bool is_finite() const { return std::isfinite(loss + slopes); }
};

// An item is an edge.
template <class T>
struct Loss {
  using Total = LossTotals;

  Objective<T> objective;
  Seed seed;
  T* loss;
  LossTotals* totals;
  int64_t* key;

  TORCH_KNN_PORTABLE Total operator()(int64_t edge) const {
    if (objective.edges.is_broken(edge)) return {kNaN<double>, kNaN<double>, kNaN<double>};
    const double weight = objective.edges.weight(edge);
    if (weight == 0) return {};
    T sum = 0;
    T slopes = 0;
    objective.visit(edge, seed.key(), [&](const PairTerm<T>& term) {
      sum += term.loss;
      slopes += std::abs(term.slope);
    });
    return {weight * sum, weight, weight * slopes};
  }

  TORCH_KNN_PORTABLE void finish(const Total& total) const {
    *loss = static_cast<T>(total.per_weight(total.loss));
    *totals = total;
    *key = static_cast<int64_t>(seed.key());
  }
};

// An item is an edge.
template <class T>
struct LossGradient {
  Objective<T> objective;
  const int64_t* key;
  const LossTotals* totals;
  const T* upstream;
  int64_t* quanta;  // Zeros, shaped as the embedding.
  T* weight_gradient;

  TORCH_KNN_PORTABLE void operator()(int64_t edge) const {
    weight_gradient[edge] = 0;
    if (!objective.edges.is_live(edge)) return;
    const bool spreads = totals->is_finite() && totals->quantum() > 0;
    const double scale = spreads ? objective.edges.weights[edge] / totals->quantum() : 0;
    T sum = 0;
    objective.visit(edge, *key, [&](const PairTerm<T>& term) {
      sum += term.loss;
      if (scale == 0 || term.slope == 0) return;
      for (int64_t column = 0; column < objective.width; ++column) {
        const T direction = objective.difference(term.first, term.second, column) / term.distance;
        const auto share = static_cast<int64_t>(scale * (term.slope * direction));
        add_atomically(quanta + term.first * objective.width + column, share);
        add_atomically(quanta + term.second * objective.width + column, -share);
      }
    });
    weight_gradient[edge] =
        static_cast<T>(*upstream * totals->per_weight(sum - totals->per_weight(totals->loss)));
  }
};

// An item is a coordinate of the embedding.
template <class T>
struct GradientFromQuanta {
  const int64_t* quanta;
  const LossTotals* totals;
  const T* upstream;
  T* gradient;

  TORCH_KNN_PORTABLE void operator()(int64_t place) const {
    const double sum = static_cast<double>(quanta[place]) * totals->quantum();
    gradient[place] =
        totals->is_finite() ? static_cast<T>(*upstream * totals->per_weight(sum)) : kNaN<T>;
  }
};

// The pairs that Objective visits, as [2, edges, 1 + negatives]; -1 for padding. An item is an
// edge.
template <class T>
struct LossPairs {
  Edges<T> edges;
  int64_t negatives;
  const int64_t* key;
  int64_t* pairs;

  TORCH_KNN_PORTABLE void operator()(int64_t edge) const {
    int64_t* firsts = pairs + edge * (1 + negatives);
    int64_t* seconds = firsts + edges.count * (1 + negatives);
    const bool is_live = edges.is_live(edge);
    firsts[0] = is_live ? edges.heads[edge] : -1;
    seconds[0] = is_live ? edges.tails[edge] : -1;
    Negatives samples(*key, edge, firsts[0], seconds[0], edges.vertices);
    for (int64_t i = 1; i <= negatives; ++i) {
      firsts[i] = samples.anchor();
      seconds[i] = is_live ? samples.next() : -1;
    }
  }
};

}  // namespace torch_knn::umap
