#pragma once

#include <algorithm>
#include <array>

#include "kernels/common/spatial/tree.h"
#include "kernels/cpu/select/selection.h"

namespace torch_knn::cpu {

inline constexpr unsigned kSpatialFanBits = 3;

// Takes the one query of a selection down a tree, nearest box first.
template <Term kTerm, class T, int kAxes>
class Descent {
 public:
  Descent(Selection<T>& selection, const Tree<T, kAxes>& tree)
      : selection_(selection),
        search_(selection.search()),
        tree_(tree),
        places_(selection.item().corpus) {}

  void run() {
    const int64_t row = selection_.query_row(0);
    if (places_.size == 0 || !search_.query_labels.takes_part(row) ||
        !read_point(search_.query[row], search_.query.width, query_)) {
      return;
    }
    update_limit();
    const int top = tree_.top_level(places_);
    visit_children(top, tree_.box_of(places_.begin, top + 1));
  }

 private:
  static constexpr int64_t kFan = 1U << kSpatialFanBits;

  struct Child {
    T sum;
    uint32_t least_index;
    int64_t number;

    bool operator<(const Child& other) const {
      return sum < other.sum || (sum == other.sum && least_index < other.least_index);
    }
  };

  T sum_to(const T (&values)[kAxes]) const {
    T sum = 0;
    for (int axis = 0; axis < kAxes; ++axis) sum = add_term<kTerm>(sum, query_[axis], values[axis]);
    return sum;
  }

  void update_limit() {
    limit_ = std::min(selection_.worst(0), Candidate<T>{search_.radius, Candidate<T>::kNoIndex});
    greatest_sum_ =
        greatest_sum(search_.metric, search_.ties_within_radius ? search_.radius : limit_.rank);
  }

  // Near the limit, the distance function's own sum and the index decide.
  bool may_enter(const Box<T, kAxes>& box, T sum) const {
    if (search_.ties_within_radius) return Candidate<T>{0, box.least_index} < limit_;
    // Minkowski's bound is too loose to tell duplicates from a tie.
    if (search_.metric == Metric::Minkowski && box.is_point()) {
      return Candidate<T>{selection_.measure()({query_, 1}, {box.low, 1}), box.least_index} <
             limit_;
    }
    if (sum * (kSumMargin<T> * kSumMargin<T> * kSumMargin<T>)+2 * kLeastNormal<T> < greatest_sum_) {
      return true;
    }
    T nearest[kAxes];
    clamp_into(box, query_, nearest);
    const T exact = selection_.measure().sum({query_, 1}, {nearest, 1});
    return Candidate<T>{least_distance(search_.metric, exact), box.least_index} < limit_;
  }

  void visit_children(int level, int64_t parent) {  // NOLINT(misc-no-recursion)
    const Box<T, kAxes>* boxes = tree_.boxes + tree_.level_starts[level];
    std::array<Child, kFan> children = {};
    auto end = children.begin();
    for (int64_t number = parent * kFan; number < (parent + 1) * kFan; ++number) {
      if (!tree_.overlaps(level, number, places_) || boxes[number].is_empty()) continue;
      T nearest[kAxes];
      clamp_into(boxes[number], query_, nearest);
      const T sum = sum_to(nearest);
      *end = {search_.ties_within_radius ? 0 : sum, boxes[number].least_index, number};
      end += sum <= greatest_sum_ ? 1 : 0;
    }
    while (end != children.begin()) {
      const auto least = std::min_element(children.begin(), end);
      const Child child = *least;
      *least = *--end;
      if (child.sum > greatest_sum_) return;
      if (!may_enter(boxes[child.number], child.sum)) continue;
      if (level > 0) {
        visit_children(level - 1, child.number);
      } else {
        visit_leaf(child.number);
      }
    }
  }

  void visit_leaf(int64_t leaf) {
    const int64_t end = std::min((leaf + 1) * kFan, places_.begin + places_.size);
    for (int64_t place = std::max(leaf * kFan, places_.begin); place < end; ++place) {
      const Point<T, kAxes>& point = tree_.points[place];
      if (sum_to(point.values) > greatest_sum_ || !point.takes_part() ||
          !selection_.allows(0, point.index())) {
        continue;
      }
      selection_.offer(0, search_.candidate(selection_.measure()({query_, 1}, {point.values, 1}),
                                            point.index()));
    }
    update_limit();
  }

  Selection<T>& selection_;
  const Search<T>& search_;
  const Tree<T, kAxes>& tree_;
  Span places_;
  T query_[kAxes] = {};
  Candidate<T> limit_ = {};
  T greatest_sum_ = 0;
};

}  // namespace torch_knn::cpu
