#include <ATen/ops/empty.h>

#include "ops/distance/distance.h"
#include "ops/exact/request.h"
#include "support/autograd_node.h"
#include "support/dispatch.h"
#include "support/no_cuda.h"

namespace torch_knn {
namespace {

SearchResult search_meta(const SearchRequest& request) {
  const c10::SymDimVector shape = request.check();
  const at::TensorOptions options = distance_options(request.query.rows);
  return {at::empty_symint(shape, options), at::empty_symint(shape, options.dtype(at::kLong))};
}

const auto& search_handle() {
  static const auto op = find_operator<decltype(search_operator<search_meta>)>("_knn_search");
  return op;
}

// The choice of neighbours has no derivative, and their distances have that of neighbor_distance.
SearchResult search_autograd(const at::Tensor& query, const at::Tensor& corpus, c10::SymInt k,
                             std::string_view metric, double p, const OptionalTensor& query_ptr,
                             const OptionalTensor& corpus_ptr, const OptionalTensor& query_mask,
                             const OptionalTensor& corpus_mask, const OptionalTensor& query_group,
                             const OptionalTensor& corpus_group, bool same_group, bool largest,
                             bool exclude_self, std::optional<double> radius,
                             const OptionalTensor& traced_radius) {
  SearchResult result = below_autograd([&] {
    return search_handle().call(query, corpus, std::move(k), metric, p, query_ptr, corpus_ptr,
                                query_mask, corpus_mask, query_group, corpus_group, same_group,
                                largest, exclude_self, radius, traced_radius);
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
                           parse_metric(metric, p),
                           same_group,
                           largest,
                           /*exclude_self=*/false,
                           /*radius=*/{}},
                          metric, p);
}

// torch.compile specialises on a float that reaches a private operator, but not on a tensor.
SearchResult search_within(SearchRequest request, const at::Scalar& r, std::string_view metric,
                           double p) {
  if (r.isSymbolic()) {
    static const auto as_tensor = find_operator<at::Tensor(const at::Scalar&)>("_scalar_as_tensor");
    request.traced_radius = as_tensor.call(r);
  } else {
    request.radius = r.toDouble();
  }
  return check_and_search(request, metric, p);
}

template <class Radius>
SearchResult radius_composite(const at::Tensor& query, const at::Tensor& corpus, Radius r,
                              c10::SymInt k, std::string_view metric, double p,
                              const OptionalTensor& query_ptr, const OptionalTensor& corpus_ptr,
                              const OptionalTensor& query_mask, const OptionalTensor& corpus_mask) {
  return search_within({{SearchSide::kQuery, query, query_ptr, query_mask, {}},
                        {SearchSide::kCorpus, corpus, corpus_ptr, corpus_mask, {}},
                        std::move(k),
                        parse_metric(metric, p),
                        /*same_group=*/false,
                        /*largest=*/false,
                        /*exclude_self=*/false,
                        /*radius=*/{}},
                       r, metric, p);
}

template <class Radius>
SearchResult radius_graph_composite(const at::Tensor& x, Radius r, c10::SymInt k,
                                    std::string_view metric, double p, const OptionalTensor& ptr,
                                    const OptionalTensor& mask, bool include_self) {
  const SearchSide side(SearchSide::kGraph, x, ptr, mask, {});
  return search_within({side, side, std::move(k), parse_metric(metric, p), /*same_group=*/false,
                        /*largest=*/false, !include_self, /*radius=*/{}},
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

Neighbors as_neighbors(const SearchResult& result) {
  return {std::get<0>(result), std::get<1>(result)};
}

}  // namespace

SearchResult check_and_search(const SearchRequest& request, std::string_view metric, double p) {
  request.check();
  const SearchSide& of_query = request.query;
  const SearchSide& of_corpus = request.corpus;
  const Operands operands(of_query.named_rows(), of_corpus.named_rows(), metric, p);
  return search_handle().call(
      operands.query, operands.corpus, request.k, operands.metric, p, if_given(of_query.ptr),
      if_given(of_corpus.ptr), if_given(of_query.mask), if_given(of_corpus.mask),
      if_given(of_query.group), if_given(of_corpus.group), request.same_group, request.largest,
      request.exclude_self, request.radius, request.traced_radius);
}

SearchResult search_on_device(const SearchRequest& request) {
  if (request.query.rows.is_cpu()) return search_cpu(request);
#ifdef TORCH_KNN_WITH_CUDA
  return search_cuda(request);
#else
  refuse_cuda();
#endif
}

SearchResult search_rows(const at::Tensor& query, const at::Tensor& corpus, int64_t k,
                         Metric metric, bool is_rough) {
  return search_on_device({{SearchSide::kQuery, query, {}, {}, {}},
                           {SearchSide::kCorpus, corpus, {}, {}, {}},
                           k,
                           metric,
                           /*same_group=*/false,
                           /*largest=*/false,
                           /*exclude_self=*/false,
                           /*radius=*/{},
                           is_rough,
                           /*marks_failed_queries=*/false});
}

Neighbors knn(const at::Tensor& query, const at::Tensor& corpus, c10::SymInt k,
              std::string_view metric, double p, const OptionalTensor& query_ptr,
              const OptionalTensor& corpus_ptr, const OptionalTensor& query_mask,
              const OptionalTensor& corpus_mask, const OptionalTensor& query_group,
              const OptionalTensor& corpus_group, bool same_group, bool largest) {
  static const auto op = find_operator<decltype(knn_composite)>("knn");
  return as_neighbors(op.call(query, corpus, std::move(k), metric, p, query_ptr, corpus_ptr,
                              query_mask, corpus_mask, query_group, corpus_group, same_group,
                              largest));
}

Neighbors radius(const at::Tensor& query, const at::Tensor& corpus, double r, c10::SymInt k,
                 std::string_view metric, double p, const OptionalTensor& query_ptr,
                 const OptionalTensor& corpus_ptr, const OptionalTensor& query_mask,
                 const OptionalTensor& corpus_mask) {
  static const auto op = find_operator<decltype(radius_composite<double>)>("radius");
  return as_neighbors(op.call(query, corpus, r, std::move(k), metric, p, query_ptr, corpus_ptr,
                              query_mask, corpus_mask));
}

Neighbors radius_graph(const at::Tensor& x, double r, c10::SymInt k, std::string_view metric,
                       double p, const OptionalTensor& ptr, const OptionalTensor& mask,
                       bool include_self) {
  static const auto op = find_operator<decltype(radius_graph_composite<double>)>("radius_graph");
  return as_neighbors(op.call(x, r, std::move(k), metric, p, ptr, mask, include_self));
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  // Calls try these in order. Only a Scalar can be symbolic, and only a float takes NumPy's
  // numbers.
  define_radius_searches<const at::Scalar&>(library, ".Scalar", "Scalar");
  define_radius_searches<double>(library, "", "float");
  // Only Python has symbolic numbers, and it implements this.
  define_private(library, "_scalar_as_tensor(Scalar value) -> Tensor");
  define_composite<&knn_composite>(
      library,
      "knn(Tensor query, Tensor corpus, SymInt k, str metric='euclidean', float p=2.0, "
      "Tensor? query_ptr=None, Tensor? corpus_ptr=None, Tensor? query_mask=None, "
      "Tensor? corpus_mask=None, Tensor? query_group=None, Tensor? corpus_group=None, "
      "bool same_group=False, bool largest=False) -> (Tensor, Tensor)");
  define_private(
      library,
      "_knn_search(Tensor query, Tensor corpus, SymInt k, str metric, float p, "
      "Tensor? query_ptr, Tensor? corpus_ptr, Tensor? query_mask, Tensor? corpus_mask, "
      "Tensor? query_group, Tensor? corpus_group, bool same_group, bool largest, "
      "bool exclude_self, float? radius=None, Tensor? traced_radius=None) -> (Tensor, Tensor)");
  library.impl("_knn_search", c10::DispatchKey::Meta, TORCH_FN(search_operator<search_meta>));
  library.impl("_knn_search", c10::DispatchKey::Autograd, TORCH_FN(search_autograd));
}

}  // namespace torch_knn
