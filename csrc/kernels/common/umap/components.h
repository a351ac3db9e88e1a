#pragma once

// Connected components.

#include "kernels/common/atomics.h"
#include "kernels/common/binary_search.h"
#include "kernels/common/items.h"
#include "kernels/common/umap/adjacency.h"
#include "kernels/common/union_find.h"

namespace torch_knn::umap {

// Components are numbered from the largest.
struct Components {
  const int64_t* members;  // Vertices, by component.
  const int64_t* starts;   // Of each component among the members.
  const int32_t* of_vertex;
  int64_t count;

  TORCH_KNN_PORTABLE int64_t size(int64_t component) const {
    return starts[component + 1] - starts[component];
  }
};

// In these four, an item is a vertex.

struct PlantTrees {
  Adjacency graph;
  int32_t* parents;
  int64_t* sizes;

  TORCH_KNN_PORTABLE void operator()(int64_t vertex) const {
    auto lowest = static_cast<int32_t>(vertex);
    for (int64_t link = graph.starts[vertex]; link < graph.starts[vertex + 1]; ++link) {
      if (graph.links[link].vertex < lowest) lowest = graph.links[link].vertex;
    }
    parents[vertex] = lowest;
    sizes[vertex] = 0;
  }
};

struct JoinTrees {
  Adjacency graph;
  int32_t* parents;

  TORCH_KNN_PORTABLE void operator()(int64_t vertex) const {
    auto own = static_cast<int32_t>(vertex);
    for (int64_t link = graph.starts[vertex]; link < graph.starts[vertex + 1]; ++link) {
      const int32_t other = graph.links[link].vertex;
      if (other <= vertex) own = unite(parents, own, other);
    }
  }
};

struct CountTrees {
  int32_t* parents;
  int32_t* roots;
  int64_t* sizes;

  TORCH_KNN_PORTABLE void operator()(int64_t vertex) const {
    roots[vertex] = find_root(parents, static_cast<int32_t>(vertex));
    add_atomically(sizes + roots[vertex], 1);
  }
};

// Keys that sort vertices by component, from the largest.
struct ComponentKeys {
  const int32_t* roots;
  const int64_t* sizes;
  int64_t vertices;
  int64_t* keys;

  TORCH_KNN_PORTABLE void operator()(int64_t vertex) const {
    keys[vertex] = (vertices - sizes[roots[vertex]]) * vertices + roots[vertex];
  }
};

// In these two, an item is a place among the sorted vertices.

struct MarkChanges {
  const int64_t* keys;
  int64_t* changes;

  TORCH_KNN_PORTABLE void operator()(int64_t place) const {
    changes[place] = place > 0 && keys[place] != keys[place - 1] ? 1 : 0;
  }
};

struct NumberVertices {
  const int64_t* members;
  const int64_t* numbers;
  int32_t* of_vertex;

  TORCH_KNN_PORTABLE void operator()(int64_t place) const {
    of_vertex[members[place]] = static_cast<int32_t>(numbers[place]);
  }
};

// How many components have at least `size` vertices. There is one item.
struct CountLargeComponents {
  Components components;
  int64_t size;
  int64_t* count;

  TORCH_KNN_PORTABLE void operator()(int64_t /*item*/) const {
    *count = first_where(components.count,
                         [&](int64_t component) { return components.size(component) < size; });
  }
};

}  // namespace torch_knn::umap
