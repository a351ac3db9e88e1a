#include <algorithm>

#include "kernels/cuda/exact/refine/refine.h"
#include "ops/exact/cuda_round.h"

namespace torch_knn {

template <class T>
void run_refinement(const FilterRound<T>& round, int64_t spare_tiles, RefineCounters* counters,
                    cuda::Device device) {
  using namespace cuda;  // NOLINT(google-build-using-namespace)
  // Smaller clusters than this are measured in the first round.
  constexpr int64_t kLeastRowsPerGroup = 128;
  const FilterWork<T>& before = round.work();
  const Search<T>& search = before.search;
  const int64_t n = search.items.output.total_size();
  const int64_t m = search.corpus.rows;
  const int64_t groups = std::clamp<int64_t>(round_up(m / kLeastRowsPerGroup, kWarp),
                                             int64_t{2} * kWarp, kMaxQueryGroups);
  const int64_t tiles = std::min(before.scope.rows.block_count(kTileRows) + spare_tiles,
                                 Copies<T>::kMaxRows / kTileRows);

  Refinement<T> own = {before, tiles, SelectorSpace<T>(search),
                       round.plan().in_one_phase().segment_plan(), Copies<T>::of(search)};
  own.crew = &counters->crew;
  own.max_groups = static_cast<int>(groups);
  Scratch scratch;
  scratch.take_together([&](Pieces& pieces) {
    own.work.corpus.quant_params = pieces.take<QuantParams>(groups);
    own.work.corpus.centres = pieces.take<T>(groups * before.corpus.padded_width());
    if (own.selectors.bytes(kRefineWarps) > kRefineSelectorBytes) {
      own.selectors.scratch = pieces.take<Candidate<T>>(int64_t{device.multiprocessors} *
                                                        kRefineWarps * own.selectors.capacity);
    }
    for (int i = 0; i < 2; ++i) {
      own.plan.tables[i] = {pieces.take<Segment>(before.chunk.blocks + groups),
                            pieces.take<int>(2)};
      own.spare_lists[i] = {counters->list_offsets[i], pieces.take<int64_t>(n)};
    }
    own.copies.bucket_of = pieces.take<int32_t>(m);
    own.copies.buckets = pieces.take<CopyBucket>(m);
    own.copies.witnesses = pieces.take<int32_t>(m);
    own.copies.kept = pieces.take<bool>(m);
    own.copies.counts = pieces.take<CopyCounts>(1);
    own.states = pieces.take<RoundState<T>>(device.multiprocessors);
    own.groups = pieces.take<QueryGroup>(groups);
    own.probes = pieces.take<T>(groups * kProbeColumns);
    own.members = pieces.take<Membership>(n);
    own.part_count = pieces.take<int>(1);
    own.query_offsets = pieces.take<int64_t>(groups + 1);
    own.row_offsets = pieces.take<int64_t>(groups + 1);
    own.query_list = pieces.take<int64_t>(n);
    own.row_list = pieces.take<int64_t>(tiles * kTileRows);
  });
  launch_refine(own, device);
}

TORCH_KNN_INSTANTIATE(run_refinement);

}  // namespace torch_knn
