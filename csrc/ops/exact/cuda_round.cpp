#include "ops/exact/cuda_round.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "ops/exact/cuda_skipping.h"
#include "ops/select/cuda_select.h"
#include "support/progress.h"
#include "tuning/workspace.h"

namespace torch_knn {

using namespace cuda;  // NOLINT(google-build-using-namespace)

// Sets thresholds and reranks, with a thread, a warp or a thread block for each query.
template <class T>
class FilterRound<T>::Reranker {
 public:
  Reranker(const FilterWork<T>& work, Device device) : device_(device), selectors_(work.search) {
    const Search<T>& search = work.search;
    const int64_t k = search.reachable_k();
    const int64_t queries = search.items.output.total_size();
    // Rounded down, so that all blocks run at once.
    const auto spare_threads = static_cast<int64_t>(
        std::bit_floor<uint64_t>(kThreadsToFill * device.multiprocessors / queries));
    const bool warps_wait =
        spare_threads >= kMinSelectorThreads && k * search.query.width >= kLeastValuesPerBlock;
    // Only warps measure in as many rounds as int8 needs.
    if ((k > kBlocksWinAboveK || warps_wait) && work.corpus.packing != Packing::Int8) {
      block_.emplace(k, spare_threads);
    }
    if (k > kMaxBlockK<T>) allocate_measured(k, search.items.corpus.max_size, queries);
    starts_by_threads_ = work.corpus.packing == Packing::Fp16 && search.k == 1 &&
                         !search.exclude_self &&
                         queries >= kLeastThreadQueries * device.multiprocessors;
  }

  void set_thresholds(const FilterWork<T>& work) const {
    if constexpr (std::is_same_v<T, float>) {
      if (starts_by_threads_) return launch_set_nearest_thresholds(work, device_);
    }
    if (block_ && work.search.k > kBlocksWinAboveK) {
      return launch_set_thresholds_by_blocks(work, block_->threads, device_);
    }
    launch_set_thresholds(work, device_);
  }

  // For a k whose selectors fit shared memory.
  void tighten(const FilterWork<T>& work, Tightening tightening) const {
    launch_rerank(work, selectors_, tightening, device_);
  }

  void rerank(const FilterWork<T>& work) const {
    if constexpr (std::is_same_v<T, float>) {
      if (starts_by_threads_) launch_rerank_nearest(work, device_);
    }
    if (block_) return launch_rerank_by_blocks(work, *block_, measured_, device_);
    launch_rerank(work, selectors_, {}, device_);
  }

 private:
  static constexpr int64_t kBlocksWinAboveK = 128;
  static constexpr int64_t kThreadsToFill = 1024;
  static constexpr int64_t kLeastValuesPerBlock = 4096;
  static constexpr int64_t kLeastThreadQueries = 96;  // For each multiprocessor.

  void allocate_measured(int64_t k, int64_t rows, int64_t queries) {
    measured_.capacity = std::min(rows, least_pair_budget(k + 1));
    measured_.bands = Bands<T>(k);
    const int64_t per_block = measured_.capacity + measured_.bands.scratch_per_block();
    measured_.blocks = band_blocks(queries, per_block * int64_t{sizeof(Candidate<T>)}, device_);
    measured_.lists = scratch_.take<Candidate<T>>(measured_.blocks * per_block);
    measured_.bands.scratch = measured_.lists + measured_.blocks * measured_.capacity;
  }

  Device device_;
  Scratch scratch_;
  MeasuredPairs<T> measured_;
  SelectorSpace<T> selectors_;
  std::optional<SelectorBlock<T>> block_;
  bool starts_by_threads_;
};

template <class T>
FilterRound<T>::FilterRound(const FilterWork<T>& work, const Options& options, Device device)
    : work_(work),
      options_(options),
      device_(device),
      plan_({options.packing, work.scope, work.search.query.width, pairs_needed(work.search),
             options.uses_wgmma, options.has_two_phases, work.scope.skips_tiles,
             device.multiprocessors}),
      segments_(plan_.is_ragged ? plan_.segment_plan() : SegmentPlan{}) {
  allocate_corpus();
}

template <class T>
void FilterRound<T>::allocate_corpus() {
  PackedCorpus& corpus = work_.corpus;
  corpus.packing = plan_.packing;
  corpus.steps = plan_.steps;
  const int64_t parts = work_.scope.rows.count;
  const int64_t tiles = work_.scope.rows.block_count(kTileRows) + options_.spare_tiles;
  corpus.tiles = scratch_.take<char>(tiles * plan_.steps * kStepBytes);
  scratch_.take_together([&](Pieces& pieces) {
    corpus.quant_params = pieces.take<QuantParams>(parts);
    corpus.centres = pieces.take<T>(parts * corpus.padded_width());
    corpus.lower_bias = pieces.take<float>(tiles * kTileRows);
    corpus.upper_bias = pieces.take<float>(tiles * kTileRows);
    corpus.indices = pieces.take<uint32_t>(tiles * kTileRows);
    if (work_.search.corpus_labels.groups) corpus.groups = pieces.take<int64_t>(tiles * kTileRows);
  });
}

template <class T>
void FilterRound<T>::allocate_chunk(int64_t blocks) {
  Chunk& chunk = work_.chunk;
  chunk.blocks = static_cast<int>(blocks);
  const int64_t slots = chunk.slot_count();
  chunk.tiles = scratch_.take<char>(blocks * plan_.block_bytes());
  scratch_.take_together([&](Pieces& pieces) {
    chunk.corpus_tiles = pieces.take<TileRange>(blocks);
    chunk.is_live = pieces.take<BlockFlag>(blocks);
    chunk.slots = pieces.take<Slot>(slots);
    if (work_.corpus.groups) chunk.groups = pieces.take<int64_t>(slots);
    chunk.thresholds = pieces.take<float>(slots);
    chunk.list_sizes = pieces.take<int>(slots);
    for (int scan = 0; scan < segments_.scans; ++scan) {
      segments_.tables[scan] = {
          pieces.take<Segment>(blocks + std::min(work_.scope.queries.count, slots)),
          pieces.take<int>(2)};
    }
  });
}

template <class T>
void FilterRound<T>::allocate_lists(int64_t maxima) {
  Chunk& chunk = work_.chunk;
  const int64_t slots = chunk.slot_count();
  chunk.sampling = plan_.sampling;
  chunk.has_two_phases = plan_.first_phase > 0;
  chunk.maxima_per_slot = plan_.shared_maxima();
  chunk.list_capacity = plan_.list_capacity;
  scratch_.take_together([&](Pieces& pieces) {
    chunk.maxima = pieces.take<float>(std::max(slots * chunk.maxima_per_slot, maxima));
    chunk.hit_masks = pieces.take<HitMask>(slots * plan_.list_capacity);
    chunk.hit_scores = pieces.take<float>(slots * plan_.list_capacity);
  });
}

template <class T>
Scan FilterRound<T>::scan_of(const FilterWork<T>& work, const tuning::ChunkPlan& chunk,
                             int number) const {
  return {number == 0 ? Pass::Bound : Pass::Collect,
          work.corpus,
          work.chunk,
          work.search.same_group,
          work.pilot,
          plan_.share(number),
          chunk.grids.at(number),
          segments_.tables[number]};
}

template <class T>
void FilterRound<T>::run(Counters counters) {
  const int64_t tiles = work_.scope.rows.block_count(kTileRows);
  const bool has_pilot = work_.pilot.failures != nullptr;
  const int64_t first_tiles = has_pilot ? plan_.first_phase : tiles;
  launch_choose_quant_params(work_, counters, device_);
  launch_pack_corpus(work_, {0, first_tiles}, device_);

  Reranker reranker(work_, device_);
  const int64_t total = work_.scope.block_count();
  const int64_t per_chunk = plan_.chunk_blocks(total);
  const tuning::ChunkPlan full = plan_.chunk(per_chunk);
  const tuning::ChunkPlan last = total % per_chunk == 0 ? full : plan_.chunk(total % per_chunk);
  allocate_chunk(per_chunk);
  allocate_lists(std::max(full.maxima(), last.maxima()));
  // fp16 would serve more than this share of the queries in less time than int8 saves on the rest.
  work_.pilot.most =
      static_cast<int>(std::min(work_.chunk.slot_count(), work_.scope.queries.total_size()) / 3);

  FilterWork<T> work = work_;
  std::optional<TileSkipper> skipper;
  if constexpr (std::is_same_v<T, float>) {
    if (work.scope.skips_tiles) {
      skipper.emplace(work, options_.uses_wgmma, options_.skipped, device_);
    }
  }
  std::optional<Progress> progress;
  if (options_.reports_progress) progress.emplace("neighbours", total);
  for (int64_t first = 0; first < total; first += per_chunk) {
    if (first > 0 && progress && Progress::is_observed()) {
      wait_for(device_);
      progress->update(first);
    }
    const tuning::ChunkPlan& chunk = first + per_chunk < total ? full : last;
    work.chunk.first_block = first;
    work.chunk.blocks = chunk.blocks;
    work.chunk.maxima_per_slot = chunk.maxima_per_slot;
    launch_pack_queries(work, segments_, device_);

    Scratch scratch;
    Scan scan = scan_of(work, chunk, 0);
    if (skipper) scan.lists = skipper->tiles_to_bound(scan.grid, scratch);
    launch_scan(scan, options_.uses_wgmma, device_);
    reranker.set_thresholds(work);
    scan = scan_of(work, chunk, 1);
    if (skipper) scan.lists = skipper->tiles_to_collect(scan.grid, scratch);
    launch_scan(scan, options_.uses_wgmma, device_);
    if (plan_.first_phase > 0) {
      reranker.tighten(work, {plan_.most_first_hits, plan_.most_first_listed,
                              has_pilot && first == 0 ? plan_.most_pilot_hits : 0});
      if (first == 0 && tiles > first_tiles) {
        launch_pack_corpus(work, {first_tiles, tiles - first_tiles}, device_);
      }
      launch_scan(scan_of(work, chunk, 2), options_.uses_wgmma, device_);
    }
    reranker.rerank(work);
  }
  if (progress) progress->finish();
}

template <class T>
void FilterRound<T>::prepare(Counters counters, int64_t blocks) {
  launch_choose_quant_params(work_, counters, device_);
  launch_pack_corpus(work_, {0, work_.scope.rows.block_count(kTileRows)}, device_);
  allocate_chunk(blocks);
}

template <class T>
void FilterRound<T>::run_roughly(Counters counters) {
  const int64_t total = work_.scope.block_count();
  const int64_t per_chunk = std::clamp<int64_t>(
      tuning::kWorkspaceBytes / (plan_.block_bytes() + int64_t{sizeof(Slot)} * 2 * kBlockSlots), 1,
      total);
  prepare(counters, per_chunk);
  Chunk& chunk = work_.chunk;
  chunk.best_scores = scratch_.take<float>(chunk.slot_count());
  chunk.best_positions = scratch_.take<uint32_t>(chunk.slot_count());
  for (; chunk.first_block < total; chunk.first_block += per_chunk) {
    chunk.blocks = static_cast<int>(std::min(per_chunk, total - chunk.first_block));
    launch_pack_queries(work_, segments_, device_);
    Scan scan = {Pass::Best, work_.corpus, chunk};
    scan.grid = {1, chunk.blocks};
    launch_scan(scan, options_.uses_wgmma, device_);
    if constexpr (std::is_same_v<T, float>) launch_accept_best(work_, device_);
  }
}

template class FilterRound<float>;
template class FilterRound<double>;

}  // namespace torch_knn
