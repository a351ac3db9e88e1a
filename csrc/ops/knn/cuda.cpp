#include <torch/library.h>

#include "kernels/cuda/filter/scan.h"
#include "ops/distance/host.h"
#include "ops/knn/cuda_filter.h"
#include "ops/knn/prepared.h"
#include "support/cuda_context.h"

namespace torch_knn {
namespace {

// For each of the direct search's two kinds of scratch.
constexpr int64_t kDirectBytes = 384 << 20;
// One warp merges this many partial results at most.
constexpr int64_t kMaxPartials = 1 << 15;
constexpr int64_t kMinSplitRows = 256;
constexpr int64_t kMaxPaddingValues = 1 << 26;

// The filter pads every item to whole tiles, and packs the corpus however few the queries are.
bool filter_pays(const Search<float>& search) {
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

SearchPath choose_path(const Search<float>& search, cuda::Device device) {
  const SearchPath forced = forced_path();
  const int64_t width = search.query.width;
  if (forced == SearchPath::Direct || width == 0 || width > cuda::kMaxFilterWidth ||
      search.reachable_k() > kMaxFilterK || (forced == SearchPath::Auto && !filter_pays(search))) {
    return SearchPath::Direct;
  }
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

SearchResult search_cuda(const SearchRequest& request) {
  const c10::DeviceGuard guard(request.query.rows.device());
  PreparedSearch prepared(request);
  if (!prepared.has_work()) return prepared.result();
  const cuda::Device device = current_device();
  const SearchPath path = request.query.rows.scalar_type() == at::kFloat
                              ? choose_path(prepared.search<float>(), device)
                              : SearchPath::Direct;
  const bool cosine = request.metric == Metric::Cosine;
  if (cosine || (request.metric == Metric::InnerProduct && path != SearchPath::Direct)) {
    prepared.add_inverse_norms(cuda_inverse_norms, /*of_corpus_too=*/cosine);
  }

  if (path == SearchPath::Direct) {
    visit_dtype(request.query.rows,
                [&]<class T>(T) { run_direct(prepared.search<T>(), {}, device); });
    record_search(path);
    return prepared.result();
  }
  const Search<float> search = prepared.search<float>();
  Scratch scratch;
  const cuda::RedoList redo = allocate_redo_list(search.items.output, scratch);
  run_filter(search, path, redo, device);
  run_direct(search, redo, device);
  if (is_recording_searches()) {
    record_search(path, count_redone(redo, search.items.output.count, device));
  }
  return prepared.result();
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_knn, CUDA, library) {
  library.impl("_knn_search", TORCH_FN(search_operator<search_cuda>));
}

}  // namespace torch_knn
