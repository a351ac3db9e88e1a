#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cmath>

#include "kernels/cuda/filter/scan.h"
#include "ops/knn/cuda_filter.h"
#include "ops/knn/prepared.h"
#include "ops/knn/spatial.h"
#include "ops/select/cuda_passes.h"
#include "support/cuda_context.h"

namespace torch_knn {
namespace {

// For each of the direct search's two kinds of scratch.
constexpr int64_t kDirectBytes = 384 << 20;
// One warp merges this many partial results at most.
constexpr int64_t kMaxPartials = 1 << 15;
constexpr int64_t kMinSplitRows = 256;
constexpr int64_t kMaxPaddingValues = 1 << 26;
// Each streamed query reads the corpus for itself, mostly from the cache.
constexpr int64_t kMaxStreamQueries = 6;
constexpr int64_t kMaxEvenRows = 1 << 17;

// The filter pads every item to whole tiles, and packs the corpus however few the queries are.
template <class T>
bool filter_pays(const Search<T>& search) {
  const Partition& queries = search.items.output;
  const Partition& corpus = search.items.corpus;
  const int64_t padding =
      corpus.block_count(cuda::kTileRows) * cuda::kTileRows - corpus.total_size();
  const bool fits =
      padding <= std::max(corpus.total_size(), kMaxPaddingValues / search.query.width);
  const double work = static_cast<double>(queries.total_size()) *
                      static_cast<double>(corpus.mean_size()) *
                      static_cast<double>(search.query.width + 32);
  return fits && corpus.mean_size() > cuda::kTileRows / 2 && work >= 1 << 22 &&
         (queries.mean_size() >= 4 || search.k > 64);
}

// The host cannot read ragged offsets. In a large batch it allows for one item holding nearly all.
int64_t size_to_plan_for(const Partition& parts) {
  return parts.ptr != nullptr && parts.max_size > kMaxEvenRows ? parts.max_size : parts.mean_size();
}

// A tree must repay its sort, and it prunes less with each column.
template <class T>
bool tree_pays(const Search<T>& search) {
  const bool has_filter = std::is_same_v<T, float> && search.metric.is_product();
  const int64_t rows = size_to_plan_for(search.items.corpus);
  const int64_t least_rows = (has_filter ? 16384 : 2048) *
                             std::llround(std::exp2(std::max<int64_t>(search.query.width - 4, 0)));
  const Partition& outputs = search.items.output;
  const int64_t queries = outputs.total_size() / (outputs.ptr ? 1 : search.items.corpus.count);
  return rows >= least_rows && rows / 8 >= search.k && queries >= (has_filter ? 4096 : 512);
}

// A warp takes a query through its whole item.
template <class T>
bool sweep_pays(const Search<T>& search) {
  return !tree_pays(search) &&
         search.items.corpus.mean_size() <= (search.query.width <= kNarrowSpace ? 16384 : 2048);
}

template <class T>
SearchPath choose_path(const Search<T>& search, bool is_rough, cuda::Device device) {
  const SearchPath forced = forced_path();
  const bool is_auto = forced == SearchPath::Auto;
  // A rough filter is one scan, and beats the sweep wherever it can tell rows apart.
  const bool scans_once =
      is_rough && std::is_same_v<T, float> && search.query.width > 1 && filter_pays(search);
  if (has_cuda_sweep(search) &&
      (forced == SearchPath::Sweep || (is_auto && !scans_once && sweep_pays(search)))) {
    return SearchPath::Sweep;
  }
  if (has_spatial_search(search) &&
      (forced == SearchPath::Spatial || (is_auto && tree_pays(search)))) {
    return SearchPath::Spatial;
  }
  const bool can_stream = !search.items.output.ptr && search.reachable_k() <= cuda::kMaxLaneK;
  if (can_stream && (forced == SearchPath::Stream ||
                     (is_auto && search.items.output.max_size <= kMaxStreamQueries))) {
    return SearchPath::Stream;
  }
  const int64_t width = search.query.width;
  const bool has_filter = std::is_same_v<T, float> && search.metric.is_product() && width > 0 &&
                          width <= cuda::kMaxFilterWidth && search.reachable_k() <= kMaxFilterK;
  const bool wants_filter = is_auto ? has_filter && filter_pays(search)
                                    : forced == SearchPath::Filter || forced == SearchPath::Mma ||
                                          forced == SearchPath::Wgmma;
  if (!has_filter || !wants_filter) return SearchPath::Direct;
  if (forced != SearchPath::Mma && cuda::has_wgmma_scan(device)) return SearchPath::Wgmma;
  if (forced != SearchPath::Wgmma && cuda::has_mma_scan(device)) return SearchPath::Mma;
  check_launches();
  TORCH_CHECK(forced == SearchPath::Auto, "this build lacks the forced search path for this GPU");
  return SearchPath::Direct;
}

template <class T>
void run_direct(const Search<T>& search, const cuda::RedoList& redo, cuda::Device device) {
  constexpr int64_t kBlockSelectors = int64_t{cuda::kDirectWarps} * cuda::kDirectQueries<T>;
  cuda::SelectorSpace<T> selectors(search);
  const int64_t k = selectors.k;
  const int64_t tiles = search.items.output.block_count(cuda::kDirectQueries<T>);
  int64_t blocks = int64_t{device.multiprocessors} * cuda::kDirectBlocksPerMultiprocessor;
  const bool in_shared = selectors.fits_shared(kBlockSelectors);
  if (!in_shared) {
    blocks = std::clamp<int64_t>(kDirectBytes / selectors.bytes(kBlockSelectors), 1, blocks);
  }

  const int64_t task_partials = k * cuda::kDirectQueries<T>;
  const int64_t rows = search.items.corpus.max_size;
  int64_t splits =
      std::max<int64_t>(1, std::min(kMaxPartials / k, rows / std::max(kMinSplitRows, 4 * k)));
  const int64_t split_tasks =
      std::min({2 * blocks * cuda::kDirectWarps, tiles * splits,
                kDirectBytes / (task_partials * int64_t{sizeof(Candidate<T>)})});
  if (!redo.tiles && split_tasks < 2 * tiles) splits = 1;
  blocks = std::min(blocks, ceil_div(tiles * splits, cuda::kDirectWarps));

  Scratch scratch;
  if (!in_shared) {
    selectors.scratch = scratch.take<Candidate<T>>(blocks * kBlockSelectors * selectors.capacity);
  }
  auto* partials = splits > 1 ? scratch.take<Candidate<T>>(split_tasks * task_partials) : nullptr;
  cuda::launch_direct_search<T>(search, {selectors, blocks, splits, split_tasks, partials, redo},
                                device);
  check_launches();
}

cuda::RedoList allocate_redo_list(const Partition& queries, Scratch& scratch) {
  auto* counts = scratch.take<cuda::RedoList::Count>(1 + queries.count);
  return {counts, counts + 1,
          scratch.take<BlockPlace>(queries.block_count(cuda::kDirectQueries<float>)),
          scratch.take<int64_t>(queries.total_size())};
}

int64_t count_redone(const cuda::RedoList& redo, int64_t items, cuda::Device device) {
  std::vector<cuda::RedoList::Count> sizes(items);
  check_cuda(cudaMemcpyAsync(sizes.data(), redo.item_sizes, items * sizeof(sizes[0]),
                             cudaMemcpyDeviceToHost, device.stream));
  check_cuda(cudaStreamSynchronize(device.stream));
  return c10::sum_integers(sizes);
}

}  // namespace

SearchResult search_cuda(const SearchRequest& request) {
  const c10::DeviceGuard guard(request.query.rows.device());
  PreparedSearch prepared(request);
  if (!prepared.has_work()) return prepared.result();
  const cuda::Device device = current_device();
  SearchPath path = SearchPath::Direct;
  visit_dtype(request.query.rows, [&]<class T>(T) {
    path = choose_path(prepared.search<T>(), request.is_rough, device);
  });
  const bool is_filtered = path == SearchPath::Mma || path == SearchPath::Wgmma;
  if (request.metric == Metric::InnerProduct && is_filtered) prepared.add_query_norms();

  if (!is_filtered) {
    visit_dtype(request.query.rows, [&]<class T>(T) {
      const Search<T> search = prepared.search<T>();
      if (path == SearchPath::Sweep) run_cuda_sweep(search, request.query.rows);
      if (path == SearchPath::Spatial) run_cuda_spatial_search(search, request.query.rows);
      if (path == SearchPath::Stream) {
        select_on_cuda(search, search.items.output.total_size(), search.items.corpus.max_size,
                       search.query.width, search.output());
      }
      if (path == SearchPath::Direct) run_direct(search, {}, device);
    });
    record_search(path);
    return prepared.result();
  }
  const Search<float> search = prepared.search<float>();
  Scratch scratch;
  const cuda::RedoList redo = allocate_redo_list(search.items.output, scratch);
  (request.is_rough ? run_rough_filter : run_filter)(search, path, redo, device);
  run_direct(search, redo, device);
  if (is_recording_searches()) {
    record_search(path, count_redone(redo, search.items.output.count, device));
  }
  return prepared.result();
}

TORCH_LIBRARY_IMPL(torch_knn, CUDA, library) {
  library.impl("_knn_search", TORCH_FN(search_operator<search_cuda>));
}

}  // namespace torch_knn
