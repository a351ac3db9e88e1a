// The choice among the methods of a graph. It must repeat, so it goes by counts of work at measured
// rates, and never by the clock.

#include <cmath>

#include "kernels/common/spatial/tree.h"
#include "ops/graph/ivf_graph.h"
#include "ops/kmeans/lloyd.h"
#include "support/diagnostics.h"
#include "tuning/graph_costs.h"

namespace torch_knn {
namespace {

constexpr double kWantedRecall = 0.98;
// The recall of the index's default probes foretells NN-descent's. Below the first of these it
// falls far short, and below the second it needs longer lists.
constexpr double kLeastPromise = 0.65;
constexpr double kFullPromise = 0.9;
// Estimates are rough, and many probes cost more than their share. To be tried, a method must
// promise to take no more than this share of the time of a surer one.
constexpr double kWorthwhileShare = 0.75;

// Some rows, and how far their exact neighbours reach.
class Sample {
 public:
  explicit Sample(const GraphProblem& problem)
      : numbers_(draw_rows(at::arange(problem.rows.size(0), problem.rows.options().dtype(at::kLong))
                               .unsqueeze(1),
                           std::min(tuning::kSampleRows, problem.rows.size(0)), problem.seed)
                     .view(-1)) {
    const Neighbors exact = exact_neighbors(problem, numbers_);
    wanted_ = exact.indices.ge(0).sum(1);
    reach_ = exact.distances.slice(1, -1);
  }

  double least_recall(const IvfGraph& graph, int64_t n_probe) const {
    return least_recall_of(graph.part(numbers_, n_probe));
  }

  double least_recall(const SearchResult& graph) const {
    return least_recall_of({std::get<0>(graph).index_select(0, numbers_),
                            std::get<1>(graph).index_select(0, numbers_)});
  }

 private:
  // Of the whole graph: the sample's, less three standard errors. The counts are integers, which
  // add up the same on any number of threads.
  double least_recall_of(const Neighbors& found) const {
    const at::Tensor misses =
        (wanted_ - (found.distances.le(reach_) & found.indices.ge(0)).sum(1)).clamp_min(0);
    const auto total = [](const at::Tensor& counts) {
      return static_cast<double>(counts.sum().item<int64_t>());
    };
    const double missed = total(misses);
    const double variance =
        total(misses.square()) - missed * missed / static_cast<double>(misses.numel());
    return 1 - (missed + 3 * std::sqrt(std::max(variance, 0.0))) / std::max(total(wanted_), 1.0);
  }

  at::Tensor numbers_;
  at::Tensor wanted_;
  at::Tensor reach_;
};

// Tries longer lists, each starting from the last graph, while the cost so far stays below
// `budget`.
std::optional<SearchResult> descend_within(const GraphProblem& problem, const Sample& sample,
                                           const tuning::GraphCosts& costs, int64_t length,
                                           double budget) {
  GraphOptions options;
  for (; costs.descent(length) < budget; length *= 2) {
    budget -= costs.descent(length);
    options.init = descent_neighbors(problem, options, length);
    SearchResult graph = measure_neighbors(options.init, problem);
    record_search(SearchPath::NnDescent);
    if (sample.least_recall(graph) >= kWantedRecall) return graph;
  }
  return std::nullopt;
}

}  // namespace

bool prefers_exact(const at::Tensor& x, int64_t rows) {
  const tuning::GraphCosts costs(x.is_cpu(), rows, x.size(-1));
  // The index may turn out useless, so it must promise to save as much as it costs.
  return x.size(-1) <= kWideSpace || costs.exact() < 2 * costs.build() + costs.probing(8);
}

std::optional<SearchResult> auto_graph(const GraphProblem& problem) {
  const int64_t rows = problem.rows.size(0);
  if (prefers_exact(problem.rows, rows) || problem.k > rows / 64) return std::nullopt;
  const tuning::GraphCosts costs(problem.rows.is_cpu(), rows, problem.rows.size(-1));
  const Sample sample(problem);
  const IvfGraph index(problem);
  const double own_list = index.own_list_size();
  const auto pays = [&](int64_t n_probe) {
    return costs.probing(n_probe, own_list) < kWorthwhileShare * costs.exact();
  };
  int64_t n_probe = 4;
  while (pays(n_probe) && sample.least_recall(index, n_probe) < kWantedRecall) {
    n_probe += n_probe / 4;
  }

  const double promise =
      problem.groups.defined() ? 0 : sample.least_recall(index, index.default_probes());
  if (promise >= kLeastPromise) {
    const int64_t length = descent_length(problem.k) * (promise < kFullPromise ? 2 : 1);
    const double budget = kWorthwhileShare * costs.probing(n_probe, own_list);
    if (auto graph = descend_within(problem, sample, costs, length, budget)) return graph;
  }
  if (!pays(n_probe)) return std::nullopt;
  return index.whole(n_probe);
}

}  // namespace torch_knn
