#pragma once

#include "kernels/common/problem.h"
#include "kernels/common/select/value_rows.h"

namespace torch_knn {

// The first output.k of each of `rows` rows.
template <class T>
void select_on_cuda(const ValueRows<T>& values, int64_t rows, const Output<T>& output);

// Selects as it measures, for a dense batch and k up to a warpful. Each query reads the corpus.
template <class T>
void stream_on_cuda(const Search<T>& search);

}  // namespace torch_knn
