#pragma once

// Two sets of rows on their way to the kernels of a metric.

#include "support/checks.h"

namespace torch_knn {

// What a public operator passes to a private one: rows of the working dtype, or of a narrow one
// that kernels read as float32. One tensor given twice is converted once.
struct Operands {
  at::Tensor query;
  at::Tensor corpus;
  std::string_view metric;

  // The rows' shapes must have been checked.
  Operands(Named given_query, Named given_corpus, std::string_view given_metric, double p);
};

// Private operators are reachable through torch.ops, so they do not trust their callers to convert.
Metric check_operands(Named query, Named corpus, std::string_view metric, double p);
void check_read_alike(Named query, Named corpus);

at::TensorOptions distance_options(const at::Tensor& operand);

// An operand as kernels read it: contiguous, and with bits packed.
struct KernelRows {
  at::Tensor values;
  at::Tensor norms;  // What Row holds beside the values; undefined until it is needed.

  KernelRows() = default;
  KernelRows(const at::Tensor& operand, Metric metric);
};

// One over the norm of each row of a contiguous tensor, as the distance function defines it.
at::Tensor inverse_norms_of(const at::Tensor& rows);

// One tensor on both sides is read once.
void add_inverse_norms(KernelRows& query, KernelRows& corpus);

}  // namespace torch_knn
