#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <optional>

#include "ops/exact/cuda_paths.h"
#include "ops/exact/cuda_skipping.h"
#include "support/batch_layout.h"
#include "support/progress.h"
#include "tuning/workspace.h"

namespace torch_knn {
namespace {

using namespace cuda;  // NOLINT(google-build-using-namespace)

constexpr int64_t kBandBytes = 8 << 20;
constexpr int64_t kMaxSampling = 32;
// With denser hits, one mask holds several, and all of those are measured.
constexpr int64_t kLeastRowsPerHit = 64;
// Blocks that skip differ in their work, and short splits even that out.
constexpr int64_t kTilesPerSkippingSplit = 400;
// A subset of the queries may fill only one block, whose splits should still keep the GPU busy.
constexpr int64_t kTilesPerSubsetSplit = 128;
constexpr int64_t kMaxSubsetSplits = 44;
// Splits have maxima of their own, so this also bounds the scratch that a chunk leaves out.
constexpr int64_t kMaxExtraWaves = 32;
// Costs, in steps of one block of queries against one tile.
constexpr double kBlockStartCost = 40;
constexpr double kHitMaskCost = 0.04;

struct FilterPlan {
  int steps;
  int64_t tiles;     // Of a typical item.
  int64_t sampling;  // The bounding scan reads one tile in this many.
  int64_t min_bound_splits;
  int64_t list_capacity;
  int64_t min_collect_splits;
  int64_t band;

  FilterPlan(const Search<float>& search, const FilterRun& run)
      : steps(static_cast<int>(ceil_div(search.query.width, kStepColumns))),
        tiles(ceil_div(search.items.corpus.mean_size(), kTileRows)) {
    const int64_t k = pairs_needed(search);
    const int64_t most_tiles = ceil_div(search.items.corpus.max_size, kTileRows);
    // A sparser sample is quicker to scan, but lets about k * sampling hit masks through.
    const double balance = std::sqrt(static_cast<double>(tiles * std::max(steps, 4)) /
                                     (static_cast<double>(k) * kBlockSlots * kHitMaskCost));
    sampling = std::clamp<int64_t>(
        std::llround(balance), 1,
        std::clamp<int64_t>(std::min(kMaxFilterK, tiles * kTileRows / kLeastRowsPerHit) / k, 1,
                            kMaxSampling));
    // With fewer maxima than about 3 k, the best pairs hide one another.
    min_bound_splits = std::min(ceil_div(3 * k, kMaximaPerSplit), most_tiles);
    // The margin is for chance and for near-ties.
    list_capacity = std::min(3 * k * sampling + 1024, most_tiles * kHitMasksPerTile);
    min_collect_splits =
        run.skips_tiles ? std::min(ceil_div(tiles, kTilesPerSkippingSplit), kMaxExtraWaves) : 1;
    if (run.query_subset != nullptr) {
      min_collect_splits = std::min(ceil_div(tiles, kTilesPerSubsetSplit), kMaxSubsetSplits);
      min_bound_splits = std::max(min_bound_splits, min_collect_splits / 4);
    }
    const bool reloads_queries = !run.uses_wgmma || !wgmma_keeps_queries(steps);
    band = reloads_queries ? std::max<int64_t>(kBandBytes / block_bytes(), 4) : 1 << 16;
  }

  int64_t block_bytes() const { return int64_t{kBlockTiles} * steps * kStepBytes; }

  // Splits the corpus so that the last wave of thread blocks is nearly full.
  ScanGrid grid(Pass pass, int64_t blocks, Device device) const {
    const int64_t read_one_in = pass == Pass::Bound ? sampling : 1;
    const int64_t read = ceil_div(tiles, read_one_in);
    // Only a band should run at a time, so it must fill the GPU.
    const int64_t to_fill =
        blocks > band ? std::min(ceil_div(device.multiprocessors, band), read) : 1;
    const int64_t least =
        std::max(to_fill, pass == Pass::Bound ? min_bound_splits : min_collect_splits);
    const int64_t most = std::min(
        read, least + kMaxExtraWaves * device.multiprocessors / std::max(blocks, kMaxExtraWaves));
    int64_t best = least;
    double best_cost = std::numeric_limits<double>::infinity();
    for (int64_t splits = least; splits <= most; ++splits) {
      const double cost =
          static_cast<double>(ceil_div(blocks * splits, device.multiprocessors)) *
          (static_cast<double>(ceil_div(read, splits) * std::max(steps, 4)) + kBlockStartCost);
      if (cost < 0.995 * best_cost) {
        best = splits;
        best_cost = cost;
      }
    }
    return {static_cast<int>(read_one_in), static_cast<int>(best),
            static_cast<int>(std::min(band, blocks))};
  }
};

FilterWork pack_corpus(const Search<float>& search, int steps, const int64_t* order,
                       const FilterRun& run, Scratch& scratch, Device device) {
  const int64_t parts = search.items.corpus.count;
  const int64_t tiles = search.items.corpus.block_count(kTileRows);
  const PackedCorpus corpus = {
      scratch.take<QuantParams>(parts),
      scratch.take<float>(parts * steps * kStepColumns),
      scratch.take<char>(tiles * steps * kStepBytes),
      scratch.take<float>(tiles * kTileRows),
      scratch.take<float>(tiles * kTileRows),
      search.corpus_labels.groups ? scratch.take<int64_t>(tiles * kTileRows) : nullptr,
      steps,
      order,
      run.corpus_subset};
  const FilterWork work = {search, run.fallback, corpus, {}};
  launch_choose_quant_params(work, device);
  launch_pack_corpus(work, device);
  return work;
}

// Sets thresholds and reranks, with a thread, a warp or a thread block for each query.
class Reranker {
 public:
  Reranker(const FilterWork& work, Device device)
      : work_(work), device_(device), selectors_(work.search) {
    const Search<float>& search = work.search;
    const int64_t k = search.reachable_k();
    // Rounded down, so that all blocks run at once.
    const auto spare_threads = static_cast<int64_t>(std::bit_floor<uint64_t>(
        kThreadsToFill * device.multiprocessors / search.items.output.total_size()));
    const bool warps_wait =
        spare_threads >= kMinSelectorThreads && k * search.query.width >= kLeastValuesPerBlock;
    if (k <= kMaxBlockK<float> && (k > kBlocksWinAboveK || warps_wait)) {
      block_.emplace(k, spare_threads);
    }
    starts_by_threads_ =
        search.k == 1 && !search.exclude_self &&
        search.items.output.total_size() >= kLeastThreadQueries * device.multiprocessors;
  }

  int64_t scratch_per_slot() const {
    return block_ || selectors_.fits_shared(kRerankWarps) ? 0 : selectors_.bytes(1);
  }

  void set_thresholds() const {
    if (starts_by_threads_) return launch_set_nearest_thresholds(work_, device_);
    if (block_ && work_.search.k > kBlocksWinAboveK) {
      return launch_set_thresholds(work_, *block_, device_);
    }
    launch_set_thresholds(work_, device_);
  }

  void rerank(Scratch& scratch) {
    if (starts_by_threads_) launch_rerank_nearest(work_, device_);
    if (block_) return launch_rerank(work_, *block_, device_);
    if (scratch_per_slot() > 0) {
      selectors_.scratch =
          scratch.take<Candidate<float>>(work_.chunk.slot_count() * selectors_.capacity);
    }
    launch_rerank(work_, selectors_, device_);
  }

 private:
  static constexpr int64_t kBlocksWinAboveK = 128;
  static constexpr int64_t kThreadsToFill = 1024;
  static constexpr int64_t kLeastValuesPerBlock = 4096;
  static constexpr int64_t kLeastThreadQueries = 96;  // For each multiprocessor.

  const FilterWork& work_;
  Device device_;
  SelectorSpace<float> selectors_;
  std::optional<SelectorBlock<float>> block_;
  bool starts_by_threads_;
};

// As many query blocks as the scratch holds; whole waves of them, if that is not all.
int64_t chunk_blocks(const FilterPlan& plan, const Reranker& reranker, int64_t total,
                     Device device) {
  const int64_t slot_bytes = plan.list_capacity * int64_t{sizeof(HitMask) + sizeof(float)} +
                             reranker.scratch_per_slot() +
                             plan.min_bound_splits * kMaximaPerSplit * int64_t{sizeof(float)};
  const int64_t most = std::max<int64_t>(
      1, tuning::kWorkspaceBytes / (plan.block_bytes() + kBlockSlots * slot_bytes));
  if (total <= most) return total;
  return most < device.multiprocessors ? most
                                       : most / device.multiprocessors * device.multiprocessors;
}

void pack_chunk(FilterWork& work, const FilterPlan& plan, Span blocks, const int64_t* order,
                Scratch& scratch, Device device) {
  Chunk& chunk = work.chunk;
  chunk.first_block = blocks.begin;
  chunk.blocks = static_cast<int>(blocks.size);
  chunk.corpus_tiles = scratch.take<TileRange>(blocks.size);
  chunk.tiles = scratch.take<char>(blocks.size * plan.block_bytes());
  chunk.slots = scratch.take<Slot>(chunk.slot_count());
  chunk.groups = work.corpus.groups ? scratch.take<int64_t>(chunk.slot_count()) : nullptr;
  chunk.order = order;
  launch_pack_queries(work, device);
}

void allocate_lists(Chunk& chunk, const FilterPlan& plan, ScanGrid bound_grid, Scratch& scratch) {
  const int64_t slots = chunk.slot_count();
  chunk.maxima_per_slot = bound_grid.splits * kMaximaPerSplit;
  chunk.maxima = scratch.take<float>(slots * chunk.maxima_per_slot);
  chunk.thresholds = scratch.take<float>(slots);
  chunk.list_capacity = static_cast<int>(plan.list_capacity);
  chunk.list_sizes = scratch.take<int>(slots);
  chunk.hit_masks = scratch.take<HitMask>(slots * plan.list_capacity);
  chunk.hit_scores = scratch.take<float>(slots * plan.list_capacity);
}

}  // namespace

void run_filter(const Search<float>& search, const FilterRun& run, Device device) {
  const FilterPlan plan(search, run);
  const ClusteredOrders orders = run.skips_tiles ? order_by_cluster(search) : ClusteredOrders();
  Scratch corpus_scratch;
  FilterWork work = pack_corpus(search, plan.steps, data_or_null<int64_t>(orders.corpus), run,
                                corpus_scratch, device);
  std::optional<TileSkipper> skipper;
  if (run.skips_tiles) skipper.emplace(work, run.uses_wgmma, run.skipped, device);
  Reranker reranker(work, device);
  const int64_t* query_order =
      run.skips_tiles ? data_or_null<int64_t>(orders.query) : run.query_subset;

  const int64_t total = search.items.output.block_count(kBlockSlots);
  const int64_t per_chunk = chunk_blocks(plan, reranker, total, device);
  Progress progress("neighbours", total);
  for (int64_t first = 0; first < total; first += per_chunk) {
    if (first > 0 && Progress::is_observed()) {
      wait_for(device);
      progress.update(first);
    }
    const int64_t blocks = std::min(per_chunk, total - first);
    const ScanGrid bound_grid = plan.grid(Pass::Bound, blocks, device);
    Scratch scratch;
    pack_chunk(work, plan, {first, blocks}, query_order, scratch, device);
    allocate_lists(work.chunk, plan, bound_grid, scratch);
    Scan scan = {work.corpus, work.chunk, bound_grid, search.same_group};
    if (skipper) scan.lists = skipper->tiles_to_bound(scan.grid, scratch);
    launch_scan(Pass::Bound, scan, run.uses_wgmma, device);
    reranker.set_thresholds();
    scan.grid = plan.grid(Pass::Collect, blocks, device);
    if (skipper) scan.lists = skipper->tiles_to_collect(scan.grid, scratch);
    launch_scan(Pass::Collect, scan, run.uses_wgmma, device);
    reranker.rerank(scratch);
  }
  progress.finish();
}

void run_rough_filter(const Search<float>& search, const FilterRun& run, Device device) {
  const FilterPlan plan(search, run);
  Scratch corpus_scratch;
  FilterWork work = pack_corpus(search, plan.steps, nullptr, run, corpus_scratch, device);

  const int64_t total = search.items.output.block_count(kBlockSlots);
  const int64_t per_chunk = std::max<int64_t>(
      1, tuning::kWorkspaceBytes / (plan.block_bytes() + int64_t{sizeof(Slot)} * 2 * kBlockSlots));
  for (int64_t first = 0; first < total; first += per_chunk) {
    Scratch scratch;
    pack_chunk(work, plan, {first, std::min(per_chunk, total - first)}, nullptr, scratch, device);
    Chunk& chunk = work.chunk;
    chunk.best_scores = scratch.take<float>(chunk.slot_count());
    chunk.best_positions = scratch.take<uint32_t>(chunk.slot_count());
    launch_scan(Pass::Best, {work.corpus, chunk, {1, 1, chunk.blocks}, false}, run.uses_wgmma,
                device);
    launch_accept_best(work, device);
  }
}

}  // namespace torch_knn
