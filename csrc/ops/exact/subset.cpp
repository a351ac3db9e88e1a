#include "ops/exact/subset.h"

namespace torch_knn {

SearchResult SubsetSearch::of_all(int64_t k) const {
  return search_on_device(
      {.query = {SearchSide::kQuery, query, {}, {}, if_given(query_group)},
       .corpus = {SearchSide::kCorpus, rows, {}, if_given(row_mask), if_given(row_group)},
       .k = k,
       .metric = metric,
       .same_group = same_group,
       .marks_failed_queries = false});
}

void SubsetSearch::of_some(const GatheredRows& queries, const SearchResult& results) const {
  if (!query.is_cpu()) return on_cuda([&](auto device) { run_on_cuda(queries, results, device); });
  if (queries.is_known_empty()) return;
  const at::Tensor numbers = queries.read();
  SubsetSearch part = *this;
  part.query = query.index_select(0, numbers);
  if (query_group.defined()) part.query_group = query_group.index_select(0, numbers);
  const auto& [distances, indices] = results;
  const SearchResult found = part.of_all(indices.size(1));
  distances.index_copy_(0, numbers, std::get<0>(found));
  indices.index_copy_(0, numbers, std::get<1>(found));
}

}  // namespace torch_knn
