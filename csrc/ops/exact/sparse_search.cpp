// A search request whose rows are sparse.

#include "ops/exact/request.h"
#include "ops/sparse/sparse.h"
#include "support/batch_layout.h"

namespace torch_knn {

SearchResult search_sparse_rows(SearchRequest request, std::string_view metric, double p) {
  const sparse::Operands operands(request.query.named_rows(), request.corpus.named_rows(), metric,
                                  p);
  std::array<at::Tensor, 2> masks;
  std::array<at::Tensor, 2> groups;
  for (const int i : {0, 1}) {
    SearchSide& side = i == 0 ? request.query : request.corpus;
    TORCH_CHECK(!side.ptr.defined(), side.names.ptr,
                " must be None for sparse rows, got offsets. Use groups with same_group instead.");
    // The remaining checks need only a dense tensor with as many rows.
    side.rows = at::empty({side.rows.size(0), 0}, operands.distance_options);
  }
  request.check();
  const auto labels_of = [&](const SearchSide& side, int i) {
    masks[i] = side.for_each_row(side.mask, at::kBool);
    groups[i] = side.for_each_row(side.group, at::kLong);
    return Labels{data_or_null<bool>(masks[i]), data_or_null<int64_t>(groups[i])};
  };
  at::Tensor indices =
      sparse::choose_neighbors(operands, request.k.expect_int(), request.largest,
                               {labels_of(request.query, 0), labels_of(request.corpus, 1),
                                request.same_group, request.exclude_self});
  const at::Tensor distances = sparse::pair_distances(operands, indices);
  if (request.radius) indices = indices.masked_fill(distances.gt(*request.radius), -1);
  // A query that is not finite keeps its NaN, unless it is masked.
  at::Tensor has_failed = distances.isnan();
  if (masks[0].defined()) has_failed = has_failed & masks[0].unsqueeze(1);
  return {distances.masked_fill(indices.lt(0) & ~has_failed,
                                request.largest ? -kInfinity<double> : kInfinity<double>),
          indices};
}

}  // namespace torch_knn
