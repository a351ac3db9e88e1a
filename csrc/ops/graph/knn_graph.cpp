// The public graph operators.

#include <torch_knn/graphs.h>

#include "ops/exact/request.h"
#include "ops/graph/approximate.h"
#include "ops/sparse/operands.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

SearchResult knn_graph_composite(const at::Tensor& x, c10::SymInt k, std::string_view metric,
                                 double p, const OptionalTensor& ptr, const OptionalTensor& mask,
                                 const OptionalTensor& group, bool same_group, bool include_self,
                                 std::string_view method, c10::SymInt seed) {
  TORCH_CHECK(method == "exact" || method == "ivf" || method == "nndescent" || method == "auto",
              "method must be 'exact', 'ivf', 'nndescent' or 'auto', got '", method, "'");
  auto request = SearchRequest::of_graph({SearchSide::kGraph, x, ptr, mask, group}, std::move(k),
                                         /*metric=*/{}, same_group, include_self);
  if (method == "exact" ||
      (method == "auto" && (sparse::is_sparse(x) || !has_approximate_graph(metric)))) {
    return check_and_search(request, metric, p);
  }
  request.metric = parse_metric(metric, p);
  return check_and_approximate(request, metric, method, std::move(seed));
}

SearchRequest plain_request(const at::Tensor& x, c10::SymInt k, std::string_view metric) {
  return SearchRequest::of_graph({SearchSide::kGraph, x}, std::move(k), parse_metric(metric, 2));
}

SearchResult forest_graph_composite(const at::Tensor& x, c10::SymInt k, std::string_view metric,
                                    std::optional<int64_t> n_trees, int64_t leaf_size,
                                    c10::SymInt seed) {
  return check_and_approximate(plain_request(x, std::move(k), metric), metric, "forest",
                               std::move(seed), {{}, n_trees, leaf_size, {}});
}

SearchResult nn_descent_composite(const at::Tensor& x, c10::SymInt k, std::string_view metric,
                                  const OptionalTensor& init, std::optional<int64_t> n_trees,
                                  std::optional<int64_t> max_iter, double tolerance,
                                  c10::SymInt seed) {
  return check_and_approximate(plain_request(x, std::move(k), metric), metric, "nndescent",
                               std::move(seed),
                               {.init = init.value_or(at::Tensor()),
                                .n_trees = n_trees,
                                .max_iter = max_iter,
                                .tolerance = tolerance});
}

}  // namespace

Neighbors knn_graph(const at::Tensor& x, c10::SymInt k, std::string_view metric, double p,
                    const OptionalTensor& ptr, const OptionalTensor& mask,
                    const OptionalTensor& group, bool same_group, bool include_self,
                    std::string_view method, c10::SymInt seed) {
  return call_search<"knn_graph">(x, k, metric, p, ptr, mask, group, same_group, include_self,
                                  method, seed);
}

Neighbors forest_graph(const at::Tensor& x, c10::SymInt k, std::string_view metric,
                       std::optional<int64_t> n_trees, int64_t leaf_size, c10::SymInt seed) {
  return call_search<"forest_graph">(x, k, metric, n_trees, leaf_size, seed);
}

Neighbors nn_descent(const at::Tensor& x, c10::SymInt k, std::string_view metric,
                     const OptionalTensor& init, std::optional<int64_t> n_trees,
                     std::optional<int64_t> max_iter, double tolerance, c10::SymInt seed) {
  return call_search<"nn_descent">(x, k, metric, init, n_trees, max_iter, tolerance, seed);
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&forest_graph_composite>(
      library,
      "forest_graph(Tensor x, SymInt k, str metric='euclidean', int? n_trees=None, "
      "int leaf_size=64, SymInt seed=0) -> (Tensor, Tensor)");
  define_composite<&nn_descent_composite>(
      library,
      "nn_descent(Tensor x, SymInt k, str metric='euclidean', Tensor? init=None, "
      "int? n_trees=None, int? max_iter=None, float tolerance=0.001, SymInt seed=0) "
      "-> (Tensor, Tensor)");
  define_composite<&knn_graph_composite>(
      library,
      "knn_graph(Tensor x, SymInt k, str metric='euclidean', float p=2.0, Tensor? ptr=None, "
      "Tensor? mask=None, Tensor? group=None, bool same_group=False, bool include_self=False, "
      "str method='exact', SymInt seed=0) -> (Tensor, Tensor)");
}

}  // namespace torch_knn
