#pragma once

// The exact search of an index's rows as they are stored, which is that of `knn`.

#include "ops/index/ivf/search.h"

namespace torch_knn::ivf {

// Of rows that tie for the last place, these two take those in the lowest slots.
Found search_exactly(const Request& request, int64_t k);

// Overwrites the results of these queries.
void search_exactly(const Request& request, const GatheredRows& queries, const Found& found);

// Takes those with the lowest ids, for which it must sort and copy the rows.
Found search_in_order_of_ids(const Request& request, int64_t k);

// For a corpus of `rows` rows: which of them are in the index, and not masked.
at::Tensor mask_of_present_ids(const Request& request, const GatheredRows& queries, int64_t rows);

}  // namespace torch_knn::ivf
