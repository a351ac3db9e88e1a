#include <algorithm>

#include "kernels/cpu/descent.h"
#include "ops/knn/spatial.h"
#include "support/progress.h"

namespace torch_knn {
namespace {

constexpr int64_t kLeastSortRun = 2048;
constexpr int64_t kQueriesPerTask = 128;

// Threads sort a run each, and then merge runs in pairs.
template <class T, int kAxes>
void sort_points(Point<T, kAxes>* points, int64_t count, const at::Tensor& like) {
  const MortonOrder<T, kAxes> order;
  int64_t run = std::max(kLeastSortRun, ceil_div(count, at::get_num_threads()));
  const auto bound = [&](int64_t number) { return std::min(number * run, count); };
  parallel_tasks(ceil_div(count, run), [&](int64_t task) {
    std::sort(points + bound(task), points + bound(task + 1), order);
  });
  const Buffer<Point<T, kAxes>> spare(like, run < count ? count : 0);
  Point<T, kAxes>* from = points;
  for (Point<T, kAxes>* to = spare.data(); run < count; run *= 2, std::swap(from, to)) {
    parallel_tasks(ceil_div(count, 2 * run), [&](int64_t task) {
      Point<T, kAxes>* middle = from + bound(2 * task + 1);
      std::merge(from + bound(2 * task), middle, middle, from + bound(2 * task + 2),
                 to + bound(2 * task), order);
    });
  }
  if (from != points) std::copy_n(from, count, points);
}

template <int kAxes, class T>
void search_tree(const Search<T>& search, const at::Tensor& like) {
  const SpatialIndex<T, kAxes> index(
      search, like, cpu::kSpatialFanBits,
      [&](Point<T, kAxes>* points, int64_t count) { sort_points(points, count, like); });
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

template <class T>
void run_cpu_spatial_search(const Search<T>& search, const at::Tensor& like) {
  if (search.query.width <= kNarrowSpace) {
    search_tree<kNarrowSpace>(search, like);
  } else {
    search_tree<kWideSpace>(search, like);
  }
}

template void run_cpu_spatial_search(const Search<float>&, const at::Tensor&);
template void run_cpu_spatial_search(const Search<double>&, const at::Tensor&);

}  // namespace torch_knn
