#include "ops/exact/cuda_choice.h"

#include <cmath>

#include "kernels/cuda/select/block_selector.h"
#include "ops/exact/cuda_direct.h"
#include "ops/exact/cuda_filter.h"
#include "ops/spatial/spatial.h"

namespace torch_knn {
namespace {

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

// Only a k that no other search sorts well is worth more memory than a run's.
template <class T>
bool matrix_fits(const Search<T>& search) {
  const int64_t tile = std::min<int64_t>(cuda::kDirectQueries<T>, search.items.output.max_size);
  return tile * search.items.corpus.max_size * int64_t{sizeof(T)} <= kMatrixBytes ||
         search.k > cuda::kMaxBlockK<T>;
}

// Both times are microseconds on an H100, fitted to the shapes of benchmarks/sweep.py.
template <class T>
bool filter_beats_matrix(const Search<T>& search) {
  const Partition& outputs = search.items.output;
  const auto n = static_cast<double>(outputs.total_size());
  const auto m = static_cast<double>(search.items.corpus.mean_size());
  const auto d = static_cast<double>(search.query.width);
  const auto k = static_cast<double>(search.reachable_k());
  const auto corpus_rows = static_cast<double>(search.items.corpus.total_size());
  const auto tiled_queries =
      static_cast<double>(outputs.block_count(cuda::kDirectQueries<T>) * cuda::kDirectQueries<T>);
  // Then the matrix is sorted whole, and the filter leaves each query to one warp.
  const bool outgrows_blocks = search.reachable_k() > cuda::kMaxBlockK<T>;

  const double matrix = 55 + corpus_rows * d * 1.5e-6 + tiled_queries * m * (d + 80) * 1.3e-7 +
                        n * (outgrows_blocks ? m * 2e-4 : k * 6e-5);
  // With too few maxima to set a threshold, the filter measures every pair.
  const double measured = 8 * k > m ? m : k;
  const double filter = 130 + d * 0.07 + corpus_rows * (d + 16) * 3.4e-6 +
                        n * m * std::max(d, 64.0) * 8e-9 +
                        std::max(n, 132.0) * measured * (d + 150) * 6e-7 +
                        (outgrows_blocks ? std::max(n, 1024.0) * k * 2e-3 : 0);
  return filter < matrix;
}

// The direct search writes no matrix, but repays its selectors only over long rows and a small k.
bool direct_beats_matrix(const Items& items, int64_t k) {
  const int64_t rows = items.corpus.max_size;
  return k <= 64 && rows >= 1 << 15 && items.output.total_size() >= (1 << 29) / rows;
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
  // One warp keeps a query's results in order, which takes about k squared.
  const int64_t k = search.reachable_k();
  const bool has_rival_for_large_k =
      !outputs.ptr && k > 128 && rows / k < (has_filter ? 2 * k : k / 8);
  return rows >= least_rows && rows / 8 >= search.k && !has_rival_for_large_k &&
         queries >= (has_filter ? 4096 : 512);
}

// A warp takes a query through its whole item.
template <class T>
bool sweep_pays(const Search<T>& search) {
  return !tree_pays(search) &&
         search.items.corpus.mean_size() <= (search.query.width <= kNarrowSpace ? 16384 : 2048);
}

template <class T>
bool can_filter(const Search<T>& search) {
  const int64_t width = search.query.width;
  return std::is_same_v<T, float> && search.metric.is_product() && width > 0 &&
         width <= cuda::kMaxFilterWidth && search.reachable_k() <= kMaxFilterK;
}

bool is_filter_forced() {
  const SearchPath forced = forced_path();
  return forced == SearchPath::Filter || forced == SearchPath::Mma || forced == SearchPath::Wgmma ||
         forced == SearchPath::Skip;
}

SearchPath best_filter_or(SearchPath unfiltered, cuda::Device device) {
  const SearchPath forced = forced_path();
  if (forced != SearchPath::Mma && cuda::has_wgmma_scan(device)) return SearchPath::Wgmma;
  if (forced != SearchPath::Wgmma && cuda::has_mma_scan(device)) return SearchPath::Mma;
  check_launches();
  TORCH_CHECK(forced == SearchPath::Auto, "this build lacks the forced search path for this GPU");
  return unfiltered;
}

}  // namespace

template <class T>
SearchPath choose_cuda_path(const Search<T>& search, bool is_rough, cuda::Device device) {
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
  const bool can_stream = !search.items.output.ptr && search.reachable_k() <= cuda::kWarp;
  if (can_stream && (forced == SearchPath::Stream ||
                     (is_auto && search.items.output.max_size <= kMaxStreamQueries))) {
    return SearchPath::Stream;
  }
  const bool has_matrix = !search.items.output.ptr && (!is_auto || matrix_fits(search));
  const bool has_filter = can_filter(search);
  const bool wants_filter = is_auto ? has_filter && filter_pays(search) &&
                                          (is_rough || !has_matrix || filter_beats_matrix(search))
                                    : is_filter_forced();
  const bool wants_matrix =
      is_auto ? !direct_beats_matrix(search.items, search.k) : forced == SearchPath::Matrix;
  const SearchPath unfiltered =
      has_matrix && wants_matrix ? SearchPath::Matrix : SearchPath::Direct;
  return has_filter && wants_filter ? best_filter_or(unfiltered, device) : unfiltered;
}

SearchPath choose_subset_path(const Search<float>& search, cuda::Device device) {
  if (!can_filter(search)) return SearchPath::Direct;
  const bool pays = filter_pays(search) && search.query.rows > cuda::kDirectQueries<float>;
  const bool wants_filter = forced_path() == SearchPath::Auto ? pays : is_filter_forced();
  return wants_filter ? best_filter_or(SearchPath::Direct, device) : SearchPath::Direct;
}

bool skips_tiles(const Search<float>& search) {
  const Items& items = search.items;
  const bool can_skip = items.output.count == 1 && !items.output.ptr && !search.largest &&
                        search.metric != Metric::InnerProduct && !search.query_labels.groups;
  // Clustering takes a few milliseconds, which must be little beside a scan that skips nothing.
  const double work = static_cast<double>(search.query.rows) *
                      static_cast<double>(search.corpus.rows) *
                      static_cast<double>(std::max<int64_t>(search.query.width, 64));
  const bool pays =
      work >= 1e13 && std::min(search.query.rows, search.corpus.rows) >= 1 << 16 && search.k <= 128;
  return can_skip && (pays || forced_path() == SearchPath::Skip);
}

template SearchPath choose_cuda_path(const Search<float>&, bool, cuda::Device);
template SearchPath choose_cuda_path(const Search<double>&, bool, cuda::Device);

}  // namespace torch_knn
