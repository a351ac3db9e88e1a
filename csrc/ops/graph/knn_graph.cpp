// knn_graph, which picks a method.

#include "ops/graph/approximate.h"
#include "ops/knn/request.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

SearchResult knn_graph_composite(const at::Tensor& x, c10::SymInt k, std::string_view metric,
                                 double p, const OptionalTensor& ptr, const OptionalTensor& mask,
                                 const OptionalTensor& group, bool same_group, bool include_self,
                                 std::string_view method, c10::SymInt seed) {
  TORCH_CHECK(method == "exact" || method == "ivf", "method must be 'exact' or 'ivf', got '",
              method, "'");
  const SearchSide side(SearchSide::kGraph, x, ptr, mask, group);
  const SearchRequest request = {
      side,          side,         k, parse_metric(metric, p), same_group, /*largest=*/false,
      !include_self, /*radius=*/{}};
  if (method == "exact") return check_and_search(request, metric, p);

  request.check();
  check_graph_metric(metric);
  const Operands operands({"x", x}, {"x", x}, metric, p);
  return call_approximate_graph(operands.query, std::move(k), metric, ptr, mask, group, same_group,
                                include_self, method, std::move(seed));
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

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&knn_graph_composite>(
      library,
      "knn_graph(Tensor x, SymInt k, str metric='euclidean', float p=2.0, Tensor? ptr=None, "
      "Tensor? mask=None, Tensor? group=None, bool same_group=False, bool include_self=False, "
      "str method='exact', SymInt seed=0) -> (Tensor, Tensor)");
}

}  // namespace torch_knn
