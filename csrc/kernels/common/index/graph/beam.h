#pragma once

// A search of a graph index, for the kernels of either back end. docs/methods/index.md has the
// method.

#include "kernels/common/graph/forest.h"

namespace torch_knn::graph {

inline constexpr int kRoutingTrees = 4;
inline constexpr int kRoutingLeafRows = 8;

// A beam's keys have a distance and this tag.
TORCH_KNN_PORTABLE inline uint32_t unexpanded_tag(int32_t row) {
  return 2 * static_cast<uint32_t>(row);
}
inline constexpr uint64_t kExpanded = 1;

// About how many rows a walk measures for each place in its beam.
inline constexpr int64_t kRowsPerPlace = 20;
inline constexpr int64_t kBeamGrowth = 4;
inline constexpr int64_t kSettledPlaces = 8;

struct BeamSearch {
  RowsView<float> rows;
  const int32_t* next_copies;
  const int32_t* edges;
  int64_t degree;
  Trees trees;  // Of the distinct rows.
  RowsView<float> query;
  Metric metric;
  Labels row_labels;  // Rows that these rule out are passed through, but not returned.
  const int64_t* query_groups;
  bool same_group;
  const int64_t* eligible;  // With a mask: its true rows, and then -1 up to the number of rows.
  int64_t beam_width;       // At least k, unless the distinct rows are fewer.
  int64_t widest_beam;      // It may grow to this.
  Output<float> output;
  // A walk is thorough only well within its beam. Under labels, k results must lie in this share.
  float trusted_share = 0.75F;
  // The rest is for a search that keeps a recall. It gives a query up, and leaves padding, where it
  // would otherwise measure every eligible row.
  bool gives_up = false;
  float usual_distance = kInfinity<float>;  // A query farther from every row is given up too.
  // A walk that comes so near, before it has expanded near_width places, narrows its beam to those.
  float near_distance = -kInfinity<float>;
  int64_t near_width = 0;
  const int64_t* absent_rows = nullptr;  // In calibration, a row for each query to pass over.

  TORCH_KNN_PORTABLE bool has_labels() const { return row_labels.mask || query_groups; }

  // `expanded` counts the beam's first places. After a few, a nearer row seldom turns up.
  TORCH_KNN_PORTABLE bool ends_early(int64_t expanded, uint64_t first_key) const {
    return expanded >= kSettledPlaces && value_in(first_key) > usual_distance;
  }

  // Asked before each expansion. `most_expanded` is the most that `expanded` has been.
  TORCH_KNN_PORTABLE bool narrows(int64_t most_expanded, uint64_t first_key) const {
    return most_expanded < near_width && value_in(first_key) <= near_distance;
  }

  TORCH_KNN_PORTABLE bool is_absent(int64_t query_row, int32_t row) const {
    return absent_rows && absent_rows[query_row] == row;
  }

  TORCH_KNN_PORTABLE bool may_return(int64_t query_row, int32_t row) const {
    if (!row_labels.takes_part(row)) return false;
    if (!query_groups) return true;
    const int64_t group = query_groups[query_row];
    return (group >= 0 && group == row_labels.groups[row]) == same_group;
  }

  // The i-th row that the mask leaves, or -1.
  TORCH_KNN_PORTABLE int32_t unmasked_row(int64_t i) const {
    return static_cast<int32_t>(i >= rows.rows ? -1 : eligible ? eligible[i] : i);
  }

  // Whether measuring every eligible row is the way to go on, rather than a walk with this beam.
  TORCH_KNN_PORTABLE bool scans(int64_t width) const {
    if (!has_labels()) return false;
    // With fewer, k of them would not fit into the trusted part of the widest beam.
    const int64_t fewest =
        gives_up ? rows.rows * reachable_k() / (trusted_place(widest_beam) + 1) - 1 : 0;
    return width > widest_beam ||
           unmasked_row(fewest > kRowsPerPlace * width ? fewest : kRowsPerPlace * width) < 0;
  }

  TORCH_KNN_PORTABLE int64_t trusted_place(int64_t width) const {
    return static_cast<int64_t>(static_cast<float>(width) * trusted_share);
  }

  TORCH_KNN_PORTABLE int32_t next_copy(int32_t row) const {
    return next_copies[row] > row ? checked(next_copies[row]) : -1;
  }

  TORCH_KNN_PORTABLE int64_t reachable_k() const {
    return output.k < rows.rows ? output.k : rows.rows;
  }

  // The index's tensors may hold anything.
  TORCH_KNN_PORTABLE int32_t checked(int32_t row) const {
    return row >= 0 && row < rows.rows ? row : -1;
  }

  TORCH_KNN_PORTABLE Row<float> end_of_split(int32_t row) const {
    return rows[checked(row) < 0 ? 0 : row];
  }

  TORCH_KNN_PORTABLE int32_t leaf_row(int64_t tree, int64_t leaf_node, int i) const {
    const Span leaf = trees.span(trees.depth, leaf_node - trees.leaves());
    return i < leaf.size ? checked(trees.orders[tree * trees.rows + leaf.begin + i]) : -1;
  }

  // The rows of the first tree, outwards from a leaf.
  TORCH_KNN_PORTABLE int32_t outward_row(int64_t leaf_node, int64_t i) const {
    if (i >= trees.rows) return -1;
    const int64_t start = trees.span(trees.depth, leaf_node - trees.leaves()).begin;
    return checked(
        trees.orders[(start + (i % 2 == 0 ? i / 2 : trees.rows - 1 - i / 2)) % trees.rows]);
  }

  TORCH_KNN_PORTABLE void write(int64_t query_row, int64_t column, uint64_t key) const {
    output.write(query_row, column,
                 key == kNoKey<uint64_t> ? Candidate<float>::padding()
                                         : Candidate<float>{value_in(key), tag_in(key) / 2},
                 0);
  }
};

// A way down a tree, and the turn on it that was nearest to going the other way.
struct Route {
  int64_t node;
  int64_t other_node = 0;
  float least_margin = kInfinity<float>;

  TORCH_KNN_PORTABLE void turn(const Split& split, float projection) {
    const float margin = std::abs(projection - split.threshold) * split.inverse_length;
    const int64_t right = projection >= split.threshold ? 1 : 0;
    if (other_node == 0 || margin < least_margin) {
      least_margin = margin;
      other_node = 2 * node + 1 - right;
    }
    node = 2 * node + right;
  }
};

}  // namespace torch_knn::graph
