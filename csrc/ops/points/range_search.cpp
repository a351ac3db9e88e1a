// The operators of range_search, and its derivative.

#include "ops/distance/distance.h"
#include "ops/points/ranges.h"
#include "support/autograd_node.h"
#include "support/traced_float.h"

namespace torch_knn {
namespace {

using RangeTensors = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

SearchRequest checked_request(SearchSide query, SearchSide corpus, double r) {
  for (const SearchSide* side : {&query, &corpus}) {
    check_dense(side->named_rows());
    TORCH_CHECK(side->rows.dim() == 2, side->names.rows, " must have shape [rows, columns], got ",
                side->rows.sym_sizes(), ". Join the items of a batch, and pass their offsets as ",
                side->names.ptr, ".");
  }
  SearchRequest request = {
      .query = std::move(query), .corpus = std::move(corpus), .k = kLargest<int32_t>, .radius = r};
  request.check();
  return request;
}

RangeTensors ranges_host(bool /*is_meta*/, const at::Tensor& query, const at::Tensor& corpus,
                         std::string_view metric, double p, double r,
                         const OptionalTensor& traced_r, const OptionalTensor& query_ptr,
                         const OptionalTensor& corpus_ptr, const OptionalTensor& query_mask,
                         const OptionalTensor& corpus_mask) {
  SearchRequest request = checked_request({SearchSide::kQuery, query, query_ptr, query_mask},
                                          {SearchSide::kCorpus, corpus, corpus_ptr, corpus_mask},
                                          TracedFloat(r, traced_r).value(false));
  request.metric = check_operands({"query", query}, {"corpus", corpus}, metric, p);
  const Ranges found = find_ranges(request, RangeOrder::ByDistance);
  return {found.offsets, found.distances, found.indices};
}

// Measures the entries again, as rows of a padded table, so that they get the derivative of
// neighbor_distance. A table row serves one query, which is copied for it.
at::Tensor differentiable_distances(const at::Tensor& query, const at::Tensor& corpus,
                                    const at::Tensor& offsets, const at::Tensor& indices,
                                    std::string_view metric, double p) {
  // Longer table rows keep the copies of wide queries to a few values for each entry.
  const c10::SymInt columns = query.sym_size(1) / 8 + 32;
  const c10::SymInt n = query.sym_size(0);
  const c10::SymInt size = indices.sym_size(0);
  // One spare row for each query numbers the rows without a sum.
  const c10::SymInt rows = size / columns + n;
  const at::Tensor first_rows =
      offsets.floor_divide(columns) + at::arange(n + 1, offsets.options());
  const at::Tensor places =
      (first_rows * columns - offsets).index_select(0, queries_of_entries(offsets, size)) +
      at::arange(size, offsets.options());
  const at::Tensor table = at::full_symint({rows * columns}, -1, indices.options())
                               .scatter(0, places, indices)
                               .view_symint({rows, columns});
  // In the working dtype, so that the sum over a query's rows keeps its digits.
  const at::Tensor copies = gather_neighbors(query.to(distance_options(query).dtype()),
                                             queries_of_entries(first_rows, rows).unsqueeze(1))
                                .squeeze(1);
  return call_pair_distance(copies, corpus, table, metric, p).flatten().index_select(0, places);
}

template <class... Rest>
RangeTensors ranges_autograd(const at::Tensor& query, const at::Tensor& corpus,
                             std::string_view metric, double p, Rest... rest) {
  RangeTensors found = below_autograd([&] {
    return call_operator<"_range_search", RangeTensors>(query, corpus, metric, p, rest...);
  });
  auto& [offsets, distances, indices] = found;
  if (is_differentiated({query, corpus})) {
    distances = differentiable_distances(query, corpus, offsets, indices, metric, p);
  }
  return found;
}

template <class Radius>
RangeTensors ranges_composite(const at::Tensor& query, const at::Tensor& corpus, Radius r,
                              std::string_view metric, double p, const OptionalTensor& query_ptr,
                              const OptionalTensor& corpus_ptr, const OptionalTensor& query_mask,
                              const OptionalTensor& corpus_mask) {
  const TracedFloat radius(r);
  checked_request({SearchSide::kQuery, query, query_ptr, query_mask},
                  {SearchSide::kCorpus, corpus, corpus_ptr, corpus_mask}, radius.given);
  const Operands operands({"query", query}, {"corpus", corpus}, metric, p);
  return call_operator<"_range_search", RangeTensors>(
      operands.query, operands.corpus, operands.metric, p, radius.given, radius.traced, query_ptr,
      corpus_ptr, query_mask, corpus_mask);
}

template <class Radius>
void define_range_search(torch::Library& library, const std::string& overload,
                         const std::string& type) {
  define_composite<&ranges_composite<Radius>>(
      library, "range_search" + overload + "(Tensor query, Tensor corpus, " + type +
                   " r, str metric='euclidean', float p=2.0, Tensor? query_ptr=None, "
                   "Tensor? corpus_ptr=None, Tensor? query_mask=None, Tensor? corpus_mask=None) "
                   "-> (Tensor, Tensor, Tensor)");
}

}  // namespace

Ranges range_search(const at::Tensor& query, const at::Tensor& corpus, double r,
                    std::string_view metric, double p, const OptionalTensor& query_ptr,
                    const OptionalTensor& corpus_ptr, const OptionalTensor& query_mask,
                    const OptionalTensor& corpus_mask) {
  return std::make_from_tuple<Ranges>(call_operator<"range_search", RangeTensors>(
      query, corpus, r, metric, p, query_ptr, corpus_ptr, query_mask, corpus_mask));
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_range_search<const at::Scalar&>(library, ".Scalar", "Scalar");
  define_range_search<double>(library, "", "float");
  define_dynamic<&ranges_host, KernelLike<&ranges_host>{&ranges_autograd}>(
      library,
      "_range_search(Tensor query, Tensor corpus, str metric, float p, float r, Tensor? traced_r, "
      "Tensor? query_ptr, Tensor? corpus_ptr, Tensor? query_mask, Tensor? corpus_mask) -> "
      "(Tensor, Tensor, Tensor)");
}

}  // namespace torch_knn
