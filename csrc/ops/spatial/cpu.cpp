#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "kernels/cpu/spatial/descent.h"
#include "ops/spatial/spatial.h"
#include "support/progress.h"

namespace torch_knn {
namespace {

constexpr int64_t kQueriesPerTask = 128;

// Cuts at the most aligned place within, and returns it; or the end, if this is within one leaf.
template <class T, int kAxes>
int64_t cut_in_two(Point<T, kAxes>* points, Span span, unsigned leaf_bits) {
  const auto first = static_cast<uint64_t>(span.begin);
  const int64_t end = span.begin + span.size;
  const uint64_t alignment =
      span.size > 1 ? std::bit_floor(first ^ static_cast<uint64_t>(end - 1)) : 0;
  if (alignment < 1U << leaf_bits) return end;
  const auto middle = static_cast<int64_t>(static_cast<uint64_t>(end - 1) & ~(alignment - 1));
  const int axis =
      choose_cut<T, kAxes>(span.size, [&](int64_t i) { return points[span.begin + i]; }).axis;
  std::nth_element(points + span.begin, points + middle, points + end,
                   [axis](const auto& a, const auto& b) {
                     return a.values[axis] < b.values[axis] ||
                            (a.values[axis] == b.values[axis] && a.code < b.code);
                   });
  return middle;
}

template <class T, int kAxes>
void cut_to_leaves(Point<T, kAxes>* points, Span span,
                   unsigned leaf_bits) {  // NOLINT(misc-no-recursion)
  const int64_t middle = cut_in_two(points, span, leaf_bits);
  if (middle == span.begin + span.size) return;
  cut_to_leaves(points, {span.begin, middle - span.begin}, leaf_bits);
  cut_to_leaves(points, {middle, span.begin + span.size - middle}, leaf_bits);
}

template <int kAxes, class T>
void search_tree(const Search<T>& search, const at::Tensor& like) {
  const SpatialIndex<T, kAxes> index(search.corpus, search.corpus_labels, search.items.corpus, like,
                                     cpu::kSpatialFanBits, [&](Point<T, kAxes>* points) {
                                       order_points_on_cpu(points, search.items.corpus,
                                                           cpu::kSpatialFanBits);
                                     });
  const int64_t queries = search.items.output.total_size();
  CpuScratch scratch;
  Progress progress("neighbours", ceil_div(queries, kQueriesPerTask));
  parallel_tasks(ceil_div(queries, kQueriesPerTask), [&](int64_t task) {
    progress.update(task);
    std::array<char, 4096> room = {};
    for (int64_t row = task * kQueriesPerTask;
         row < std::min((task + 1) * kQueriesPerTask, queries); ++row) {
      const SpatialQuery query(search, index.tree(), row);
      if (query.offset < 0) continue;
      std::pmr::monotonic_buffer_resource memory(room.data(), room.size(), &scratch);
      cpu::Selection<T> selection(search, query.item, {query.offset, 1}, instruction_set(),
                                  &memory);
      visit_spatial_term(search.metric, [&](auto term) {
        cpu::Descent<term.value, T, kAxes>(selection, index.tree()).run();
      });
      selection.write({0, 1});
    }
  });
  progress.finish();
}

}  // namespace

template <class T, int kAxes>
void order_points_on_cpu(Point<T, kAxes>* points, const Partition& parts, unsigned leaf_bits) {
  std::vector<Span> spans(parts.count);
  parallel_tasks(parts.count, [&](int64_t part) {
    const Span all = parts.span(part);
    Point<T, kAxes>* first = points + all.begin;
    const auto* end = std::partition(first, first + all.size,
                                     [](const auto& point) { return point.takes_part(); });
    spans[part] = {all.begin, end - first};
  });
  // Level by level at first, until every thread has work.
  while (std::ssize(spans) < 8 * int64_t{at::get_num_threads()}) {
    std::vector<Span> halves(2 * spans.size());
    parallel_tasks(std::ssize(spans), [&](int64_t i) {
      const int64_t middle = cut_in_two(points, spans[i], leaf_bits);
      halves[2 * i] = {spans[i].begin, middle - spans[i].begin};
      halves[2 * i + 1] = {middle, spans[i].begin + spans[i].size - middle};
    });
    spans = std::move(halves);
  }
  parallel_tasks(std::ssize(spans), [&](int64_t i) { cut_to_leaves(points, spans[i], leaf_bits); });
}

template void order_points_on_cpu(Point<float, kNarrowSpace>*, const Partition&, unsigned);
template void order_points_on_cpu(Point<float, kWideSpace>*, const Partition&, unsigned);
template void order_points_on_cpu(Point<double, kNarrowSpace>*, const Partition&, unsigned);
template void order_points_on_cpu(Point<double, kWideSpace>*, const Partition&, unsigned);

template <class T>
void run_cpu_spatial_search(const Search<T>& search, const at::Tensor& like) {
  visit_either<kNarrowSpace, kWideSpace>(search.query.width <= kNarrowSpace,
                                         [&](auto axes) { search_tree<axes.value>(search, like); });
}

TORCH_KNN_INSTANTIATE(run_cpu_spatial_search);

}  // namespace torch_knn
