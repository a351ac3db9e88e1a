#pragma once

#include <vector>

#include "kernels/common/problem.h"

namespace torch_knn {

// The CPU's filter centres each block of queries, which serves a tight cluster only if the block
// holds no other. This gives an order of one item's queries in which such clusters lie together. It
// is empty if there are none.
template <class T>
std::vector<int64_t> order_of_tight_clusters(const Search<T>& search);

}  // namespace torch_knn
