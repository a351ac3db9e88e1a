#include "ops/knn/cuda_choice.h"

#include <cmath>

#include "ops/knn/cuda_filter.h"
#include "ops/knn/spatial.h"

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
  if (!search.items.output.ptr && forced == SearchPath::Matrix) return SearchPath::Matrix;
  const int64_t width = search.query.width;
  const bool has_filter = std::is_same_v<T, float> && search.metric.is_product() && width > 0 &&
                          width <= cuda::kMaxFilterWidth && search.reachable_k() <= kMaxFilterK;
  const bool wants_filter = is_auto ? has_filter && filter_pays(search)
                                    : forced == SearchPath::Filter || forced == SearchPath::Mma ||
                                          forced == SearchPath::Wgmma || forced == SearchPath::Skip;
  if (!has_filter || !wants_filter) return SearchPath::Direct;
  if (forced != SearchPath::Mma && cuda::has_wgmma_scan(device)) return SearchPath::Wgmma;
  if (forced != SearchPath::Wgmma && cuda::has_mma_scan(device)) return SearchPath::Mma;
  check_launches();
  TORCH_CHECK(forced == SearchPath::Auto, "this build lacks the forced search path for this GPU");
  return SearchPath::Direct;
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
