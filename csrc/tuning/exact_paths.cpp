#include "tuning/exact_paths.h"

#include <algorithm>
#include <cmath>

#include "kernels/common/spatial/tree.h"
#include "kernels/cuda/exact/direct.h"
#include "kernels/cuda/exact/filter/layout.h"
#include "kernels/cuda/exact/fused/fused.h"
#include "kernels/cuda/exact/nearest/nearest.h"
#include "kernels/cuda/exact/pruned/pruned.h"
#include "kernels/cuda/exact/refine/refine.h"
#include "kernels/cuda/select/block_selector.h"
#include "tuning/workspace.h"

namespace torch_knn::tuning {
namespace {

constexpr int64_t kMaxPaddingValues = workspace_share(1, 6) / 2;
// Each streamed query reads the corpus for itself, mostly from the cache.
constexpr int64_t kMaxStreamQueries = 6;
constexpr int64_t kLeastRowsToFill = 1 << 13;
constexpr int64_t kMaxEvenRows = 1 << 17;

// A search on a GPU, and the questions that the table asks of it.
struct GpuSearch : SearchShape {
  const DeviceProfile& gpu;

  bool can_filter() const {
    const bool has_format = metric.is_binary()
                                ? metric.parameter <= cuda::kMaxFilterBits && !largest
                                : metric.is_product() && width <= cuda::kMaxFilterWidth;
    return has_format && width > 0 && reachable_k() <= cuda::kMaxFilterK;
  }

  bool supports_wgmma() const {
    return can_filter() && gpu.has_wgmma && gpu.shared_bytes >= cuda::kWgmmaSharedBytes;
  }

  bool supports_mma() const {
    return can_filter() && gpu.has_mma && gpu.shared_bytes >= cuda::kScanStages.shared_bytes;
  }

  bool supports_fused() const {
    const int64_t key_bytes =
        ceil_div(corpus.max_size, cuda::kFusedSetRows) * int64_t{sizeof(cuda::SetKeys)};
    return can_filter() && gpu.has_mma && metric.is_product() && !is_double && !largest &&
           is_one_item() && aligned_value_bytes > 0 && width > 16 &&
           reachable_k() <= cuda::kMaxFusedK && queries.max_size <= kWorkspaceBytes / key_bytes;
  }

  bool supports_nearest() const {
    return can_filter() && gpu.has_mma && metric.is_product() && !is_double && k == 1 &&
           !is_ragged() && !has_groups && !excludes_self &&
           cuda::nearest_shared_bytes(cuda::steps_for(cuda::Packing::Fp16, width)) +
                   cuda::kNearestStaticBytes <=
               gpu.shared_bytes &&
           queries.total_size() <=
               kMatrixBytes / int64_t{sizeof(Candidate<float>)} / nearest_splits(*this, gpu);
  }

  bool supports_pruned() const {
    return can_filter() && gpu.has_mma && metric.is_product() && !is_double && is_one_item() &&
           !has_groups && width > 16 && gpu.shared_bytes >= cuda::kPrunedSharedBytes &&
           corpus.max_size <= kPrunedBytes / cuda::kBlockSlots / int64_t{sizeof(float)};
  }

  bool supports_spatial() const { return supports_tree(*this); }

  bool supports_sweep() const {
    return supports_spatial() && metric != Metric::Minkowski && !has_groups && k < cuda::kWarp;
  }

  bool supports_stream() const { return !is_ragged() && reachable_k() <= cuda::kWarp; }
  bool supports_matrix() const { return !is_ragged(); }

  // A tree must repay its sort, and it prunes less with each column.
  bool tree_pays() const {
    const bool has_filter = !is_double && metric.is_product() && gpu.has_mma;
    // The host cannot read ragged offsets. In a large batch it allows for one item holding nearly
    // all.
    const int64_t rows =
        is_ragged() && corpus.max_size > kMaxEvenRows ? corpus.max_size : corpus.mean_size();
    const int64_t least_rows =
        (has_filter ? 16384 : 2048) * std::llround(std::exp2(std::max<int64_t>(width - 4, 0)));
    const int64_t sharing = queries.total_size() / (is_ragged() ? 1 : corpus.count);
    // One warp keeps a query's results in order, which takes about k squared.
    const int64_t kept = reachable_k();
    const bool has_rival_for_large_k =
        !is_ragged() && kept > 128 && rows / kept < (has_filter ? 2 * kept : kept / 8);
    return rows >= least_rows && rows / 8 >= k && !has_rival_for_large_k &&
           sharing >= (has_filter ? 4096 : 512);
  }

  // A warp takes a query through its whole item.
  bool sweep_pays() const {
    // A rough filter is one scan, and beats the sweep wherever it can tell rows apart.
    const bool scans_once = is_rough && supports_mma() && width > 1 && repays_packing();
    return !scans_once && !tree_pays() &&
           corpus.mean_size() <= (width <= kNarrowSpace ? 16384 : 2048);
  }

  // Its blocks each pack the rows again, and measure all pairs where near-ties abound. So it pays
  // only while the filter's launches take longer than their work.
  bool nearest_pays() const {
    const int64_t splits = nearest_splits(*this, gpu);
    const auto waves = static_cast<double>(
        ceil_div(queries.block_count(cuda::kTileRows) * splits, gpu.multiprocessors));
    const auto panels = static_cast<double>(ceil_div(corpus.max_size, splits * cuda::kTileRows));
    const double time = 45 + waves * (10 + panels * (2 + static_cast<double>(width) * 0.024));
    return !is_rough && queries.max_size > kMaxStreamQueries &&
           time < std::min(matrix_time(), 125.0);
  }

  // It takes a few launches more than the stream, which reads one query's floats as quickly.
  bool fused_pays() const {
    const int64_t n = queries.max_size;
    const bool streams_as_well =
        n == 1 && aligned_value_bytes == 4 && metric != Metric::Cosine && supports_stream();
    // A second share of the queries converts the rows again, but wide rows take longer to pack.
    return n <= int64_t{width >= 512 ? 2 : 1} * cuda::kMaxFusedQueries &&
           corpus.max_size >= kLeastRowsToFill && !streams_as_well && !is_rough &&
           corpus.max_size * width >= (n <= kMaxStreamQueries ? 1 << 24 : 1 << 22) &&
           corpus.max_size >= 4 * k * cuda::kFusedSetRows;
  }

  // A warp takes 32 rows, so a few wide ones would leave most of the GPU idle.
  bool stream_pays() const {
    return queries.max_size <= kMaxStreamQueries &&
           (width <= 512 || queries.total_size() * corpus.max_size >= kLeastRowsToFill);
  }

  bool pruned_pays() const {
    return reachable_k() > cuda::kWarp && pruned_time() < std::min(filter_time(), matrix_time());
  }

  bool filter_pays() const {
    return repays_packing() && (is_rough || !matrix_fits() || filter_time() < matrix_time());
  }

  // The direct search writes no matrix, but repays its selectors only over long rows and a small k.
  bool matrix_pays() const {
    const int64_t rows = corpus.max_size;
    return matrix_fits() &&
           !(k <= 64 && rows >= 1 << 15 && queries.total_size() >= (1 << 29) / rows);
  }

  // The filter pads every item to whole tiles, and packs the corpus however few the queries are.
  bool repays_packing() const {
    const int64_t padding =
        corpus.block_count(cuda::kTileRows) * cuda::kTileRows - corpus.total_size();
    const bool fits = padding <= std::max(corpus.total_size(), kMaxPaddingValues / width);
    const double work = static_cast<double>(queries.total_size()) *
                        static_cast<double>(corpus.mean_size()) * static_cast<double>(width + 32);
    return fits && corpus.mean_size() > cuda::kTileRows / 2 && work >= 1 << 22 &&
           (queries.mean_size() >= 4 || k > 64);
  }

  int64_t tile_queries() const {
    return is_double ? cuda::kDirectQueries<double> : cuda::kDirectQueries<float>;
  }

  int64_t max_block_k() const {
    return is_double ? cuda::kMaxBlockK<double> : cuda::kMaxBlockK<float>;
  }

  // Only a k that no other search sorts well is worth more memory than a run's.
  bool matrix_fits() const {
    const int64_t tile_bytes =
        std::min(tile_queries(), queries.max_size) * corpus.max_size * (is_double ? 8 : 4);
    return supports_matrix() && (tile_bytes <= kMatrixBytes || k > max_block_k());
  }

  // These times are microseconds, fitted to the shapes of benchmarks/sweep.py.

  double sorting_time() const {
    const auto [n, m, d, kept, rows] = sizes();
    return n * kept * (reachable_k() > max_block_k() ? 6e-5 : 1.5e-5);
  }

  double matrix_time() const {
    const auto [n, m, d, kept, rows] = sizes();
    const auto tiled = static_cast<double>(queries.block_count(tile_queries()) * tile_queries());
    return 55 + rows * d * 1.5e-6 * gpu.memory_slowdown() +
           (tiled * m * (d + 100) * (is_double ? 3e-7 : 1.15e-7) + sorting_time()) *
               gpu.arithmetic_slowdown();
  }

  double filter_time() const {
    const auto [n, m, d, kept, rows] = sizes();
    // With too few maxima to set a threshold, it measures every pair.
    const double measured =
        std::max<double>(n, gpu.multiprocessors) * (8 * kept > m ? m : kept * (1 + 10 * kept / m));

    const bool is_cached = rows * d <= 1 << 23;
    const double measuring =
        is_cached ? 6e-7 * gpu.arithmetic_slowdown() : 1e-6 * gpu.memory_slowdown();
    return 130 + d * 0.07 + rows * (d + 16) * 3.4e-6 * gpu.memory_slowdown() +
           n * m * std::max(d, 64.0) * 8e-9 * gpu.scan_slowdown() +
           measured * (d + 150) * measuring;
  }

  double pruned_time() const {
    const auto [n, m, d, kept, rows] = sizes();
    const double padded = std::ceil(d / kSumBlock) * kSumBlock;
    const int64_t tiles = ceil_div(corpus.max_size, cuda::kTileRows);
    const int64_t blocks =
        round_up(queries.block_count(cuda::kPrunedQueries) * tiles, gpu.multiprocessors);
    const double pairs = static_cast<double>(blocks) * cuda::kPrunedQueries * cuda::kTileRows;
    return 90 + d * 0.02 + (m * d * 2.1e-6 + n * m * 1.8e-5) * gpu.memory_slowdown() +
           (pairs * padded * (2e-8 + kept / m * 2.1e-7) + sorting_time()) *
               gpu.arithmetic_slowdown();
  }

  std::array<double, 5> sizes() const {
    return {static_cast<double>(queries.total_size()), static_cast<double>(corpus.mean_size()),
            static_cast<double>(width), static_cast<double>(reachable_k()),
            static_cast<double>(corpus.total_size())};
  }
};

struct Path {
  SearchPath name;
  bool (GpuSearch::*supports)() const;  // Whether it can run the search on this GPU.
  bool (GpuSearch::*pays)() const;      // Whether it beats the paths below it.

  bool is_filter() const { return name == SearchPath::Wgmma || name == SearchPath::Mma; }

  bool is_meant_by(SearchPath forced) const {
    return forced == name ||
           (is_filter() && (forced == SearchPath::Filter || forced == SearchPath::Skip ||
                            forced == SearchPath::Int8));
  }
};

// The direct search takes whatever these leave.
constexpr auto kPaths = std::to_array<Path>({
    {SearchPath::Sweep, &GpuSearch::supports_sweep, &GpuSearch::sweep_pays},
    {SearchPath::Spatial, &GpuSearch::supports_spatial, &GpuSearch::tree_pays},
    {SearchPath::Nearest, &GpuSearch::supports_nearest, &GpuSearch::nearest_pays},
    {SearchPath::Fused, &GpuSearch::supports_fused, &GpuSearch::fused_pays},
    {SearchPath::Stream, &GpuSearch::supports_stream, &GpuSearch::stream_pays},
    {SearchPath::Pruned, &GpuSearch::supports_pruned, &GpuSearch::pruned_pays},
    {SearchPath::Wgmma, &GpuSearch::supports_wgmma, &GpuSearch::filter_pays},
    {SearchPath::Mma, &GpuSearch::supports_mma, &GpuSearch::filter_pays},
    {SearchPath::Matrix, &GpuSearch::supports_matrix, &GpuSearch::matrix_pays},
});

template <class Pays>
SearchPath first_path(const GpuSearch& search, SearchPath forced, const Pays& pays) {
  const auto* found = std::ranges::find_if(kPaths, [&](const Path& path) {
    return (search.*path.supports)() &&
           (forced == SearchPath::Auto ? pays(path) : path.is_meant_by(forced));
  });
  return found == kPaths.end() ? SearchPath::Direct : found->name;
}

}  // namespace

bool supports_tree(const SearchShape& shape) {
  return shape.metric.is_spatial() && !shape.largest && shape.width <= kWideSpace &&
         shape.corpus.total_size() + shape.corpus.count < kLargest<int32_t>;
}

SearchPath choose_path(const SearchShape& shape, const DeviceProfile& gpu, SearchPath forced) {
  const GpuSearch search = {shape, gpu};
  return first_path(search, forced, [&](const Path& path) { return (search.*path.pays)(); });
}

SearchPath choose_subset_path(const SearchShape& shape, const DeviceProfile& gpu,
                              SearchPath forced) {
  const GpuSearch search = {shape, gpu};
  const SearchPath chosen = first_path(search, forced, [&](const Path& path) {
    return path.is_filter() && search.repays_packing() &&
           shape.queries.max_size > search.tile_queries();
  });
  return chosen == SearchPath::Wgmma || chosen == SearchPath::Mma ? chosen : SearchPath::Direct;
}

SearchPath choose_range_path(const SearchShape& shape, const DeviceProfile& gpu,
                             SearchPath forced) {
  GpuSearch search = {shape, gpu};
  search.k = 128;  // A search without a cap is likely to find many.
  const SearchPath chosen = first_path(search, forced, [&](const Path& path) {
    return path.name == SearchPath::Spatial ? search.tree_pays()
                                            : path.is_filter() && search.repays_packing();
  });
  return chosen == SearchPath::Wgmma || chosen == SearchPath::Mma ? chosen : SearchPath::Direct;
}

int64_t nearest_splits(const SearchShape& shape, const DeviceProfile& gpu) {
  // Splits take a further launch, which shorter ones would not repay.
  constexpr int64_t kLeastSplitPanels = 2;
  const int64_t panels = ceil_div(shape.corpus.max_size, cuda::kTileRows);
  const int64_t to_fill = gpu.multiprocessors / shape.queries.block_count(cuda::kTileRows);
  return std::max(ceil_div(panels, cuda::kMaxSplitPanels),
                  std::min(to_fill, panels / kLeastSplitPanels));
}

bool padding_pays(const SearchShape& shape) {
  constexpr int64_t kLeastReuse = 64;
  const double terms = static_cast<double>(shape.queries.total_size()) *
                       static_cast<double>(shape.corpus.mean_size() * shape.width);
  return shape.width > 16 && terms >= 1 << 28 &&
         std::min(shape.queries.mean_size(), shape.corpus.mean_size()) >= kLeastReuse;
}

FilterRounds choose_rounds(const SearchShape& shape, SearchPath filter, SearchPath forced) {
  FilterRounds rounds = {.uses_wgmma = filter == SearchPath::Wgmma,
                         .is_rough = shape.is_rough && !shape.is_double};
  if (rounds.is_rough) return rounds;
  const bool is_chosen = forced == SearchPath::Auto;
  const bool is_product = shape.metric.is_product();
  const int64_t queries = shape.queries.total_size();
  const int64_t rows = shape.corpus.max_size;
  const double work = static_cast<double>(queries) * static_cast<double>(rows) *
                      static_cast<double>(std::max<int64_t>(shape.width, 64));

  const bool can_skip = shape.is_one_item() && !shape.is_double && !shape.largest && is_product &&
                        shape.metric != Metric::InnerProduct && !shape.has_groups;
  // Clustering takes a few milliseconds, which must be little beside a scan that skips nothing.
  const bool skipping_pays = work >= 1e13 && std::min(queries, rows) >= 1 << 16 && shape.k <= 128;
  rounds.skips_tiles =
      can_skip && (forced == SearchPath::Skip || (skipping_pays && forced != SearchPath::Int8));

  // A second phase takes more launches, and measures k rows more.
  const bool can_phase =
      shape.is_one_item() && is_product && shape.reachable_k() <= 128 && !rounds.skips_tiles;
  const bool phases_pay =
      work >= 2e11 && queries >= 1024 && rows / 16384 >= shape.k && !shape.same_group;
  rounds.has_two_phases = can_phase && (forced == SearchPath::Int8 || (is_chosen && phases_pay));
  // The scans of narrow rows wait for their epilogues, in any format.
  rounds.starts_in_int8 = rounds.has_two_phases && !shape.largest &&
                          shape.width <= cuda::kMaxInt8Width && (shape.width >= 48 || !is_chosen);

  rounds.sorts_groups = shape.same_group && shape.is_one_item() && !rounds.has_two_phases &&
                        (work >= 5e10 || !is_chosen);
  rounds.lists_rows = !rounds.sorts_groups && shape.has_mask && shape.is_one_item() &&
                      !rounds.skips_tiles && (work >= 1e10 || rounds.starts_in_int8);
  // With less work, even the direct search takes little longer than a refinement's steps. But it
  // shares out a long corpus poorly.
  const double least_work = shape.corpus.mean_size() >= 1 << 14 ? 3e8 : 3e9;
  rounds.refines = is_product && shape.corpus.total_size() <= kLargest<int32_t> &&
                   shape.reachable_k() <= cuda::kMaxRefineK && (work >= least_work || !is_chosen);
  return rounds;
}

}  // namespace torch_knn::tuning
