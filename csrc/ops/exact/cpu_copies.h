#pragma once

#include "kernels/common/problem.h"
#include "support/aten.h"

namespace torch_knn {

// The corpus's mask, without most of the rows that are late copies of another. It is undefined if
// such rows are too few to slow the search down.
template <class T>
at::Tensor mask_without_copies(const Search<T>& search);

}  // namespace torch_knn
