#include <ATen/ops/arange.h>

#include "ops/graph/approximate.h"
#include "ops/ivf/build.h"
#include "ops/ivf/search.h"

namespace torch_knn {

SearchResult ivf_graph(const GraphProblem& problem) {
  const at::Tensor& rows = problem.rows;
  const ivf::Kind kind(problem.metric, "float32");
  ivf::Header header = ivf::Header::of_empty(kind);
  header.seed = problem.seed;
  const ivf::Index index =
      ivf::build(kind, rows, at::arange(rows.size(0), rows.options().dtype(at::kLong)), 0, header);
  auto [distances, ids, slots] =
      ivf::search_lists(index, rows, problem.k, ivf::default_probes(index, problem.k),
                        {{},
                         problem.groups,
                         problem.groups,
                         problem.same_group,
                         rows.size(0),
                         !problem.include_self});
  return {std::move(distances), std::move(ids)};
}

}  // namespace torch_knn
