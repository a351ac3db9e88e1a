#pragma once

// A graph index's tensors. Their order and meaning are a stored format, which docs/methods/index.md
// describes.

#include <array>

#include "kernels/common/metric.h"
#include "ops/graph/forest.h"
#include "ops/index/recall.h"
#include "ops/index/tensors.h"
#include "support/aten.h"

namespace torch_knn::graph {

inline constexpr auto kParts = std::to_array<IndexPart>({
    {"header", at::kLong, 1},
    {"row_bits", at::kInt, 2},
    {"inverse_norm_bits", at::kInt, 1},
    {"next_copies", at::kInt, 1},
    {"edges", at::kInt, 2},
    {"tree_orders", at::kInt, 2},
    {"tree_splits", at::kInt, 3},
});

// A query's length says nothing about its answer under these.
inline bool routes_by_angle(Metric metric) {
  return metric == Metric::Cosine || metric == Metric::InnerProduct;
}

struct Header {
  int64_t format = kIndexFormat;
  int64_t metric = 0;
  // Format 1 ends here.
  double recall = kDefaultRecall;
  std::array<int64_t, 3> shape = {};  // Rows, distinct rows and degree.
  // The calibration. BeamSearch explains the distances and widths.
  double usual_distance = kInfinity<double>;
  double near_distance = -kInfinity<double>;
  double near_share = 0;  // Of the rows, as queries.
  RecallTable beam_width = {};
  RecallTable near_width = {};
};

struct Index {
  Metric metric;
  at::Tensor header;
  at::Tensor row_bits;           // [rows, width]
  at::Tensor inverse_norm_bits;  // [rows] if it routes by angle, and otherwise empty.
  at::Tensor next_copies;        // [rows]
  at::Tensor edges;              // [rows, degree]
  Forest forest;

  // Checks the dtypes and shapes. Sizes may be symbolic.
  static Index from(at::TensorList tensors, std::string_view metric);

  std::vector<at::Tensor> tensors() const {
    return {header, row_bits, inverse_norm_bits, next_copies, edges, forest.orders, forest.splits};
  }

  Named named() const { return {"the index", row_bits}; }

  // The rest of what kernels rely on, for real tensors.
  void check_layout() const;

  // Waits for the device only if this header is new to the host.
  Header read_header() const;

  // The last step of making an index, after which any stream may read it.
  Index with_header(Header fields) const;

  int64_t size() const { return row_bits.size(0); }

  std::array<int64_t, 3> shape() const { return {size(), forest.orders.size(1), edges.size(1)}; }

  at::Tensor rows() const { return row_bits.view(at::kFloat); }
};

// The index with this header, whose calibration is measured here.
Index calibrated(const Index& index, Header header);

// The same index in the current format. One of format 1 is calibrated, which waits for the device
// the first time.
Index upgraded(const Index& index);

// int32 [rows, degree], or fewer columns if there are too few of the distinct float32 rows.
at::Tensor choose_edges(const at::Tensor& rows, int64_t degree, Metric metric, int64_t seed);

}  // namespace torch_knn::graph
