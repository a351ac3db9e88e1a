#include "kernels/cuda/distance/pairs.h"
#include "kernels/cuda/exact/fused/fused.h"
#include "ops/exact/cuda_paths.h"
#include "support/diagnostics.h"

namespace torch_knn {

void run_fused(const Search<float>& search, cuda::Device device) {
  using namespace cuda;  // NOLINT(google-build-using-namespace)
  const int64_t n = search.query.rows;
  const Fallback fallback(search);
  FusedWork work = {};
  work.search = search;
  work.fallback = fallback.list;
  work.slices =
      static_cast<int>(ceil_div(search.corpus.width * search.corpus.value_bytes, kFusedSliceBytes));
  work.warp_queries = n <= 8 ? 8 : n <= 32 ? 32 : n <= 64 ? 64 : kMaxFusedQueries;
  work.slots = round_up(n, work.warp_queries);
  work.sets = ceil_div(search.corpus.rows, kFusedSetRows);
  const int64_t width = work.padded_width();

  // The centre is chosen as for the filter, but from the rows as they are.
  FilterWork<float> sample = {search, {}, {}, {}, Scope::of(search.items), {}, {}};
  sample.corpus.steps = steps_for(Packing::Fp16, width);
  float* row_norms = nullptr;
  Scratch scratch;
  scratch.take_together([&](Pieces& pieces) {
    work.params = sample.corpus.quant_params = pieces.take<QuantParams>(1);
    auto* centre = pieces.take<float>(width);
    work.centre = centre;
    sample.corpus.centres = centre;
    work.scale = pieces.take<float>(1);
    work.packed_centre = pieces.take<float>(width);
    work.packed_queries = pieces.take<char>(work.slots * width * 2);
    work.queries = pieces.take<FusedQuery>(work.slots);
    work.keys = pieces.take<SetKeys>(n * work.sets);
    if (search.metric != Metric::Cosine) return;
    work.search.query.inverse_norms = pieces.take<float>(n);
    work.search.corpus.inverse_norms = row_norms = pieces.take<float>(search.corpus.rows);
  });
  launch_choose_quant_params(sample, fallback.counters, device);
  launch_prepare_fused(work, device);
  launch_fused_scan(work, device);
  launch_fused_rerank(work, device);
  if (row_norms != nullptr) {
    launch_inverse_norms(search.corpus, row_norms, fallback.list.tile_count, device);
  }
  run_direct(work.search, fallback.list, device);
  if (is_recording_searches()) record_search(SearchPath::Fused, fallback.read_size());
}

}  // namespace torch_knn
