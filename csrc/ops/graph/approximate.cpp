#include "ops/graph/approximate.h"

#include "ops/distance/distance.h"
#include "ops/graph/ivf_graph.h"
#include "ops/kmeans/lloyd.h"
#include "support/autograd_node.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

using Count = std::optional<int64_t>;

struct GraphRequest {
  SearchRequest search;
  std::string_view metric;
  std::string_view method;
  c10::SymInt seed;
  GraphOptions options;

  void check() const {
    const SearchSide& side = search.query;
    const c10::SymDimVector shape = search.check();
    TORCH_CHECK(has_approximate_graph(metric),
                "metric must be euclidean, sqeuclidean, cosine or correlation for an approximate "
                "graph, got '",
                metric, "'");
    const bool joins = method == "forest" || method == "nndescent";
    TORCH_CHECK(joins || method == "ivf" || method == "auto",
                "method must be 'forest', 'nndescent', 'ivf' or 'auto', got '", method, "'");
    TORCH_CHECK(!joins || !side.group.defined(),
                "group needs the method 'exact', 'ivf' or 'auto', got '", method, "'");
    check_count("n_trees", options.n_trees.value_or(1), method == "forest" ? 1 : 0, kMaxSetting);
    check_count("leaf_size", options.leaf_size, 2);
    check_count("max_iter", options.max_iter.value_or(0), 0);
    TORCH_CHECK(options.tolerance >= 0, "tolerance must be at least 0, got ", options.tolerance);
    if (!options.init.defined()) return;
    const Named init = {"init", options.init};
    check_same_device(init, side.named_rows());
    check_integer(init);
    TORCH_CHECK(!side.ptr.defined() && !side.mask.defined(),
                "init must come without ptr and mask, got one of them");
    TORCH_CHECK(init.tensor.dim() == side.rows.dim() &&
                    init.tensor.sym_sizes().slice(0, shape.size() - 1) ==
                        side.rows.sym_sizes().slice(0, shape.size() - 1),
                "init must have a row of indices for each row of x (", side.rows.sym_sizes(),
                "), got ", init.tensor.sym_sizes());
  }
};

// Methods choose in float32. Moving float64 rows to the origin first keeps their small differences.
at::Tensor single_precision(const at::Tensor& rows, std::string_view metric) {
  if (rows.scalar_type() != at::kDouble) return rows.to(at::kFloat).contiguous();
  if (metric == "cosine") return unit_rows(rows.contiguous()).to(at::kFloat);
  const at::Tensor sample = draw_rows(rows, std::min<int64_t>(15, rows.size(0)), 0);
  const at::Tensor centred = rows - std::get<0>(sample.sort(0))[sample.size(0) / 2];
  return centred.clamp_(-kLargest<float>, kLargest<float>).to(at::kFloat).contiguous();
}

SearchResult search_item(const at::Tensor& rows, const at::Tensor& groups,
                         const GraphOptions& options, const GraphRequest& request) {
  const GraphProblem problem = {rows,
                                single_precision(rows, request.metric),
                                groups,
                                request.search.k.expect_int(),
                                request.metric,
                                request.search.same_group,
                                !request.search.exclude_self,
                                request.seed.expect_int()};
  if (rows.size(0) > 1) {
    if (request.method == "forest") {
      return measure_neighbors(forest_neighbors(problem, options), problem);
    }
    if (request.method == "nndescent") {
      return measure_neighbors(descent_neighbors(problem, options, descent_length(problem.k)),
                               problem);
    }
    if (request.method == "ivf") {
      const IvfGraph index(problem);
      return index.whole(index.default_probes());
    }
    if (std::optional<SearchResult> found = auto_graph(problem)) return *found;
  }
  const auto [distances, indices] =
      knn_graph(rows, problem.k, problem.metric, 2, {}, {}, if_given(groups), problem.same_group,
                problem.include_self);
  return {distances, indices};
}

// The offsets of the items among all the rows, on the host.
at::Tensor item_offsets(const SearchSide& side, int64_t rows) {
  if (side.ptr.defined()) {
    SearchSide on_host = side;
    on_host.ptr = side.ptr.cpu();
    return on_host.safe_offsets("ptr");
  }
  return at::arange(0, rows + 1, side.rows.size(-2), at::kLong);
}

// Rows in no item take no part either.
void check_items_finite(const SearchSide& side, const at::Tensor& masks,
                        const at::Tensor& offsets) {
  at::Tensor takes_part = masks;
  if (side.ptr.defined()) {
    const at::Tensor numbers = at::arange(side.rows.size(0), side.rows.options().dtype(at::kLong));
    const at::Tensor in_item =
        numbers.ge(offsets[0].item<int64_t>()) & numbers.lt(offsets[-1].item<int64_t>());
    takes_part = masks.defined() ? in_item & masks : in_item;
  }
  check_finite(side.named_rows(), takes_part);
}

SearchResult search_items(const GraphRequest& request) {
  const SearchSide& side = request.search.query;
  const at::Tensor& x = side.rows;
  const auto [distances, indices] = request.search.empty_results();
  if (indices.numel() == 0) return {distances, indices};
  const at::Tensor masks = side.for_each_row(side.mask, at::kBool);
  const at::Tensor groups = side.for_each_row(side.group, at::kLong);
  const at::Tensor rows = x.flatten(0, -2);
  const at::Tensor offsets = item_offsets(side, rows.size(0));
  check_items_finite(side, masks, offsets);
  const int64_t largest = offsets.numel() > 1 ? offsets.diff().max().item<int64_t>() : 0;
  if (x.size(-1) == 0 || (request.method == "auto" && prefers_exact(x, largest))) {
    return check_and_search(request.search, request.metric, 2);
  }

  distances.fill_(kInfinity<double>);
  indices.fill_(-1);
  for (int64_t item = 0; item + 1 < offsets.numel(); ++item) {
    const auto begin = offsets[item].item<int64_t>();
    const auto own = [&](const at::Tensor& all) {
      return all.slice(0, begin, offsets[item + 1].item<int64_t>());
    };
    const at::Tensor kept = masks.defined() ? own(masks.view(-1)).nonzero().view(-1) : at::Tensor();
    const auto taking_part = [&](const at::Tensor& all) {
      return kept.defined() ? own(all).index_select(0, kept) : own(all);
    };
    const at::Tensor item_rows = taking_part(rows);
    if (item_rows.size(0) == 0) continue;
    GraphOptions options = request.options;
    if (options.init.defined()) options.init = own(options.init.flatten(0, -2));
    auto [near, found] = search_item(
        item_rows, groups.defined() ? taking_part(groups.view(-1)) : groups, options, request);
    if (kept.defined()) found = gather_neighbors(kept, found, -1);
    if (side.ptr.defined()) found = found + found.ge(0) * begin;
    for (const auto& [all, part] : {std::pair(distances, near), std::pair(indices, found)}) {
      const at::Tensor target = own(all.flatten(0, -2));
      kept.defined() ? target.index_copy_(0, kept, part) : target.copy_(part);
    }
  }
  return {distances, indices};
}

SearchResult graph_host(bool is_meta, const at::Tensor& x, c10::SymInt k, std::string_view metric,
                        const OptionalTensor& ptr, const OptionalTensor& mask,
                        const OptionalTensor& group, bool same_group, bool include_self,
                        std::string_view method, c10::SymInt seed, const OptionalTensor& init,
                        Count n_trees, int64_t leaf_size, Count max_iter, double tolerance) {
  const SearchSide side(SearchSide::kGraph, x, ptr, mask, group);
  const GraphRequest request = {
      SearchRequest::of_graph(side, std::move(k), check_operands({"x", x}, {"x", x}, metric, 2),
                              same_group, include_self),
      metric,
      method,
      std::move(seed),
      {init.value_or(at::Tensor()), n_trees, leaf_size, max_iter, tolerance}};
  request.check();
  return is_meta ? request.search.empty_results() : search_items(request);
}

template <class... Rest>
SearchResult graph_autograd(const at::Tensor& x, c10::SymInt k, std::string_view metric,
                            Rest... rest) {
  SearchResult result = below_autograd(
      [&] { return call_operator<"_approximate_graph", TensorPair>(x, k, metric, rest...); });
  attach_distance_derivative(x, x, std::get<1>(result), std::get<0>(result), metric, 2);
  return result;
}

}  // namespace

bool has_approximate_graph(std::string_view metric) {
  return metric == "euclidean" || metric == "l2" || metric == "sqeuclidean" || metric == "cosine" ||
         metric == "correlation";
}

SearchResult measure_neighbors(const at::Tensor& indices, const GraphProblem& problem) {
  const at::Tensor& rows = problem.given;
  const at::Tensor all =
      problem.include_self
          ? at::cat({indices, at::arange(rows.size(0), indices.options()).unsqueeze(1)}, 1)
          : indices;
  const Neighbors ordered =
      merge_neighbors({neighbor_distance(rows, rows, all, problem.metric)}, {all}, problem.k);
  return {ordered.distances, ordered.indices};
}

SearchResult check_and_approximate(const SearchRequest& request, std::string_view metric,
                                   std::string_view method, c10::SymInt seed,
                                   const GraphOptions& options) {
  GraphRequest{request, metric, method, seed, options}.check();
  const SearchSide& side = request.query;
  const Operands operands(side.named_rows(), side.named_rows(), metric, 2);
  return call_operator<"_approximate_graph", TensorPair>(
      operands.query, request.k, operands.metric, if_given(side.ptr), if_given(side.mask),
      if_given(side.group), request.same_group, !request.exclude_self, method, seed,
      if_given(options.init), options.n_trees, options.leaf_size, options.max_iter,
      options.tolerance);
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_operator<&graph_host, KernelLike<&graph_host>{&graph_autograd}>(
      library,
      "_approximate_graph(Tensor x, SymInt k, str metric, Tensor? ptr, Tensor? mask, "
      "Tensor? group, bool same_group, bool include_self, str method, SymInt seed, "
      "Tensor? init=None, int? n_trees=None, int leaf_size=64, int? max_iter=None, "
      "float tolerance=0.001) -> (Tensor, Tensor)");
}

}  // namespace torch_knn
