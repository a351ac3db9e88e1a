#include <cmath>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/common/random.h"
#include "kernels/cpu/exact/scan.h"
#include "ops/exact/cpu_clusters.h"
#include "ops/exact/cpu_copies.h"
#include "ops/exact/prepared.h"
#include "ops/spatial/spatial.h"
#include "support/cpu_context.h"
#include "support/diagnostics.h"
#include "support/progress.h"
#include "tuning/exact_paths.h"

namespace torch_knn {
namespace {

// A block of queries stays in the L2 cache while the corpus streams past.
constexpr int64_t kBlockBytes = 512 << 10;
constexpr int64_t kMinBlock = 32;
constexpr int64_t kMaxBlock = 512;
// The fewest multiplications worth a thread.
constexpr int64_t kMinTaskWork = 1 << 17;
// With narrower rows, sharing the selection costs more than halving the product saves.
constexpr int64_t kMinMutualWidth = 32;

struct TaskGrid {
  int64_t block_size;
  int64_t blocks;
  int64_t splits;  // Of the corpus, when the blocks alone would leave threads idle.
};

template <class T>
TaskGrid grid_for(const Search<T>& search) {
  const Partition& queries = search.items.output;
  const int64_t threads = at::get_num_threads();
  const int64_t width = search.query.width + 1;
  const int64_t largest =
      std::clamp(kBlockBytes / (width * int64_t{sizeof(T)}), kMinBlock, kMaxBlock);
  const int64_t tasks = round_up(ceil_div(queries.total_size(), largest), threads);
  const int64_t block_size = round_up(ceil_div(queries.total_size(), tasks), kMinBlock);
  const int64_t blocks = queries.block_count(block_size);
  const int64_t block_work =
      std::min(block_size, queries.mean_size()) * search.items.corpus.mean_size() * width;
  return {block_size, blocks,
          std::max<int64_t>(1, std::min(threads / blocks, block_work / kMinTaskWork))};
}

template <class T>
bool uses_filter(const Search<T>& search, SearchPath path, int64_t queries, int64_t rows) {
  if (path == SearchPath::Direct || !search.metric.is_product() ||
      search.query.width > cpu::kMaxFilterWidth) {
    return false;
  }
  const bool keeps_few = rows / 4 >= search.k || search.radius < kInfinity<T>;
  return path == SearchPath::Filter || (queries >= 4 && rows >= 64 && keeps_few);
}

// A tree must repay its sort, and it prunes less with each column.
template <class T>
bool cpu_tree_pays(const Search<T>& search) {
  double pairs = 0;
  for (int64_t part = 0; part < search.items.output.count; ++part) {
    const Item item = search.items[part];
    pairs += static_cast<double>(item.output.size) * static_cast<double>(item.corpus.size);
  }
  // Means over the pairs, which in a ragged batch follow its large items.
  const double rows = pairs / static_cast<double>(search.items.output.total_size());
  const double queries = pairs / static_cast<double>(search.corpus.rows);
  const bool has_filter = search.metric.is_product();
  const double least_rows =
      512 * std::pow(has_filter ? 3 : 2, std::max<int64_t>(search.query.width - 3, 0));
  return rows >= std::max(least_rows, 8 * static_cast<double>(search.k)) &&
         queries >= (has_filter ? 512 : 64);
}

// Whether one large set of rows is searched against itself, so that pairs can serve both their
// rows.
template <class T>
bool is_mutual(const Search<T>& search, SearchPath path, const TaskGrid& grid) {
  const Items& items = search.items;
  const int64_t rows = search.corpus.rows;
  const bool is_worthwhile =
      grid.blocks >= 4 * int64_t{at::get_num_threads()} && search.query.width >= kMinMutualWidth;
  return search.is_self_search() && !search.all_within && items.output.count == 1 &&
         !items.output.ptr && search.metric != Metric::InnerProduct &&
         uses_filter(search, path, rows, rows) && (is_worthwhile || path == SearchPath::Filter);
}

template <class T>
void run_mutual_search(const Search<T>& search, const TaskGrid& grid) {
  CpuScratch scratch;
  const auto shared = std::make_unique<cpu::MutualSelection<T>>(search, search.items[0],
                                                                instruction_set(), &scratch);
  // In a scattered order, limits fall early even on sorted data.
  const int64_t stride = golden_stride(static_cast<uint32_t>(grid.blocks));
  Progress progress("neighbours", grid.blocks);
  parallel_tasks(grid.blocks, [&](int64_t task) {
    progress.update(task);
    cpu::MutualBlock<T> block(*shared, task * stride % grid.blocks, grid.block_size,
                              instruction_set());
    cpu::scan_filtered(block, instruction_set());
  });
  parallel_rows(search.corpus.rows, search.k, [&](Span rows) { shared->all().write(rows); });
  progress.finish();
  record_search(SearchPath::Filter);
}

template <class T>
void run_search(Search<T> search, const at::Tensor& like) {
  const SearchPath path = forced_path();
  TORCH_CHECK(path <= SearchPath::Spatial,
              "the forced search path needs CUDA tensors, got CPU tensors");
  if (tuning::supports_tree(tuning::SearchShape::of(search)) &&
      (path == SearchPath::Spatial || (path == SearchPath::Auto && cpu_tree_pays(search)))) {
    run_cpu_spatial_search(search, like);
    record_search(SearchPath::Spatial);
    return;
  }
  // Tests hold the other paths to the direct one, so it takes no short cut.
  const bool is_direct = path == SearchPath::Direct;
  const at::Tensor mask =
      is_direct || search.all_within ? at::Tensor() : mask_without_copies(search);
  if (mask.defined()) search.corpus_labels.mask = mask.const_data_ptr<bool>();
  const TaskGrid grid = grid_for(search);
  const auto order = is_direct ? std::vector<int64_t>() : order_of_tight_clusters(search);
  if (order.empty() && is_mutual(search, path, grid)) {
    run_mutual_search(search, grid);
    return;
  }
  CpuScratch scratch;
  std::vector<std::optional<cpu::Selection<T>>> partials(grid.splits > 1 ? grid.blocks * grid.splits
                                                                         : 0);
  std::atomic<bool> filtered = false;

  Progress progress("neighbours", grid.blocks * grid.splits);
  parallel_tasks(grid.blocks * grid.splits, [&](int64_t task) {
    progress.update(task);
    const BlockPlace place = search.items.output.locate(task / grid.splits, grid.block_size);
    const Item item = search.items[place.part];
    const Span queries = {place.offset, std::min(grid.block_size, item.output.size - place.offset)};
    if (queries.size <= 0) return;
    const int64_t split = task % grid.splits;
    const int64_t begin = item.corpus.size * split / grid.splits;
    const Span rows = {begin, item.corpus.size * (split + 1) / grid.splits - begin};

    cpu::Selection<T> selection(search, item, queries, instruction_set(), &scratch,
                                order.empty() ? nullptr : order.data());
    if (uses_filter(search, path, queries.size, rows.size)) {
      cpu::scan_filtered(selection, rows, instruction_set());
      filtered = true;
    } else {
      cpu::scan_directly(selection, rows);
    }
    if (partials.empty()) {
      selection.write({0, selection.size()});
    } else {
      partials[task].emplace(std::move(selection));
    }
  });

  parallel_tasks(std::ssize(partials) / grid.splits, [&](int64_t block) {
    std::optional<cpu::Selection<T>>& merged = partials[block * grid.splits];
    if (!merged) return;
    for (int64_t split = 1; split < grid.splits; ++split) {
      if (const auto& other = partials[block * grid.splits + split]) merged->merge(*other);
    }
    merged->write({0, merged->size()});
  });
  progress.finish();
  record_search(filtered ? SearchPath::Filter : SearchPath::Direct);
}

}  // namespace

template <class T>
void search_on_cpu(const Search<T>& search, const at::Tensor& like) {
  run_search(search, like);
}

template void search_on_cpu(const Search<float>&, const at::Tensor&);
template void search_on_cpu(const Search<double>&, const at::Tensor&);

void search_on_cpu(PreparedSearch& prepared) {
  prepared.add_cosine_norms();
  const at::Tensor& query = prepared.request().query.rows;
  visit_dtype(query, [&]<class T>(T) { run_search(prepared.search<T>(), query); });
}

}  // namespace torch_knn
