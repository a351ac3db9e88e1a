#pragma once

// The tree of a search in few dimensions: rows in the order of a k-d tree's leaves, under levels of
// boxes that each cover a fixed number of the level below. So cuts lie at aligned places. One tree
// covers all items, and a box may span several.

#include <limits>

#include "kernels/common/portable.h"
#include "kernels/common/problem.h"

namespace torch_knn {

inline constexpr int kNarrowSpace = 3;
inline constexpr int kWideSpace = 8;

template <class T>
inline constexpr T kSumMargin = 1 + 16 * std::numeric_limits<T>::epsilon();
template <class T>
inline constexpr T kLeastNormal = std::numeric_limits<T>::min();

// Columns past the width are 0, which adds nothing to a distance.
template <class T, int kAxes>
struct alignas(kAxes == kNarrowSpace && sizeof(T) == 4 ? 16 : sizeof(T)) Point {
  T values[kAxes];
  // The index within the item. Its top bit is set if the row takes no part.
  uint32_t code;

  static constexpr uint32_t kAbsent = 1U << 31U;

  TORCH_KNN_PORTABLE uint32_t index() const { return code & ~kAbsent; }
  TORCH_KNN_PORTABLE bool takes_part() const { return code < kAbsent; }
};

template <class T, int kAxes>
struct Box {
  T low[kAxes];
  T high[kAxes];
  uint32_t least_index;  // It decides ties, without which duplicates would all be visited.

  TORCH_KNN_PORTABLE bool is_point() const {
    bool is_same = true;
    for (int axis = 0; axis < kAxes; ++axis) is_same = is_same && low[axis] == high[axis];
    return is_same;
  }

  TORCH_KNN_PORTABLE bool is_empty() const { return least_index == Candidate<T>::kNoIndex; }
};

template <class T, int kAxes>
struct Tree {
  static constexpr int kMaxLevels = 16;

  const Point<T, kAxes>* points;
  const Box<T, kAxes>* boxes;
  unsigned fan_bits;  // A box covers 2^fan_bits points or boxes.
  int64_t level_starts[kMaxLevels + 1];

  // Which box of a level covers a place. Level 0 covers points.
  TORCH_KNN_PORTABLE int64_t box_of(int64_t place, int level) const {
    return static_cast<int64_t>(static_cast<uint64_t>(place) >> (fan_bits * (level + 1)));
  }

  // The lowest level at which the boxes of these places are siblings.
  TORCH_KNN_PORTABLE int top_level(Span places) const {
    int level = 0;
    while (box_of(places.begin, level + 1) != box_of(places.begin + places.size - 1, level + 1)) {
      ++level;
    }
    return level;
  }

  TORCH_KNN_PORTABLE bool overlaps(int level, int64_t box, Span places) const {
    return box >= box_of(places.begin, level) &&
           box <= box_of(places.begin + places.size - 1, level);
  }
};

template <int kAxes, class T>
TORCH_KNN_PORTABLE bool read_point(TypedRow<T> row, int64_t width, T (&values)[kAxes]) {
  bool is_finite = true;
  for (int axis = 0; axis < kAxes; ++axis) {
    values[axis] = axis < width ? row[axis] : 0;
    is_finite = is_finite && std::isfinite(values[axis]);
  }
  return is_finite;
}

// A lower bound of the distances that a sum of terms, or any greater one, can give.
template <class T>
TORCH_KNN_PORTABLE T least_distance(Metric metric, T sum) {
  // Sums that overflow are redone in another way, so a bound keeps clear of them.
  const T safe = sum < kLargest<T> / 2 ? sum : kLargest<T> / 2;
  return metric == Metric::Euclidean ? std::sqrt(safe) : safe;
}

// The nearest place in a box. Rounding is monotone, so no row in the box has a smaller sum.
template <int kAxes, class T>
TORCH_KNN_PORTABLE void clamp_into(const Box<T, kAxes>& box, const T (&query)[kAxes],
                                   T (&nearest)[kAxes]) {
  for (int axis = 0; axis < kAxes; ++axis) {
    const T above = query[axis] > box.low[axis] ? query[axis] : box.low[axis];
    nearest[axis] = above < box.high[axis] ? above : box.high[axis];
  }
}

// No sum above this gives a distance of `limit` or less, in whatever order it was added.
template <class T>
TORCH_KNN_PORTABLE T greatest_sum(Metric metric, T limit) {
  const T sum = metric == Metric::Euclidean ? limit * limit : limit;
  return sum < kLargest<T> / 4 ? sum * kSumMargin<T> + kLeastNormal<T> : kInfinity<T>;
}

// A query's rows. In a self-search they are taken in the tree's order, for the sake of the caches.
struct SpatialQuery {
  Item item;
  int64_t offset;  // Within the item; negative if there is no such query.

  template <class T, int kAxes>
  TORCH_KNN_PORTABLE SpatialQuery(const Search<T>& search, const Tree<T, kAxes>& tree, int64_t row)
      : item(), offset(-1) {
    const Partition& outputs = search.items.output;
    const int64_t part = outputs.part_of(row);
    if (part < 0 || part == outputs.count) return;
    item = search.items[part];
    offset = search.is_self_search() ? tree.points[row].index() : row - item.output.begin;
  }
};

template <class T>
struct Cut {
  int axis;
  T origin;  // The value of some point there.
};

// The axis along which a sample of `count` points, point_at(i), spreads most.
template <class T, int kAxes, class PointAt>
TORCH_KNN_PORTABLE Cut<T> choose_cut(int64_t count, const PointAt& point_at) {
  constexpr int kSample = 32;
  T low[kAxes];
  T high[kAxes];
  for (int axis = 0; axis < kAxes; ++axis) {
    low[axis] = kLargest<T>;
    high[axis] = -kLargest<T>;
  }
  for (int i = 0; i < kSample; ++i) {
    const Point<T, kAxes> point = point_at(count * (2 * i + 1) / (int64_t{2} * kSample));
    for (int axis = 0; axis < kAxes; ++axis) {
      const T value = point.values[axis];
      low[axis] = point.takes_part() && value < low[axis] ? value : low[axis];
      high[axis] = point.takes_part() && value > high[axis] ? value : high[axis];
    }
  }
  Cut<T> cut = {0, 0};
  T widest = -1;
  for (int axis = 0; axis < kAxes; ++axis) {
    if (!(high[axis] - low[axis] > widest)) continue;
    widest = high[axis] - low[axis];
    cut = {axis, low[axis]};
  }
  return cut;
}

// An item is a corpus row.
template <class T, int kAxes>
struct MakePoints {
  TypedRows<T> rows;
  Labels labels;
  Partition parts;
  Point<T, kAxes>* points;

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    const int64_t part = parts.part_of(row);
    const bool is_in_item = part >= 0 && part < parts.count;
    Point<T, kAxes> point = {};
    const bool takes_part =
        read_point(rows[row], rows.width, point.values) && is_in_item && labels.takes_part(row);
    point.code = static_cast<uint32_t>(is_in_item ? row - parts.span(part).begin : 0);
    if (!takes_part) point.code |= Point<T, kAxes>::kAbsent;
    points[row] = point;
  }
};

// An item is a box of the level.
template <class T, int kAxes>
struct MakeBoxes {
  Tree<T, kAxes> tree;
  int level;
  int64_t children;  // Points or boxes, in the whole level below.
  Box<T, kAxes>* boxes;

  TORCH_KNN_PORTABLE void operator()(int64_t number) const {
    Box<T, kAxes> box = {};
    for (int axis = 0; axis < kAxes; ++axis) {
      box.low[axis] = kInfinity<T>;
      box.high[axis] = -kInfinity<T>;
    }
    box.least_index = Candidate<T>::kNoIndex;
    const int64_t fan = 1U << tree.fan_bits;
    for (int64_t child = number * fan; child < (number + 1) * fan && child < children; ++child) {
      if (level > 0) {
        const Box<T, kAxes>& inner = tree.boxes[tree.level_starts[level - 1] + child];
        extend(box, inner.low, inner.high, inner.least_index);
      } else if (const Point<T, kAxes>& point = tree.points[child]; point.takes_part()) {
        extend(box, point.values, point.values, point.index());
      }
    }
    boxes[tree.level_starts[level] + number] = box;
  }

 private:
  TORCH_KNN_PORTABLE static void extend(Box<T, kAxes>& box, const T* low, const T* high,
                                        uint32_t index) {
    for (int axis = 0; axis < kAxes; ++axis) {
      box.low[axis] = low[axis] < box.low[axis] ? low[axis] : box.low[axis];
      box.high[axis] = high[axis] > box.high[axis] ? high[axis] : box.high[axis];
    }
    box.least_index = index < box.least_index ? index : box.least_index;
  }
};

}  // namespace torch_knn
