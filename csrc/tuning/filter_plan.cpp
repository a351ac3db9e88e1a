#include "tuning/filter_plan.h"

#include <algorithm>
#include <limits>

#include "tuning/workspace.h"

namespace torch_knn::tuning {
namespace {

using namespace cuda;  // NOLINT(google-build-using-namespace)

constexpr int64_t kBandBytes = 8 << 20;
// Blocks that skip differ in their work, and short splits even that out.
constexpr int64_t kTilesPerSkippingSplit = 400;
// Splits have maxima of their own, so this also bounds the scratch that a chunk leaves out.
constexpr int64_t kMaxExtraWaves = 32;
constexpr int kLeastSharedSplits = 4;
// A ragged batch's parts are sampled for their own sizes, up to this or what suits the mean size.
constexpr int kRaggedSampling = 8;

// The error counts twice in a threshold from scores, and once in one from measured pairs. So a
// round in two phases measures the best pairs of this share of the tiles first.
constexpr int kInt8PhaseRatio = 16;
constexpr int kFp16PhaseRatio = 8;
constexpr int kFirstPhaseSampling = 4;
// With more hits, in all or for each so many rows, listing and measuring cost what int8 has saved.
constexpr int64_t kMaxInt8Hits = 4096;
constexpr int64_t kLeastRowsPerInt8Hit = 256;

}  // namespace

FilterPlan::FilterPlan(const Request& request)
    : packing(request.packing),
      steps(steps_for(request.packing, request.width)),
      pairs_needed(request.pairs_needed),
      multiprocessors(request.multiprocessors),
      is_ragged(request.scope.is_ragged()),
      tiles(ceil_div(request.scope.rows.max_size, kTileRows)) {
  const int64_t k = pairs_needed;
  const Partition& rows = request.scope.rows;
  sampling = std::max(sampling_for(ceil_div(rows.mean_size(), kTileRows), steps, k),
                      std::min(sampling_for(tiles, steps, k), kRaggedSampling));
  // The first tiles of a run of groups are no sample of the later ones.
  if (request.scope.sorted_groups) sampling = 1;
  // With fewer maxima than about 3 k, the best pairs hide one another.
  least_bound_splits = static_cast<int>(std::min(ceil_div(3 * k, kMaximaPerSplit), tiles));
  int64_t hits = usual_hits(k, sampling);
  if (request.has_two_phases) {
    const bool is_int8 = packing == Packing::Int8;
    const int ratio = is_int8 ? kInt8PhaseRatio : kFp16PhaseRatio;
    const int64_t room =
        is_int8 ? std::min(rows.max_size / kLeastRowsPerInt8Hit, kMaxInt8Hits) : hits / 5 * 4;
    const int64_t most_hits = std::max(room, 4 * k * ratio + 512);
    first_phase = static_cast<int>(std::max<int64_t>(tiles / ratio, least_bound_splits));
    hits = most_hits + most_hits / 4;
    most_pilot_hits = static_cast<int>(ceil_div(most_hits * first_phase, tiles));
    // For a single query that int8 hands on, fp16 packs the whole corpus. So it goes on while its
    // list may do.
    most_first_hits = static_cast<int>(ceil_div((is_int8 ? hits : most_hits) * first_phase, tiles));
    // Nearly every mask holds a hit only if the hits are far too many.
    most_first_listed = std::max(first_phase * kHitMasksPerTile / 16 * 15, 4 * most_pilot_hits);
  }
  list_capacity = static_cast<int>(std::min(hits, tiles * kHitMasksPerTile));
  if (request.skips_tiles) {
    least_collect_splits =
        static_cast<int>(std::min(ceil_div(tiles, kTilesPerSkippingSplit), kMaxExtraWaves));
  }
  const bool keeps_queries =
      request.uses_wgmma ? wgmma_keeps_queries(steps) : scan_stages(steps).kept_steps > 0;
  band = keeps_queries ? 1 << 16 : std::max<int64_t>(kBandBytes / block_bytes(), 4);
}

TileShare FilterPlan::share(int scan) const {
  if (first_phase == 0) return {0, kLargest<int>, scan == 0 ? sampling : 1};
  if (scan == 2) return {first_phase, kLargest<int>, 1};
  return {0, first_phase, scan == 0 ? kFirstPhaseSampling : 1};
}

ScanGrid FilterPlan::grid(int scan, int64_t blocks) const {
  const int64_t read = std::max(share(scan).count(tiles, 1), 1);
  // Only a band should run at a time, so it must fill the GPU.
  const int64_t to_fill = blocks > band ? std::min(ceil_div(multiprocessors, band), read) : 1;
  const int64_t least =
      std::max<int64_t>(to_fill, scan == 0 ? least_bound_splits : least_collect_splits);
  const int64_t most =
      std::min(read, least + kMaxExtraWaves * multiprocessors / std::max(blocks, kMaxExtraWaves));
  int64_t best = least;
  double best_cost = std::numeric_limits<double>::infinity();
  for (int64_t splits = least; splits <= most; ++splits) {
    const auto cost =
        static_cast<double>(ceil_div(blocks * splits, multiprocessors) *
                            (ceil_div(read, splits) * turn_cost(steps) + kTaskStartCost));
    if (cost < 0.995 * best_cost) {
      best = splits;
      best_cost = cost;
    }
  }
  return {static_cast<int>(best), static_cast<int>(std::min(band, blocks))};
}

SegmentPlan FilterPlan::segment_plan() const {
  return {pairs_needed,
          least_bound_splits,
          multiprocessors,
          scan_count(),
          {share(0), share(1), share(2)},
          {}};
}

FilterPlan FilterPlan::in_one_phase() const {
  FilterPlan plan = *this;
  plan.first_phase = 0;
  return plan;
}

int FilterPlan::shared_maxima() const {
  return kMaximaPerSplit * std::max(least_bound_splits, kLeastSharedSplits);
}

ChunkPlan FilterPlan::chunk(int64_t blocks) const {
  ChunkPlan chunk = {static_cast<int>(blocks), shared_maxima(), {}};
  if (is_ragged) return chunk;
  for (int scan = 0; scan < scan_count(); ++scan) chunk.grids.at(scan) = grid(scan, blocks);
  chunk.maxima_per_slot = kMaximaPerSplit * chunk.grids[0].splits;
  return chunk;
}

int64_t FilterPlan::chunk_blocks(int64_t total) const {
  const int64_t slot_bytes = list_capacity * int64_t{sizeof(HitMask) + sizeof(float)} +
                             shared_maxima() * int64_t{sizeof(float)};
  const int64_t most =
      std::max<int64_t>(1, kWorkspaceBytes / (block_bytes() + kBlockSlots * slot_bytes));
  if (total <= most) return total;
  return most < multiprocessors ? ceil_div(total, ceil_div(total, most))
                                : most / multiprocessors * multiprocessors;
}

}  // namespace torch_knn::tuning
