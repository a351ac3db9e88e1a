#include "ops/exact/cuda_paths.h"
#include "ops/exact/prepared.h"
#include "ops/spatial/spatial.h"
#include "support/diagnostics.h"
#include "tuning/exact_paths.h"

namespace torch_knn {
namespace {

void search_filtered(const Search<float>& search, SearchPath path, const tuning::SearchShape& shape,
                     cuda::Device device) {
  Scratch scratch;
  const at::Tensor skipped = is_recording_searches()
                                 ? at::zeros({}, at::device(at::kCUDA).dtype(at::kLong))
                                 : at::Tensor();
  const FilterRun run = {path == SearchPath::Wgmma, tuning::skips_tiles(shape, forced_path()),
                         allocate_fallback_list(search.items.output, scratch),
                         skipped.defined() ? skipped.mutable_data_ptr<int64_t>() : nullptr};
  (shape.is_rough ? run_rough_filter : run_filter)(search, run, device);
  run_direct(search, run.fallback, device);
  if (!is_recording_searches()) return;
  const int64_t tile_pairs = search.items.output.block_count(cuda::kBlockSlots) *
                             search.items.corpus.block_count(cuda::kTileRows);
  record_search(run.skips_tiles ? SearchPath::Skip : path,
                view_of(run.fallback.item_sizes, {search.items.output.count}, at::kLong)
                    .sum()
                    .item<int64_t>(),
                skipped.item<double>() / static_cast<double>(tile_pairs));
}

// A test must not pass on another kernel than the one that it names.
void check_forced_path(const tuning::DeviceProfile& gpu) {
  const SearchPath forced = forced_path();
  const bool needs_mma = forced == SearchPath::Mma || forced == SearchPath::Skip;
  TORCH_CHECK((gpu.has_mma || !needs_mma) && (gpu.has_wgmma || forced != SearchPath::Wgmma),
              "this build lacks the forced search path for this GPU");
}

}  // namespace

void search_on_cuda(PreparedSearch& prepared, cuda::Device device) {
  const SearchRequest& request = prepared.request();
  const tuning::DeviceProfile gpu = gpu_profile(device.index);
  check_forced_path(gpu);
  visit_dtype(request.query.rows, [&]<class T>(T) {
    Search<T> search = prepared.search<T>();
    const auto shape = tuning::SearchShape::of(search, request.is_rough);
    const SearchPath path = tuning::choose_path(shape, gpu, forced_path());
    if (path == SearchPath::Mma || path == SearchPath::Wgmma) {
      if (request.metric == Metric::InnerProduct) prepared.add_query_norms();
      search_filtered(prepared.search<float>(), path, shape, device);
      return;
    }
    if ((path == SearchPath::Direct || path == SearchPath::Matrix) && tuning::padding_pays(shape)) {
      prepared.pad_rows_to(cuda::kVecSize);
      search = prepared.search<T>();
    }
    if (path == SearchPath::Sweep) run_cuda_sweep(search, request.query.rows);
    if (path == SearchPath::Spatial) run_cuda_spatial_search(search, request.query.rows);
    if (path == SearchPath::Stream) run_stream(search);
    if (path == SearchPath::Matrix) run_matrix(search, device);
    if (path == SearchPath::Direct) run_direct(search, {}, device);
    record_search(path);
  });
}

}  // namespace torch_knn
