#include "ops/index/search.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/nonzero_static.h>

#include <cmath>

#include "kernels/cpu/graph/beam.h"
#include "ops/graph_index/index.h"
#include "support/autograd_node.h"
#include "support/batch_layout.h"
#include "support/dispatch.h"
#include "support/each.h"
#include "support/progress.h"

#ifdef TORCH_KNN_WITH_CUDA
#include "kernels/cuda/graph/graph.h"
#endif

namespace torch_knn::graph {
namespace {

constexpr int64_t kQueriesPerTask = 16;

// A product takes longer to climb.
int64_t default_beam_width(int64_t k, Metric metric) {
  return (k + k / 2 + 16) * (metric == Metric::InnerProduct ? 2 : 1);
}

// Labels that need a wider beam are strict enough to be scanned as quickly.
int64_t widest_beam(int64_t width, int64_t rows) {
  const auto widest = std::llround(std::sqrt(static_cast<double>(width * rows) / kRowsPerPlace));
  return std::max<int64_t>(width, std::min<int64_t>(widest, kBeamGrowth * kBeamGrowth * width));
}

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

void search_on_cuda([[maybe_unused]] const BeamSearch& search) {
#ifdef TORCH_KNN_WITH_CUDA
  using cuda::BeamGrid;
  constexpr int64_t kScratchKeys = 1 << 25;
  BeamGrid grid = {std::min<int64_t>(ceil_div(search.query.rows, BeamGrid::kWarps), 1 << 24),
                   search.widest_beam + search.reachable_k(), search.beam_width <= 64 ? 10 : 11,
                   nullptr};
  Scratch scratch;
  if (grid.shared_bytes() > BeamGrid::kSharedBytes) {
    grid.blocks =
        std::clamp<int64_t>(kScratchKeys / BeamGrid::kWarps / grid.keys_per_warp, 1, grid.blocks);
    grid.scratch = scratch.take<uint64_t>(grid.blocks * BeamGrid::kWarps * grid.keys_per_warp);
  }
  cuda::launch_beam_search(search, grid, current_device());
  check_launches();
#else
  refuse_cuda();
#endif
}

template <bool kIsMeta>
TensorPair search_kernel(const at::Tensor& query, at::TensorList tensors, std::string_view metric,
                         c10::SymInt k, OptionalSize beam_width, OptionalSize corpus_rows,
                         const OptionalTensor& mask, const OptionalTensor& query_group,
                         const OptionalTensor& corpus_group, bool same_group) {
  const Index index = Index::from(tensors, metric);
  const c10::SymDimVector shape =
      check_index_search(index.named(), index.row_bits.sym_size(1), query, k,
                         {mask, query_group, corpus_group, same_group});
  if (beam_width) {
    TORCH_SYM_CHECK(beam_width->sym_ge(1), "beam_width must be at least 1, got ", *beam_width);
  }
  const at::Tensor distances = at::empty_symint(shape, query.options());
  const at::Tensor indices = at::empty_symint(shape, query.options().dtype(at::kLong));
  if (kIsMeta || indices.numel() == 0) return {distances, indices};

  const c10::DeviceGuard guard(query.device());
  const at::AutoDispatchBelowADInplaceOrView below;
  index.check_layout();
  const int64_t count = index.row_bits.size(0);
  if (corpus_rows) check_covers("corpus", corpus_rows->expect_int(), count - 1);
  if (mask) check_covers("corpus_mask", mask->size(0), count - 1);
  if (corpus_group) check_covers("corpus_group", corpus_group->size(0), count - 1);
  const at::Tensor rows = query.contiguous();
  if (count == 0) {
    mark_failed_queries(rows, distances.fill_(kInfinity<double>), indices.fill_(-1));
    return {distances, indices};
  }

  const bool has_norms = routes_by_angle(index.metric);
  const at::Tensor norms = has_norms ? inverse_norms_of(rows) : at::Tensor();
  const at::Tensor dense_mask = mask ? mask->slice(0, 0, count).contiguous() : at::Tensor();
  const at::Tensor row_groups =
      corpus_group ? corpus_group->to(at::kLong).contiguous() : at::Tensor();
  const at::Tensor query_groups = groups_by_row(query_group.value_or(at::Tensor()), query);
  const int64_t wanted = std::min(k.expect_int(), count);
  const at::Tensor eligible = mask ? at::nonzero_static(dense_mask, count) : at::Tensor();
  const int64_t asked =
      beam_width ? beam_width->expect_int() : default_beam_width(wanted, index.metric);
  const int64_t width = std::min(std::max(asked, wanted), index.forest.orders.size(1));
  const BeamSearch search = {
      matrix_of<float>(index.row_bits.view(at::kFloat),
                       has_norms ? index.inverse_norm_bits.view(at::kFloat) : at::Tensor()),
      index.next_copies.const_data_ptr<int32_t>(),
      index.edges.const_data_ptr<int32_t>(),
      index.edges.size(1),
      index.forest.trees(),
      matrix_of<float>(rows, norms),
      index.metric,
      {data_or_null<bool>(dense_mask), data_or_null<int64_t>(row_groups)},
      data_or_null<int64_t>(query_groups),
      same_group,
      data_or_null<int64_t>(eligible),
      width,
      mask || query_group ? widest_beam(width, count) : width,
      {distances.mutable_data_ptr<float>(), indices.mutable_data_ptr<int64_t>(), k.expect_int(),
       false, kInfinity<float>}};
  (query.is_cpu() ? search_on_cpu : search_on_cuda)(search);
  mark_failed_queries(rows, distances, indices);
  return {distances, indices};
}

const auto& search_handle() {
  static const auto op = find_operator<decltype(search_kernel<true>)>("_graph_index_search");
  return op;
}

TensorPair search_autograd(const at::Tensor& query, at::TensorList tensors, std::string_view metric,
                           c10::SymInt k, OptionalSize beam_width, OptionalSize corpus_rows,
                           const OptionalTensor& mask, const OptionalTensor& query_group,
                           const OptionalTensor& corpus_group, bool same_group) {
  TensorPair found = below_autograd([&] {
    return search_handle().call(query, tensors, metric, std::move(k), std::move(beam_width),
                                std::move(corpus_rows), mask, query_group, corpus_group,
                                same_group);
  });
  if (is_differentiated({query})) {
    attach_distance_derivative(query, tensors[1].view(at::kFloat), std::get<1>(found),
                               std::get<0>(found), metric, 2);
  }
  return found;
}

TensorPair search_composite(at::TensorList tensors, std::string_view metric,
                            const at::Tensor& query, c10::SymInt k, OptionalSize beam_width,
                            const OptionalTensor& corpus, const OptionalTensor& mask,
                            OptionalSize shortlist, const OptionalTensor& query_group,
                            const OptionalTensor& corpus_group, bool same_group) {
  const auto select = [&](const at::Tensor& rows, const c10::SymInt& count,
                          OptionalSize corpus_rows) {
    const auto [distances, indices] =
        search_handle().call(rows, tensors, metric, count, beam_width, std::move(corpus_rows), mask,
                             query_group, corpus_group, same_group);
    return IndexSearch::Found{distances, indices, indices};
  };
  const auto rows_of = [&](const at::Tensor& indices) {
    return TensorPair(tensors[1].view(at::kFloat), indices);
  };
  return IndexSearch{select, rows_of, metric, /*is_rough=*/false}.run(query, k, corpus,
                                                                      std::move(shortlist));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&search_composite>(
      library,
      "graph_index_search(Tensor[] index, str metric, Tensor query, SymInt k, "
      "SymInt? beam_width=None, Tensor? corpus=None, Tensor? corpus_mask=None, "
      "SymInt? shortlist=None, Tensor? query_group=None, Tensor? corpus_group=None, bool "
      "same_group=False) -> (Tensor, Tensor)");
  define_private(
      library,
      "_graph_index_search(Tensor query, Tensor[] index, str metric, SymInt k, "
      "SymInt? beam_width, SymInt? corpus_rows, Tensor? corpus_mask, Tensor? query_group=None, "
      "Tensor? corpus_group=None, bool same_group=False) -> (Tensor, Tensor)");
  implement<&search_kernel<true>, &search_kernel<false>, &search_autograd>(library,
                                                                           "_graph_index_search");
}

}  // namespace torch_knn::graph
