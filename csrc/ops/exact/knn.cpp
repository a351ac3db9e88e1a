#include "ops/distance/distance.h"
#include "ops/exact/prepared.h"
#include "ops/sparse/operands.h"
#include "support/autograd_node.h"
#include "support/dispatch.h"
#include "support/traced_float.h"

namespace torch_knn {
namespace {

SearchResult search_host(bool is_meta, const at::Tensor& query, const at::Tensor& corpus,
                         c10::SymInt k, std::string_view metric, double p,
                         const OptionalTensor& query_ptr, const OptionalTensor& corpus_ptr,
                         const OptionalTensor& query_mask, const OptionalTensor& corpus_mask,
                         const OptionalTensor& query_group, const OptionalTensor& corpus_group,
                         bool same_group, bool largest, bool exclude_self,
                         std::optional<double> radius, const OptionalTensor& traced_radius) {
  if (traced_radius) radius = TracedFloat(0, traced_radius).value(is_meta);
  const SearchRequest request = {
      {SearchSide::kQuery, query, query_ptr, query_mask, query_group},
      {SearchSide::kCorpus, corpus, corpus_ptr, corpus_mask, corpus_group},
      std::move(k),
      check_operands({"query", query}, {"corpus", corpus}, metric, p),
      same_group,
      largest,
      exclude_self,
      radius};
  return is_meta ? request.empty_results() : search_on_device(request);
}

// The choice of neighbours has no derivative, and their distances have that of neighbor_distance.
template <class... Rest>
SearchResult search_autograd(const at::Tensor& query, const at::Tensor& corpus, c10::SymInt k,
                             std::string_view metric, double p, Rest... rest) {
  SearchResult result = below_autograd([&] {
    return call_operator<"_knn_search", TensorPair>(query, corpus, k, metric, p, rest...);
  });
  attach_distance_derivative(query, corpus, std::get<1>(result), std::get<0>(result), metric, p);
  return result;
}

SearchResult knn_composite(const at::Tensor& query, const at::Tensor& corpus, c10::SymInt k,
                           std::string_view metric, double p, const OptionalTensor& query_ptr,
                           const OptionalTensor& corpus_ptr, const OptionalTensor& query_mask,
                           const OptionalTensor& corpus_mask, const OptionalTensor& query_group,
                           const OptionalTensor& corpus_group, bool same_group, bool largest) {
  return check_and_search({{SearchSide::kQuery, query, query_ptr, query_mask, query_group},
                           {SearchSide::kCorpus, corpus, corpus_ptr, corpus_mask, corpus_group},
                           std::move(k),
                           /*metric=*/{},
                           same_group,
                           largest},
                          metric, p);
}

SearchResult search_within(SearchRequest request, const at::Scalar& r, std::string_view metric,
                           double p) {
  const TracedFloat radius(r);
  request.traced_radius = radius.traced;
  if (!radius.traced) request.radius = radius.given;
  return check_and_search(request, metric, p);
}

template <class Radius>
SearchResult radius_composite(const at::Tensor& query, const at::Tensor& corpus, Radius r,
                              c10::SymInt k, std::string_view metric, double p,
                              const OptionalTensor& query_ptr, const OptionalTensor& corpus_ptr,
                              const OptionalTensor& query_mask, const OptionalTensor& corpus_mask) {
  return search_within({{SearchSide::kQuery, query, query_ptr, query_mask},
                        {SearchSide::kCorpus, corpus, corpus_ptr, corpus_mask},
                        std::move(k)},
                       r, metric, p);
}

template <class Radius>
SearchResult radius_graph_composite(const at::Tensor& x, Radius r, c10::SymInt k,
                                    std::string_view metric, double p, const OptionalTensor& ptr,
                                    const OptionalTensor& mask, bool include_self) {
  const SearchSide side(SearchSide::kGraph, x, ptr, mask);
  return search_within(SearchRequest::of_graph(side, std::move(k), /*metric=*/{},
                                               /*same_group=*/false, include_self),
                       r, metric, p);
}

template <class Radius>
void define_radius_searches(torch::Library& library, const std::string& overload,
                            const std::string& type) {
  define_composite<&radius_composite<Radius>>(
      library, "radius" + overload + "(Tensor query, Tensor corpus, " + type +
                   " r, SymInt k, str metric='euclidean', float p=2.0, "
                   "Tensor? query_ptr=None, Tensor? corpus_ptr=None, Tensor? query_mask=None, "
                   "Tensor? corpus_mask=None) -> (Tensor, Tensor)");
  define_composite<&radius_graph_composite<Radius>>(
      library,
      "radius_graph" + overload + "(Tensor x, " + type +
          " r, SymInt k, str metric='euclidean', float p=2.0, "
          "Tensor? ptr=None, Tensor? mask=None, bool include_self=False) -> (Tensor, Tensor)");
}

}  // namespace

SearchResult check_and_search(const SearchRequest& request, std::string_view metric, double p) {
  const SearchSide& of_query = request.query;
  const SearchSide& of_corpus = request.corpus;
  if (sparse::is_sparse(of_query.rows) || sparse::is_sparse(of_corpus.rows)) {
    return search_sparse_rows(request, metric, p);
  }
  request.check();
  const Operands operands(of_query.named_rows(), of_corpus.named_rows(), metric, p);
  return call_operator<"_knn_search", TensorPair>(
      operands.query, operands.corpus, request.k, operands.metric, p, if_given(of_query.ptr),
      if_given(of_corpus.ptr), if_given(of_query.mask), if_given(of_corpus.mask),
      if_given(of_query.group), if_given(of_corpus.group), request.same_group, request.largest,
      request.exclude_self, request.radius, request.traced_radius);
}

SearchResult search_on_device(const SearchRequest& request) {
  PreparedSearch prepared(request);
  if (prepared.has_work() && request.query.rows.is_cpu()) {
    search_on_cpu(prepared);
  } else if (prepared.has_work()) {
    on_cuda([&](auto device) { search_on_cuda(prepared, device); });
  }
  return prepared.finish();
}

SearchResult search_rows(const at::Tensor& query, const at::Tensor& corpus, int64_t k,
                         Metric metric, bool is_rough) {
  return search_on_device({.query = {SearchSide::kQuery, query},
                           .corpus = {SearchSide::kCorpus, corpus},
                           .k = k,
                           .metric = metric,
                           .is_rough = is_rough,
                           .marks_failed_queries = false});
}

Neighbors knn(const at::Tensor& query, const at::Tensor& corpus, c10::SymInt k,
              std::string_view metric, double p, const OptionalTensor& query_ptr,
              const OptionalTensor& corpus_ptr, const OptionalTensor& query_mask,
              const OptionalTensor& corpus_mask, const OptionalTensor& query_group,
              const OptionalTensor& corpus_group, bool same_group, bool largest) {
  return call_search<"knn">(query, corpus, k, metric, p, query_ptr, corpus_ptr, query_mask,
                            corpus_mask, query_group, corpus_group, same_group, largest);
}

Neighbors radius(const at::Tensor& query, const at::Tensor& corpus, double r, c10::SymInt k,
                 std::string_view metric, double p, const OptionalTensor& query_ptr,
                 const OptionalTensor& corpus_ptr, const OptionalTensor& query_mask,
                 const OptionalTensor& corpus_mask) {
  return call_search<"radius">(query, corpus, r, k, metric, p, query_ptr, corpus_ptr, query_mask,
                               corpus_mask);
}

Neighbors radius_graph(const at::Tensor& x, double r, c10::SymInt k, std::string_view metric,
                       double p, const OptionalTensor& ptr, const OptionalTensor& mask,
                       bool include_self) {
  return call_search<"radius_graph">(x, r, k, metric, p, ptr, mask, include_self);
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  // Calls try these in order. Only a Scalar can be symbolic, and only a float takes NumPy's
  // numbers.
  define_radius_searches<const at::Scalar&>(library, ".Scalar", "Scalar");
  define_radius_searches<double>(library, "", "float");
  define_composite<&knn_composite>(
      library,
      "knn(Tensor query, Tensor corpus, SymInt k, str metric='euclidean', float p=2.0, "
      "Tensor? query_ptr=None, Tensor? corpus_ptr=None, Tensor? query_mask=None, "
      "Tensor? corpus_mask=None, Tensor? query_group=None, Tensor? corpus_group=None, "
      "bool same_group=False, bool largest=False) -> (Tensor, Tensor)");
  define_operator<&search_host, KernelLike<&search_host>{&search_autograd}>(
      library,
      "_knn_search(Tensor query, Tensor corpus, SymInt k, str metric, float p, "
      "Tensor? query_ptr, Tensor? corpus_ptr, Tensor? query_mask, Tensor? corpus_mask, "
      "Tensor? query_group, Tensor? corpus_group, bool same_group, bool largest, "
      "bool exclude_self, float? radius=None, Tensor? traced_radius=None) -> (Tensor, Tensor)");
}

}  // namespace torch_knn
