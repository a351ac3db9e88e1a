#include "ops/index/graph/walk.h"

#include <cmath>

#include "kernels/cpu/index/graph/beam.h"
#include "kernels/cuda/index/graph/beam.h"
#include "support/batch_layout.h"
#include "support/parallel_for.h"
#include "support/progress.h"
#include "tuning/workspace.h"

namespace torch_knn::graph {
namespace {

constexpr int64_t kQueriesPerTask = 16;

void search_on_cpu(const BeamSearch& search) {
  const int64_t queries = search.query.rows;
  CpuScratch scratch;
  Progress progress("neighbours", queries);
  parallel_tasks(ceil_div(queries, kQueriesPerTask), [&](int64_t task) {
    const int64_t first = task * kQueriesPerTask;
    progress.update(first);
    cpu::search_graph(search, {first, std::min(kQueriesPerTask, queries - first)},
                      instruction_set(), &scratch);
  });
  progress.finish();
}

void search_on_cuda(const BeamSearch& search) {
  using cuda::BeamGrid;
  constexpr int64_t kScratchKeys = tuning::workspace_share(1, 3) / sizeof(uint64_t);
  BeamGrid grid = {std::min<int64_t>(search.query.rows, 1 << 24),
                   search.widest_beam + search.reachable_k(), search.beam_width <= 64 ? 10 : 11,
                   nullptr};
  on_cuda([&](auto device) {
    Scratch scratch;
    if (grid.shared_bytes() > BeamGrid::kSharedBytes) {
      grid.blocks = std::clamp<int64_t>(kScratchKeys / grid.keys_per_warp, 1, grid.blocks);
      grid.scratch = scratch.take<uint64_t>(grid.blocks * grid.keys_per_warp);
    }
    cuda::launch_beam_search(search, grid, device);
  });
}

}  // namespace

Found walk(const Index& index, const IndexQueries& queries, int64_t k,
           const WalkSettings& settings) {
  const at::Tensor& rows = queries.rows;
  const at::Tensor distances = at::empty({queries.size(), k}, rows.options());
  const at::Tensor indices = at::empty({queries.size(), k}, rows.options().dtype(at::kLong));
  const bool has_norms = routes_by_angle(index.metric);
  const at::Tensor norms = has_norms ? inverse_norms_of(rows) : at::Tensor();
  const at::Tensor eligible =
      queries.id_mask.defined()
          ? at::nonzero_static(queries.id_mask.slice(0, 0, index.size()), index.size())
          : at::Tensor();
  const int64_t width = std::min(std::max(settings.beam_width, k), index.forest.orders.size(1));
  const BeamSearch search = {
      rows_view<float>(index.rows(),
                       has_norms ? index.inverse_norm_bits.view(at::kFloat) : at::Tensor()),
      index.next_copies.const_data_ptr<int32_t>(),
      index.edges.const_data_ptr<int32_t>(),
      index.edges.size(1),
      index.forest.trees(),
      rows_view<float>(rows, norms),
      index.metric,
      {data_or_null<bool>(queries.id_mask), data_or_null<int64_t>(queries.id_group)},
      data_or_null<int64_t>(queries.query_group),
      queries.same_group,
      data_or_null<int64_t>(eligible),
      width,
      std::max(width, settings.widest_beam),
      {distances.mutable_data_ptr<float>(), indices.mutable_data_ptr<int64_t>(), k, false,
       kInfinity<float>},
      settings.trusted_share,
      settings.gives_up,
      settings.usual_distance,
      settings.near_distance,
      settings.near_width,
      settings.absent_rows};
  (rows.is_cpu() ? search_on_cpu : search_on_cuda)(search);
  return {distances, indices, indices};
}

Found walk_with_beam(const Index& index, const IndexQueries& queries, int64_t k, int64_t width) {
  width = std::min(std::max(width, k), index.forest.orders.size(1));
  // Labels that need a wider beam are strict enough to be scanned as quickly.
  const auto widest =
      std::llround(std::sqrt(static_cast<double>(width * index.size()) / kRowsPerPlace));
  const int64_t growth = queries.has_labels() ? kBeamGrowth * kBeamGrowth : 1;
  Found found = walk(index, queries, k, {width, std::min<int64_t>(widest, growth * width)});
  found.mark_failed(queries);
  return found;
}

}  // namespace torch_knn::graph
