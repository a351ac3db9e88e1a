#pragma once

// From rows to what an index stores of them.

#include "ops/ivf/index.h"

namespace torch_knn::ivf {

// Rows on their way into slots.
struct Entries {
  at::Tensor lists;
  at::Tensor ids;
  at::Tensor codes;
  at::Tensor factor_bits;
};

// Checks an argument of ids that are at least `least`, and returns it as flat int64.
at::Tensor checked_ids(const at::Tensor& ids, int64_t least, Named reference);

// The ids of new rows: the given ones, checked, or a run from `first`. Raises `next_id` past them.
at::Tensor ids_for(const at::Tensor& rows, const OptionalTensor& ids, int64_t first,
                   int64_t& next_id);

at::Tensor nearest_lists(Kind kind, const at::Tensor& rows, const at::Tensor& centroids);

// [pq_dim, rows, widest part]: how the rows differ from their centroids, part by part.
at::Tensor residual_parts(Kind kind, const at::Tensor& rows, const at::Tensor& centroids,
                          int64_t pq_dim);

Entries encode(const Index& index, const at::Tensor& rows, const at::Tensor& ids);

}  // namespace torch_knn::ivf
