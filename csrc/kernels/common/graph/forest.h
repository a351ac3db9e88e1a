#pragma once

// Random-projection trees. Every split is at the median, so the shape follows from the size alone.

#include <cmath>

#include "kernels/common/graph/join.h"
#include "kernels/common/random.h"

namespace torch_knn::graph {

// A row x goes right if (x - from) . (to - from) is at least the threshold. This is a stored
// format.
struct alignas(16) Split {
  int32_t from;
  int32_t to;
  float threshold;
  float inverse_length;  // Of to - from; 0 if they are equal.
};

// Nodes count from 1, and the children of node i are 2 i and 2 i + 1.
struct Trees {
  int64_t count;
  int64_t rows;
  uint32_t depth;
  int32_t* orders;  // [tree][place]: a row. Each node has a run of places.
  Split* splits;    // [tree][node]

  TORCH_KNN_PORTABLE int64_t leaves() const { return nodes_at(depth); }

  TORCH_KNN_PORTABLE static int64_t nodes_at(uint32_t level) {
    return static_cast<int64_t>(uint64_t{1} << level);
  }

  // Of the i-th node of a level.
  TORCH_KNN_PORTABLE Span span(uint32_t level, int64_t i) const {
    const auto begin = [&](int64_t node) {
      return static_cast<int64_t>(static_cast<uint64_t>(node * rows) >> level);
    };
    return {begin(i), begin(i + 1) - begin(i)};
  }

  TORCH_KNN_PORTABLE int64_t node_of(uint32_t level, int64_t place) const {
    return ((place + 1) * nodes_at(level) - 1) / rows;
  }

  TORCH_KNN_PORTABLE Split& split(int64_t tree, int64_t node) const {
    return splits[tree * leaves() + node];
  }
};

// One level of all the trees. Its nodes count through them.
struct Level {
  Trees trees;
  uint32_t level;
  const float* values;
  int64_t width;

  TORCH_KNN_PORTABLE int64_t width_in_nodes() const { return Trees::nodes_at(level); }
  TORCH_KNN_PORTABLE int64_t nodes() const { return trees.count * width_in_nodes(); }

  TORCH_KNN_PORTABLE Split& split(int64_t node) const {
    return trees.split(node / width_in_nodes(), width_in_nodes() + node % width_in_nodes());
  }

  // Within the orders of all the trees.
  TORCH_KNN_PORTABLE Span span(int64_t node) const {
    const Span own = trees.span(level, node % width_in_nodes());
    return {node / width_in_nodes() * trees.rows + own.begin, own.size};
  }

  // The first place of the right child.
  TORCH_KNN_PORTABLE int64_t median(int64_t node) const {
    return node / width_in_nodes() * trees.rows +
           trees.span(level + 1, node % width_in_nodes() * 2 + 1).begin;
  }

  TORCH_KNN_PORTABLE Row<float> row(int64_t index) const { return {values + index * width, 1}; }
};

// An item is a node.
struct ChooseDirections {
  Level level;
  uint64_t key;

  TORCH_KNN_PORTABLE void operator()(int64_t node) const {
    constexpr int kTries = 6;
    const Span span = level.span(node);
    RandomStream random(key, node);
    const auto draw = [&] { return level.trees.orders[span.begin + random.bits() % span.size]; };
    Split split = {draw(), 0, 0, 0};
    float square = 0;
    // Equal rows give no direction.
    for (int i = 0; i < kTries && square == 0; ++i) {
      split.to = draw();
      for (int64_t column = 0; column < level.width; ++column) {
        const float step =
            level.row(split.to).values[column] - level.row(split.from).values[column];
        square += step * step;
      }
    }
    split.inverse_length = square > 0 ? 1 / std::sqrt(square) : 0;
    level.split(node) = split;
  }
};

// After a level's keys have been sorted. An item is a node.
struct SetThresholds {
  Level level;
  const int64_t* keys;  // The node, and below it the ordered bits of the projection.

  TORCH_KNN_PORTABLE void operator()(int64_t node) const {
    level.split(node).threshold =
        from_ordered_bits<float>(static_cast<uint32_t>(keys[level.median(node)]));
  }
};

// A leaf too large for a group is cut into blocks, and each two of those make one.
struct LeafGroups {
  static constexpr int64_t kBlockRows = kGroupRows / 2;

  Trees trees;
  int64_t first;  // Of the groups, which count through the trees.
  Group* groups;

  TORCH_KNN_PORTABLE int64_t blocks() const {
    const int64_t largest = ceil_div(trees.rows, trees.leaves());
    return largest <= kGroupRows ? 1 : ceil_div(largest, kBlockRows);
  }

  TORCH_KNN_PORTABLE int64_t count() const {
    return trees.count * trees.leaves() * blocks() * blocks();
  }

  // An item is a group.
  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t leaf = (first + item) / (blocks() * blocks());
    const int64_t own = (first + item) / blocks() % blocks();
    const int64_t other = (first + item) % blocks();
    const Span span = trees.span(trees.depth, leaf % trees.leaves());
    const int32_t* rows = trees.orders + leaf / trees.leaves() * trees.rows + span.begin;
    Group& group = groups[item];
    int32_t size = 0;
    const auto take = [&](int64_t block) {
      for (int64_t i = span.size * block / blocks(); i < span.size * (block + 1) / blocks(); ++i) {
        group.rows[size++] = rows[i];
      }
    };
    if (own <= other) take(own);
    group.fresh = size;
    if (own < other) take(other);
    group.size = size;
  }
};

}  // namespace torch_knn::graph
