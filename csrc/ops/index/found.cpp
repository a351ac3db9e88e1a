#include "ops/index/found.h"

#include "kernels/common/exact/failed_queries.h"
#include "support/batch_layout.h"
#include "support/parallel_for.h"

namespace torch_knn {

IndexQueries IndexQueries::flattened(const at::Tensor& query, const IndexLabels& labels) {
  IndexQueries flat = {.rows = query.contiguous().flatten(0, -2), .same_group = labels.same_group};
  if (labels.mask) flat.id_mask = labels.mask->contiguous();
  if (labels.query_group && labels.corpus_group) {
    const SearchSide side(SearchSide::kQuery, query);
    flat.query_group = side.for_each_row(*labels.query_group, at::kLong).view(-1);
    flat.id_group = labels.corpus_group->to(at::kLong).contiguous();
  }
  return flat;
}

IndexQueries IndexQueries::subset(const at::Tensor& numbers) const {
  IndexQueries some = *this;
  some.rows = rows.index_select(0, numbers);
  if (query_group.defined()) some.query_group = query_group.index_select(0, numbers);
  return some;
}

SubsetSearch IndexQueries::against(const at::Tensor& corpus, Metric metric,
                                   int64_t first_id) const {
  const auto cut = [&](const at::Tensor& labels) {
    return labels.defined() ? labels.slice(0, first_id, first_id + corpus.size(0)) : labels;
  };
  return {rows, corpus, {}, cut(id_mask), query_group, cut(id_group), same_group, metric};
}

Found Found::allocate(const IndexQueries& queries, int64_t k) {
  const at::TensorOptions integers = queries.rows.options().dtype(at::kLong);
  return {at::empty({queries.size(), k}, queries.rows.options()),
          at::empty({queries.size(), k}, integers), at::empty({queries.size(), k}, integers)};
}

Found Found::nothing(const IndexQueries& queries, int64_t k) {
  Found found = allocate(queries, k);
  if (found.ids.numel() == 0) return found;
  found.distances.fill_(kInfinity<double>);
  found.ids.fill_(-1);
  found.places.fill_(-1);
  found.mark_failed(queries);
  return found;
}

IndexResults Found::results() const {
  return {distances.mutable_data_ptr<float>(), ids.mutable_data_ptr<int64_t>(),
          places.mutable_data_ptr<int64_t>(), ids.size(1)};
}

void Found::merge(const SearchResult& later, int64_t offset, const GatheredRows& queries) const {
  parallel_for(ids, ids.size(0), 8 * ids.size(1),
               MergeRun{queries.list(), std::get<0>(later).const_data_ptr<float>(),
                        std::get<1>(later).const_data_ptr<int64_t>(), offset, results()});
}

Found Found::shaped_like(const at::Tensor& query) const {
  if (query.dim() == 2) return *this;
  at::DimVector shape(query.sizes());
  shape.back() = ids.size(1);
  return {distances.view(shape), ids.view(shape), places.view(shape)};
}

void Found::mark_failed(const IndexQueries& queries) const {
  const Items one_item = {{1, queries.size(), nullptr}, {1, 0, nullptr}, nullptr, nullptr};
  const IndexResults own = results();
  parallel_for(ids, queries.size(), 8,
               MarkFailedQueries<float>{rows_view<float>(queries.rows),
                                        {},
                                        one_item,
                                        /*given=*/{},
                                        own.distances,
                                        own.ids,
                                        own.k});
}

GatheredRows Found::unfinished(const IndexQueries& queries) const {
  GatheredRows listed(ids, queries.size());
  parallel_for(ids, queries.size(), 8,
               ListUnfinished{rows_view<float>(queries.rows), results(), listed.list()});
  return listed;
}

}  // namespace torch_knn
