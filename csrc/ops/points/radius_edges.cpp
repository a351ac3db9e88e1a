// torch_cluster's radius searches, which give edges and take a strict bound on the square.

#include <atomic>

#include "ops/points/ranges.h"
#include "support/dispatch.h"
#include "support/progress.h"

namespace torch_knn {
namespace {

// The offsets are those of each query's edges, before they are cut.
void warn_once_of_cuts(const at::Tensor& offsets, int64_t limit) {
  static std::atomic<bool> has_warned = false;
  if (has_warned && !c10::WarningUtils::get_warnAlways()) return;
  if (!offsets.diff().gt(limit).any().item<bool>()) return;
  has_warned = true;
  warn(c10::str("A radius graph lost edges: some points have more than max_num_neighbors (", limit,
                ") others within r, and keep only the nearest. Raise it to keep all. A large value "
                "costs only the edges that are found."));
}

at::Tensor radius_edges_host(bool /*is_meta*/, const at::Tensor& query, const at::Tensor& corpus,
                             const at::Tensor& bound, c10::SymInt given_limit,
                             const OptionalTensor& query_ptr, const OptionalTensor& corpus_ptr,
                             bool skips_same_index, bool keeps_nearest) {
  const int64_t limit = std::min<int64_t>(given_limit.expect_int(), kLargest<int32_t>);
  TORCH_CHECK(limit >= 0, "max_num_neighbors must be at least 0, got ", limit);
  // One row more than the limit shows that it cut some.
  const SearchRequest request = {
      .query = {SearchSide::kQuery, query, query_ptr},
      .corpus = {SearchSide::kCorpus, corpus, corpus_ptr},
      .k = limit + (skips_same_index ? 1 : 0) + (keeps_nearest ? 1 : 0),
      .metric = check_operands({"query", query}, {"corpus", corpus}, "sqeuclidean", 2),
      .radius = just_below(bound.item<double>(), query),
      .marks_failed_queries = false};
  TORCH_CHECK(request.check().size() == 2, "query and corpus must have no batch dimensions");
  const Ranges found =
      find_ranges(request, keeps_nearest ? RangeOrder::ByDistance : RangeOrder::ByIndex);
  const at::Tensor queries = queries_of_entries(found.offsets, found.indices.numel());
  at::Tensor edges = at::stack({queries, found.indices});
  if (!skips_same_index && !keeps_nearest) return edges;

  const at::Tensor is_edge =
      found.indices.ne(skips_same_index ? queries : queries.new_full({}, -1));
  const at::Tensor before = at::constant_pad_nd(is_edge.cumsum(0), {1, 0});
  const at::Tensor before_query = before.index_select(0, found.offsets);
  const at::Tensor ranks = before.slice(0, 0, -1) - before_query.index_select(0, queries);
  if (keeps_nearest) warn_once_of_cuts(before_query, limit);
  return edges.index_select(1, (is_edge & ranks.lt(limit)).nonzero().squeeze(1));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_dynamic<&radius_edges_host>(
      library,
      "_radius_edges(Tensor query, Tensor corpus, Tensor bound, SymInt limit, Tensor? query_ptr, "
      "Tensor? corpus_ptr, bool skips_same_index, bool keeps_nearest) -> Tensor");
}

}  // namespace torch_knn
