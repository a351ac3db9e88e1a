#pragma once

// densMAP's forces (Narayan, Berger and Cho, 2021). They raise the correlation between each
// vertex's local radius in the layout and that in the data.

#include "kernels/common/umap/epoch.h"

namespace torch_knn::umap {

// A vertex's radius is the logarithm of the mean squared length of its links, weighted by
// similarity.
struct alignas(16) Density {
  float mean_square;
  float similarity;  // The sum over its links.
  float radius;
  float wanted;  // The radius in the data, standardised. NaN if the vertex takes no part.
};

struct Correlation {
  float mean;
  float slope;     // Of the wanted radii against those of the layout.
  float strength;  // Of the forces. A lambda has about the same effect as in umap-learn.
};

struct DensityEpoch : Epoch {
  const float* from;
  int64_t stride;  // Between positions.
  float lightest;  // A lighter link would never be due.
  Density* densities;
  Correlation* correlation;

  TORCH_KNN_PORTABLE float squared_distance(int64_t vertex, int64_t other) const {
    float square = 0;
    for (int64_t i = 0; i < width; ++i) {
      const float step = from[vertex * stride + i] - from[other * stride + i];
      square += step * step;
    }
    return square;
  }
};

// An item is a vertex.
struct MeasureDensities : DensityEpoch {
  static constexpr float kLeastSquare = 1e-8F;

  struct Total {
    double count = 0;
    double weight = 0;
    double radius = 0;
    double square = 0;
    double product = 0;

    TORCH_KNN_PORTABLE void add(Total other) {
      count += other.count;
      weight += other.weight;
      radius += other.radius;
      square += other.square;
      product += other.product;
    }
  };

  const float* wanted;
  double lambda;
  double variance_shift;

  TORCH_KNN_PORTABLE Total operator()(int64_t vertex) const {
    float weight = 0;
    float similarity = 0;
    float squares = 0;
    for (int64_t place = graph.starts[vertex]; place < graph.starts[vertex + 1]; ++place) {
      const Link link = graph.links[place];
      const float square = squared_distance(vertex, link.vertex);
      const float near = link.weight < lightest ? 0 : 1 / (1 + forces.odds(square));
      weight += link.weight;
      similarity += near;
      squares += near * square;
    }
    const float mean_square = kLeastSquare + squares / similarity;
    const float radius = std::log(mean_square);
    const bool takes_part = std::isfinite(radius) && std::isfinite(wanted[vertex]);
    densities[vertex] = {mean_square, similarity, radius,
                         takes_part ? wanted[vertex] : kNaN<float>};
    if (!takes_part) return {};
    return {1, weight, radius, double{radius} * radius, double{radius} * wanted[vertex]};
  }

  TORCH_KNN_PORTABLE void finish(Total total) const {
    const double mean = total.radius / total.count;
    const double variance = total.square / total.count - mean * mean + variance_shift;
    const double strength = lambda * total.weight / total.count / std::sqrt(variance);
    *correlation = {static_cast<float>(mean),
                    static_cast<float>(total.product / total.count / variance),
                    static_cast<float>(strength)};
  }
};

// Gives LayoutEpoch its loads. An item is a vertex.
struct DensityForces : DensityEpoch {
  float* loads;

  // Of the correlation in a link's squared length, through the radius of one end.
  TORCH_KNN_PORTABLE float slope(const Density& end, float near, float fading) const {
    if (std::isnan(end.wanted)) return 0;
    const float misfit = end.wanted - correlation->slope * (end.radius - correlation->mean);
    return misfit * near / end.similarity *
           ((1 - forces.b * (1 - near)) / end.mean_square + fading);
  }

  TORCH_KNN_PORTABLE void operator()(int64_t vertex) const {
    float* load = loads + vertex * (stride + 1);
    for (int64_t i = 0; i <= stride; ++i) load[i] = 0;
    for_each_due(vertex, [&](Link link) {
      const float square = squared_distance(vertex, link.vertex);
      const float near = 1 / (1 + forces.odds(square));
      const float fading = forces.b * (1 - near) / square;
      const float push =
          2 * correlation->strength / link.weight *
          (slope(densities[vertex], near, fading) + slope(densities[link.vertex], near, fading));
      if (!std::isfinite(push)) return;
      // As a pull does, it acts twice.
      const float held = 2 * bounded(push, kMaxPush / std::sqrt(square));
      for (int64_t i = 0; i < width; ++i) {
        load[i] += held * (from[vertex * stride + i] - from[link.vertex * stride + i]);
      }
      load[stride] += std::abs(held);
    });
  }
};

}  // namespace torch_knn::umap
