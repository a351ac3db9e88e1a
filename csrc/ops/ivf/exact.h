#pragma once

// The exact search of an index's rows as they are stored, which is that of `knn`.

#include "ops/ivf/search.h"

namespace torch_knn::ivf {

Found search_exactly(const Request& request, int64_t k);

// Overwrites the results of these queries.
void search_exactly(const Request& request, const GatheredRows& queries, const Found& found);

// For a corpus of `rows` rows: which of them are in the index, and not masked.
at::Tensor mask_of_present_ids(const Request& request, const GatheredRows& queries, int64_t rows);

}  // namespace torch_knn::ivf
