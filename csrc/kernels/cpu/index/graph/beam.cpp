#include "kernels/cpu/index/graph/beam.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "kernels/cpu/distance/measure.h"
#include "kernels/cpu/graph/graph.h"

namespace torch_knn::cpu {
namespace {

using graph::kExpanded;
using Keys = std::pmr::vector<uint64_t>;

// Keeps the least distinct keys in order. Returns the place that changed, or the capacity.
int64_t offer(Keys& keys, int64_t capacity, uint64_t key) {
  if (std::ssize(keys) == capacity && key > keys.back()) return capacity;
  const int64_t place = std::ranges::lower_bound(keys, key) - keys.begin();
  if (place < std::ssize(keys) && (keys[place] & ~kExpanded) == key) return capacity;
  if (std::ssize(keys) == capacity) keys.pop_back();
  keys.insert(keys.begin() + place, key);
  return place;
}

class Walker {
 public:
  Walker(const graph::BeamSearch& search, InstructionSet instructions,
         std::pmr::memory_resource* memory)
      : search_(search),
        instructions_(instructions),
        measure_(search.metric, search.rows.width, instructions),
        visited_(memory),
        waiting_(memory),
        beam_(memory),
        results_(memory) {}

  void answer(int64_t number) {
    number_ = number;
    query_ = search_.query[number];
    results_.clear();
    if (search_.query.is_finite(number)) find();
    for (int64_t column = 0; column < search_.output.k; ++column) {
      search_.write(number, column,
                    column < std::ssize(results_) ? results_[column] : graph::kNoKey<uint64_t>);
    }
  }

 private:
  void find() {
    for (width_ = search_.beam_width; !search_.scans(width_); width_ *= graph::kBeamGrowth) {
      walk();
      if (!beam_.empty() && graph::value_in(beam_[0]) > search_.usual_distance) break;
      if (!search_.has_labels()) {
        for (const uint64_t key : beam_) collect(key);
        return;
      }
      const int64_t place = search_.trusted_place(width_);
      if (std::ssize(beam_) < width_ ||
          (std::ssize(results_) == search_.reachable_k() &&
           graph::value_in(results_.back()) <= graph::value_in(beam_[place]))) {
        return;
      }
      if (search_.gives_up && std::ssize(results_) < search_.reachable_k()) break;
    }
    if (search_.gives_up) {
      results_.clear();
      return;
    }
    for (int64_t i = 0; search_.unmasked_row(i) >= 0; ++i) {
      const int32_t row = search_.unmasked_row(i);
      if (!search_.may_return(number_, row)) continue;
      const uint64_t key = key_of(row);
      if (key != graph::kNoKey<uint64_t>) offer(results_, search_.reachable_k(), key);
    }
  }

  void walk() {
    visited_.assign(std::bit_ceil<uint64_t>(std::min(128 * width_, search_.rows.rows)), -1);
    beam_.clear();
    cursor_ = 0;
    most_expanded_ = 0;
    int64_t first_leaf = 0;
    for (int64_t tree = 0; tree < graph::kRoutingTrees; ++tree) {
      const graph::Route way = enter(tree, 1);
      if (way.other_node != 0) enter(tree, way.other_node);
      if (tree == 0) first_leaf = way.node;
    }
    expand_all();
    // A walk that was cut short has keys left to expand.
    for (int64_t outward = 0;
         cursor_ == std::ssize(beam_) && cursor_ < width_ && outward < search_.trees.rows;
         ++outward) {
      meet(search_.outward_row(first_leaf, outward));
      expand_all();
    }
  }

  uint64_t key_of(int32_t row) const {
    const float distance = measure_(query_, search_.rows[row]);
    return std::isnan(distance) ? graph::kNoKey<uint64_t>
                                : graph::key_of(distance, graph::unexpanded_tag(row));
  }

  // Offers a row and its copies to the results.
  void collect(uint64_t key) {
    const int64_t k = search_.reachable_k();
    for (auto row = static_cast<int32_t>(graph::tag_in(key) / 2); row >= 0;
         row = search_.next_copy(row)) {
      key = graph::key_of(graph::value_in(key), graph::unexpanded_tag(row));
      if (std::ssize(results_) == k && key > results_.back()) return;
      if (search_.may_return(number_, row)) offer(results_, k, key);
    }
  }

  graph::Route enter(int64_t tree, int64_t node) {
    graph::Route way = {node};
    while (way.node < search_.trees.leaves()) {
      const graph::Split& split = search_.trees.split(tree, way.node);
      way.turn(split, project(query_, search_.end_of_split(split.from),
                              search_.end_of_split(split.to), search_.rows.width, instructions_));
    }
    for (int i = 0; i < graph::kRoutingLeafRows; ++i) meet(search_.leaf_row(tree, way.node, i));
    return way;
  }

  void expand_all() {
    for (measure_waiting(); cursor_ < std::ssize(beam_); measure_waiting()) {
      if (search_.ends_early(cursor_, beam_[0])) return;
      most_expanded_ = std::max(most_expanded_, cursor_);
      if (search_.narrows(most_expanded_, beam_[0])) {
        width_ = search_.near_width;
        beam_.resize(std::min(std::ssize(beam_), width_));
      }
      uint64_t& key = beam_[cursor_++];
      if ((key & kExpanded) != 0) continue;
      key |= kExpanded;
      const int32_t* edges = search_.edges + graph::tag_in(key) / 2 * search_.degree;
      for (int64_t i = 0; i < search_.degree; ++i) meet(search_.checked(edges[i]));
    }
  }

  // `visited_` forgets a row when another takes its cell. It is then measured again, and turned
  // away.
  void meet(int32_t row) {
    if (row < 0 || search_.is_absent(number_, row) ||
        std::exchange(visited_[mix_bits(row) & (visited_.size() - 1)], row) == row) {
      return;
    }
    waiting_.push_back(row);
    prefetch_row(search_.rows.values + row * search_.rows.width, search_.rows.width);
  }

  void measure_waiting() {
    for (const int32_t row : waiting_) {
      const uint64_t key = key_of(row);
      if (key == graph::kNoKey<uint64_t>) continue;
      cursor_ = std::min(cursor_, offer(beam_, width_, key));
      if (search_.has_labels()) collect(key);
    }
    waiting_.clear();
  }

  const graph::BeamSearch& search_;
  InstructionSet instructions_;
  Measure<float> measure_;
  int64_t number_ = 0;
  Row<float> query_ = {};
  int64_t width_ = 0;
  int64_t cursor_ = 0;  // The keys before it are expanded.
  int64_t most_expanded_ = 0;
  std::pmr::vector<int32_t> visited_;
  std::pmr::vector<int32_t> waiting_;
  Keys beam_;
  Keys results_;
};

}  // namespace

void search_graph(const graph::BeamSearch& search, Span queries, InstructionSet instructions,
                  std::pmr::memory_resource* memory) {
  Walker walker(search, instructions, memory);
  for (int64_t number = queries.begin; number < queries.begin + queries.size; ++number) {
    walker.answer(number);
  }
}

}  // namespace torch_knn::cpu
