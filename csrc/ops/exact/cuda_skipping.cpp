#include "ops/exact/cuda_skipping.h"

#include <algorithm>

#include "kernels/cuda/distance/pairwise.h"
#include "ops/select/cuda_select.h"

namespace torch_knn {

using namespace cuda;  // NOLINT(google-build-using-namespace)

TileSkipper::TileSkipper(const FilterWork<float>& work, bool uses_wgmma, int64_t* skipped,
                         Device device)
    : work_(work),
      uses_wgmma_(uses_wgmma),
      skipped_(skipped),
      device_(device),
      of_corpus_(allocate_summaries(work.search.items.corpus.block_count(kTileRows), scratch_)) {
  launch_summarise_corpus(work, of_corpus_, device);
}

TileLists TileSkipper::tiles_to_bound(ScanGrid grid, Scratch& scratch) {
  const int64_t down = int64_t{work_.chunk.blocks} * kBlockTiles;
  const int64_t across = of_corpus_.count;
  const int64_t width = int64_t{work_.corpus.steps} * kStepColumns;
  of_queries_ = allocate_summaries(down, scratch);
  launch_summarise_queries(work_, of_queries_, device_);

  gaps_ = scratch.take<float>(down * across);
  const Pairs<float> centres = {{of_queries_.centres, down, width, nullptr},
                                {of_corpus_.centres, across, width, nullptr},
                                {{1, down, nullptr}, {1, across, nullptr}, nullptr, nullptr},
                                nullptr,
                                across,
                                {Metric::Euclidean, 2}};
  launch_pairwise_differences(centres, nullptr, gaps_, device_);
  auto* near = scratch.take<int64_t>(down * kNearTiles);
  select_on_cuda<float>({gaps_, across, nullptr, 0, false}, down,
                        {nullptr, near, kNearTiles, false, kInfinity<float>});

  const TileChoice choice = allocate_choice(grid, scratch);
  launch_list_near_tiles(choice, near, scratch.take<bool>(work_.chunk.blocks * across), device_);
  return choice.lists;
}

TileLists TileSkipper::tiles_to_collect(ScanGrid grid, Scratch& scratch) const {
  launch_add_radii(work_.chunk, of_queries_, device_);
  const float* corpus_extents =
      measure_extents(work_.corpus.tiles, of_corpus_, of_queries_, true, scratch);
  const float* query_extents =
      measure_extents(work_.chunk.tiles, of_queries_, of_corpus_, false, scratch);
  const TileChoice choice = allocate_choice(grid, scratch);
  launch_list_reachable_tiles(choice, corpus_extents, query_extents, skipped_, device_);
  return choice.lists;
}

TileSummaries TileSkipper::allocate_summaries(int64_t tiles, Scratch& scratch) const {
  return {static_cast<int>(tiles), scratch.take<float>(tiles * work_.corpus.steps * kStepColumns),
          scratch.take<char>(ceil_div(tiles, kBlockSlots) * kBlockTiles * work_.corpus.steps *
                             kStepBytes),
          scratch.take<float>(tiles * kTileRows), scratch.take<float>(tiles * kTileRows)};
}

TileChoice TileSkipper::allocate_choice(ScanGrid grid, Scratch& scratch) const {
  const int64_t lists = int64_t{work_.chunk.blocks} * grid.splits;
  const int64_t capacity = ceil_div(of_corpus_.count, grid.splits);
  return {
      work_.chunk.blocks,
      of_corpus_.count,
      work_.chunk.sampling,
      grid,
      {static_cast<int>(capacity), scratch.take<int>(lists), scratch.take<int>(lists * capacity)}};
}

// NOLINTNEXTLINE(readability-non-const-parameter)
const float* TileSkipper::measure_extents(char* tiles, const TileSummaries& own,
                                          const TileSummaries& other, bool is_corpus,
                                          Scratch& scratch) const {
  Scan scan = {Pass::Extent, {}, {}};
  scan.corpus.tiles = tiles;
  scan.corpus.lower_bias = own.biases;
  scan.corpus.steps = work_.corpus.steps;
  scan.chunk.blocks = static_cast<int>(ceil_div(other.count, kBlockSlots));
  scan.chunk.tiles = other.packed_centres;
  scan.grid = {std::clamp(device_.multiprocessors / scan.chunk.blocks, 1, own.count),
               scan.chunk.blocks};
  scan.table = {other.count,
                own.count,
                is_corpus ? own.count : 1,
                is_corpus ? 1 : other.count,
                gaps_,
                own.reaches,
                scratch.take<float>(int64_t{own.count} * other.count)};
  launch_scan(scan, uses_wgmma_, device_);
  return scan.table.extents;
}

}  // namespace torch_knn
