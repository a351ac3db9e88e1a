// The public graph operators.

#include <torch_knn/graphs.h>

#include "ops/exact/request.h"
#include "ops/graph/approximate.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

SearchResult knn_graph_composite(const at::Tensor& x, c10::SymInt k, std::string_view metric,
                                 double p, const OptionalTensor& ptr, const OptionalTensor& mask,
                                 const OptionalTensor& group, bool same_group, bool include_self,
                                 std::string_view method, c10::SymInt seed) {
  TORCH_CHECK(method == "exact" || method == "ivf" || method == "nndescent" || method == "auto",
              "method must be 'exact', 'ivf', 'nndescent' or 'auto', got '", method, "'");
  const SearchSide side(SearchSide::kGraph, x, ptr, mask, group);
  const SearchRequest request = {side,          side,
                                 std::move(k),  parse_metric(metric, p),
                                 same_group,    /*largest=*/false,
                                 !include_self, /*radius=*/{}};
  if (method == "exact" || (method == "auto" && !has_approximate_graph(metric))) {
    return check_and_search(request, metric, p);
  }
  return check_and_approximate(request, metric, method, std::move(seed));
}

SearchRequest plain_request(const at::Tensor& x, c10::SymInt k, std::string_view metric) {
  const SearchSide side(SearchSide::kGraph, x, {}, {}, {});
  return {side,
          side,
          std::move(k),
          parse_metric(metric, 2),
          /*same_group=*/false,
          /*largest=*/false,
          /*exclude_self=*/true,
          /*radius=*/{}};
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
  static const auto op = find_operator<decltype(knn_graph_composite)>("knn_graph");
  auto [distances, indices] = op.call(x, std::move(k), metric, p, ptr, mask, group, same_group,
                                      include_self, method, std::move(seed));
  return {std::move(distances), std::move(indices)};
}

Neighbors forest_graph(const at::Tensor& x, c10::SymInt k, std::string_view metric,
                       std::optional<int64_t> n_trees, int64_t leaf_size, c10::SymInt seed) {
  static const auto op = find_operator<decltype(forest_graph_composite)>("forest_graph");
  auto [distances, indices] = op.call(x, std::move(k), metric, n_trees, leaf_size, std::move(seed));
  return {std::move(distances), std::move(indices)};
}

Neighbors nn_descent(const at::Tensor& x, c10::SymInt k, std::string_view metric,
                     const OptionalTensor& init, std::optional<int64_t> n_trees,
                     std::optional<int64_t> max_iter, double tolerance, c10::SymInt seed) {
  static const auto op = find_operator<decltype(nn_descent_composite)>("nn_descent");
  auto [distances, indices] =
      op.call(x, std::move(k), metric, init, n_trees, max_iter, tolerance, std::move(seed));
  return {std::move(distances), std::move(indices)};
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
