#pragma once

#include <ATen/core/Tensor.h>

namespace torch_knn {

// _select_rows: index_select of a table's rows, as an operator that a compiler cannot see into. It
// would otherwise save the table and select again in backward, after a memory bank has moved on.
// Rows out of range are clamped.
at::Tensor call_select_rows(const at::Tensor& table, const at::Tensor& rows);

}  // namespace torch_knn
