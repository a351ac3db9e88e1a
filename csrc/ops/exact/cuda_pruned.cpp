#include <algorithm>

#include "kernels/cuda/exact/pruned/pruned.h"
#include "ops/exact/cuda_round.h"
#include "ops/select/cuda_select.h"
#include "tuning/workspace.h"

namespace torch_knn {

void run_pruned(const Search<float>& search, bool uses_wgmma, cuda::Device device) {
  using namespace cuda;  // NOLINT(google-build-using-namespace)
  Scope scope = Scope::of(search.items);
  scope.keeps_order = true;
  FilterRound<float> round(
      {search, {}, {}, {}, scope, {}, {}},
      {Packing::Fp16, uses_wgmma, /*has_two_phases=*/false, /*reports_progress=*/false}, device);
  const int64_t columns = round_up(search.corpus.rows, kTileRows);
  const int64_t total = scope.block_count();
  const int64_t block_bytes =
      round.plan().block_bytes() + kBlockSlots * columns * int64_t{sizeof(float)};
  const int64_t per_chunk = std::clamp<int64_t>(tuning::kPrunedBytes / block_bytes, 1, total);
  round.prepare({}, per_chunk);

  FilterWork<float> work = round.work();
  Scratch scratch;
  const ProductMatrix matrix = {scratch.take<float>(work.chunk.slot_count() * columns), columns};
  for (Chunk& chunk = work.chunk; chunk.first_block < total; chunk.first_block += per_chunk) {
    chunk.blocks = static_cast<int>(std::min(per_chunk, total - chunk.first_block));
    const int64_t first = chunk.first_block * kBlockSlots;
    const int64_t queries = std::min(chunk.slot_count(), search.query.rows - first);
    launch_pack_queries(work, {}, device);
    Scan scan = {Pass::Store, work.corpus, chunk};
    scan.grid = round.plan().chunk(chunk.blocks).grids[1];
    scan.products = matrix;
    launch_scan(scan, uses_wgmma, device);
    launch_measure_pruned(work, matrix, queries, device);
    select_on_cuda<float>({matrix.values, columns, nullptr, 0, false}, queries,
                          search.output().from_row(first));
  }
}

}  // namespace torch_knn
