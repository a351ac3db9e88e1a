#include "ops/graph/approximate.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include "ops/distance/distance.h"
#include "support/autograd_node.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

SearchResult graph_meta(const at::Tensor& x, c10::SymInt k, std::string_view metric,
                        const OptionalTensor& ptr, const OptionalTensor& mask,
                        const OptionalTensor& group, bool same_group, bool include_self,
                        std::string_view method, c10::SymInt /*seed*/) {
  check_graph_metric(metric);
  TORCH_CHECK(method == "ivf", "method must be 'ivf', got '", method, "'");
  const SearchSide side(SearchSide::kGraph, x, ptr, mask, group);
  const c10::SymDimVector shape =
      SearchRequest{side,       side,  std::move(k),  check_operands({"x", x}, {"x", x}, metric, 2),
                    same_group, false, !include_self, {}}
          .check();
  return {at::empty_symint(shape, x.options()),
          at::empty_symint(shape, x.options().dtype(at::kLong))};
}

// Methods choose in float32. float64 rows are then measured and ordered in their own precision.
SearchResult search_item(const at::Tensor& rows, GraphProblem problem) {
  problem.rows = rows.to(at::kFloat).contiguous();
  SearchResult found = ivf_graph(problem);
  if (rows.scalar_type() == at::kFloat) return found;
  const at::Tensor& indices = std::get<1>(found);
  const Neighbors ordered = merge_neighbors(
      {neighbor_distance(rows, rows, indices, problem.metric)}, {indices}, problem.k);
  return {ordered.distances, ordered.indices};
}

// The offsets of the items among all the rows, on the host.
at::Tensor item_offsets(const SearchSide& side, int64_t rows) {
  if (side.ptr.defined()) return side.safe_offsets("ptr").cpu();
  return at::arange(0, rows + 1, side.rows.size(-2), at::kLong);
}

SearchResult graph_host(const at::Tensor& x, c10::SymInt k, std::string_view metric,
                        const OptionalTensor& ptr, const OptionalTensor& mask,
                        const OptionalTensor& group, bool same_group, bool include_self,
                        std::string_view method, c10::SymInt seed) {
  const c10::DeviceGuard guard(x.device());
  const at::AutoDispatchBelowADInplaceOrView below;
  const auto [distances, indices] =
      graph_meta(x, k, metric, ptr, mask, group, same_group, include_self, method, seed);
  if (indices.numel() == 0) return {distances, indices};
  TORCH_CHECK(x.size(-1) > 0, "x must have at least 1 column for the method ", method,
              ", got shape ", x.sizes());
  const SearchSide side(SearchSide::kGraph, x, ptr, mask, group);
  const at::Tensor masks = side.for_each_row(side.mask, at::kBool);
  const at::Tensor groups = side.for_each_row(side.group, at::kLong);
  check_finite({"x", x.to(at::kFloat)}, masks);

  const at::Tensor rows = x.flatten(0, -2);
  const at::Tensor offsets = item_offsets(side, rows.size(0));
  distances.fill_(kInfinity<double>);
  indices.fill_(-1);
  for (int64_t item = 0; item + 1 < offsets.numel(); ++item) {
    const auto begin = offsets[item].item<int64_t>();
    const auto own = [&](const at::Tensor& all) {
      return all.slice(0, begin, offsets[item + 1].item<int64_t>());
    };
    const at::Tensor kept = mask ? own(masks.view(-1)).nonzero().view(-1) : at::Tensor();
    const auto taking_part = [&](const at::Tensor& all) {
      return mask ? own(all).index_select(0, kept) : own(all);
    };
    const at::Tensor item_rows = taking_part(rows);
    if (item_rows.size(0) == 0) continue;
    auto [near, found] =
        search_item(item_rows, {{},
                                group ? taking_part(groups.view(-1)) : at::Tensor(),
                                k.expect_int(),
                                metric,
                                same_group,
                                include_self,
                                seed.expect_int()});
    if (mask) found = gather_neighbors(kept, found, -1);
    if (ptr) found = found + found.ge(0) * begin;
    for (const auto& [all, part] : {std::pair(distances, near), std::pair(indices, found)}) {
      const at::Tensor target = own(all.flatten(0, -2));
      mask ? target.index_copy_(0, kept, part) : target.copy_(part);
    }
  }
  return {distances, indices};
}

SearchResult graph_autograd(const at::Tensor& x, c10::SymInt k, std::string_view metric,
                            const OptionalTensor& ptr, const OptionalTensor& mask,
                            const OptionalTensor& group, bool same_group, bool include_self,
                            std::string_view method, c10::SymInt seed) {
  SearchResult result = below_autograd([&] {
    return call_approximate_graph(x, std::move(k), metric, ptr, mask, group, same_group,
                                  include_self, method, std::move(seed));
  });
  attach_distance_derivative(x, x, std::get<1>(result), std::get<0>(result), metric, 2);
  return result;
}

}  // namespace

void check_graph_metric(std::string_view metric) {
  TORCH_CHECK(
      metric == "euclidean" || metric == "l2" || metric == "sqeuclidean" || metric == "cosine",
      "metric must be euclidean, sqeuclidean or cosine for an approximate graph, got '", metric,
      "'");
}

SearchResult call_approximate_graph(const at::Tensor& x, c10::SymInt k, std::string_view metric,
                                    const OptionalTensor& ptr, const OptionalTensor& mask,
                                    const OptionalTensor& group, bool same_group, bool include_self,
                                    std::string_view method, c10::SymInt seed) {
  static const auto op = find_operator<decltype(graph_meta)>("_approximate_graph");
  return op.call(x, std::move(k), metric, ptr, mask, group, same_group, include_self, method,
                 std::move(seed));
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_private(library,
                 "_approximate_graph(Tensor x, SymInt k, str metric, Tensor? ptr, Tensor? mask, "
                 "Tensor? group, bool same_group, bool include_self, str method, SymInt seed) "
                 "-> (Tensor, Tensor)");
  implement<&graph_meta, &graph_host, &graph_autograd>(library, "_approximate_graph");
}

}  // namespace torch_knn
