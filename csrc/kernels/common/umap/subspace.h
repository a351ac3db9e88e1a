#pragma once

// Steps of a Chebyshev-filtered subspace iteration on the Laplacian L = I - D^-1 W, for all
// components at once. L is symmetric under the inner product that D weighs, and its eigenvalues lie
// in [0, 2]. A block holds a row for each vertex; its first column is L's constant eigenvector.

#include "kernels/common/random.h"
#include "kernels/common/umap/components.h"

namespace torch_knn::umap {

struct alignas(16) Quad {
  static constexpr int kColumns = 4;

  float values[kColumns];
};

struct Subspace {
  static constexpr int64_t kRowsPerPart = 128;

  Adjacency graph;
  Components components;
  int64_t solved;   // Components before this one take part.
  int64_t columns;  // A multiple of a Quad's.
  float* degrees;

  TORCH_KNN_PORTABLE bool takes_part(int64_t vertex) const {
    return components.of_vertex[vertex] < solved;
  }

  TORCH_KNN_PORTABLE int64_t quads() const { return columns / Quad::kColumns; }

  TORCH_KNN_PORTABLE Partition partition() const {
    return {solved, graph.vertices, components.starts};
  }

  // Differences keep a smooth vector's small result accurate.
  TORCH_KNN_PORTABLE Quad laplacian(const Quad* block, int64_t vertex, int64_t quad) const {
    const Quad own = block[vertex * quads() + quad];
    Quad sum = {};
    TORCH_KNN_UNROLL
    for (int64_t place = graph.starts[vertex]; place < graph.starts[vertex + 1]; ++place) {
      const Link link = graph.links[place];
      const Quad other = block[link.vertex * quads() + quad];
      for (int i = 0; i < Quad::kColumns; ++i) {
        sum.values[i] += link.weight * (own.values[i] - other.values[i]);
      }
    }
    const float degree = degrees[vertex];
    for (float& value : sum.values) value /= degree;
    return sum;
  }
};

// An item is a vertex.
struct StartBlock {
  Subspace space;
  uint64_t key;
  float* block;

  TORCH_KNN_PORTABLE void operator()(int64_t vertex) const {
    double degree = 0;
    for (int64_t link = space.graph.starts[vertex]; link < space.graph.starts[vertex + 1]; ++link) {
      degree += space.graph.links[link].weight;
    }
    space.degrees[vertex] = static_cast<float>(degree);
    RandomStream random(key, vertex);
    for (int64_t column = 0; column < space.columns; ++column) {
      block[vertex * space.columns + column] = column == 0 ? 1 : random.centred();
    }
  }
};

// An item is a quad of the block.
struct ApplyLaplacian {
  Subspace space;
  const Quad* block;
  Quad* image;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t vertex = item / space.quads();
    if (space.takes_part(vertex)) {
      image[item] = space.laplacian(block, vertex, item % space.quads());
    }
  }
};

// A component's polynomial: at most 1 in size on [cutoff, 2], and growing fast below that.
struct Filter {
  float cutoff;
  int32_t degree;
};

// One step of the three-term recurrence. An item is a quad of the block.
struct FilterStep {
  Subspace space;
  const Filter* filters;
  int32_t step;
  const Quad* current;
  Quad* other;  // Holds the previous term, and gets the next.

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t vertex = item / space.quads();
    if (!space.takes_part(vertex)) return;
    const Filter filter = filters[space.components.of_vertex[vertex]];
    Quad next = current[item];
    if (step < filter.degree) {
      const Quad image = space.laplacian(current, vertex, item % space.quads());
      const Quad previous = other[item];
      const float stretch = 2 / (2 - filter.cutoff);
      for (int i = 0; i < Quad::kColumns; ++i) {
        const float mapped =
            next.values[i] + stretch * (filter.cutoff * next.values[i] - image.values[i]);
        next.values[i] = step == 0 ? mapped : 2 * mapped - previous.values[i];
      }
    }
    other[item] = next;
  }
};

// One entry each of X'DX, X'DY and Y'DY, for a block X and its image Y = LX.
struct Moments {
  double gram = 0;
  double mixed = 0;
  double image = 0;
};

// An item is an entry, for one part of a component's rows.
struct PartMoments {
  Subspace space;
  const float* block;
  const float* image;
  Moments* parts;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t columns = space.columns;
    const int64_t first = item / columns % columns;
    const int64_t second = item % columns;
    if (first > second) return;
    const BlockPlace place =
        space.partition().locate(item / columns / columns, Subspace::kRowsPerPart);
    const Span rows = space.partition().span(place.part);
    Moments sum;
    for (int64_t row = place.offset; row < rows.size && row < place.offset + Subspace::kRowsPerPart;
         ++row) {
      const int64_t vertex = space.components.members[rows.begin + row];
      const double degree = space.degrees[vertex];
      const float* x = block + vertex * columns;
      const float* y = image + vertex * columns;
      sum.gram += degree * x[first] * x[second];
      sum.mixed += degree * (double{x[first]} * y[second] + double{y[first]} * x[second]) / 2;
      sum.image += degree * y[first] * y[second];
    }
    parts[item] = sum;
  }
};

// An item is an entry of a component.
struct SumMoments {
  Subspace space;
  const Moments* parts;
  Moments* moments;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t columns = space.columns;
    const int64_t component = item / columns / columns;
    const int64_t first = item / columns % columns;
    const int64_t second = item % columns;
    const int64_t entry = first < second ? first * columns + second : second * columns + first;
    const int64_t begin = space.partition().first_block(component, Subspace::kRowsPerPart);
    const int64_t end = begin + ceil_div(space.components.size(component), Subspace::kRowsPerPart);
    Moments sum;
    for (int64_t part = begin; part < end; ++part) {
      const Moments& addend = parts[part * columns * columns + entry];
      sum = {sum.gram + addend.gram, sum.mixed + addend.mixed, sum.image + addend.image};
    }
    moments[item] = sum;
  }
};

// Multiplies by each component's matrix. An item is an entry of the block.
struct RotateBlock {
  Subspace space;
  const double* bases;
  const float* block;
  float* rotated;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t columns = space.columns;
    const int64_t vertex = item / columns;
    if (!space.takes_part(vertex)) return;
    const double* basis = bases + space.components.of_vertex[vertex] * columns * columns;
    double sum = 0;
    for (int64_t i = 0; i < columns; ++i) {
      sum += block[vertex * columns + i] * basis[i * columns + item % columns];
    }
    rotated[item] = static_cast<float>(sum);
  }
};

}  // namespace torch_knn::umap
