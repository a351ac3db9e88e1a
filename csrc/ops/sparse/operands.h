#pragma once

#include "kernels/common/sparse/rows.h"
#include "support/checks.h"

namespace torch_knn::sparse {

// Checked CSR rows, each with distinct columns in ascending order.
struct Csr {
  at::Tensor offsets;
  at::Tensor columns;
  at::Tensor values;  // In float64. Autograd follows them back to the given tensor.
};

// Rows as kernels read them.
struct PreparedRows {
  Csr given;
  at::Tensor values;
  at::Tensor sizes;
  at::Tensor scales;

  PreparedRows(Csr rows, Kind metric);

  Rows view() const;
};

// Two sparse inputs, in any of PyTorch's sparse layouts. Checking them waits for the device.
struct Operands {
  Kind metric;
  at::TensorOptions distance_options;
  PreparedRows query;
  PreparedRows corpus;

  Operands(Named given_query, Named given_corpus, std::string_view metric_name, double p);

  template <class T>
  Measure<T> measure() const {
    return {metric, query.view(), corpus.view()};
  }
};

inline bool is_sparse(const at::Tensor& rows) {
  return rows.defined() && !rows.is_nested() && rows.layout() != at::kStrided;
}

}  // namespace torch_knn::sparse
