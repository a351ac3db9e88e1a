#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "ops/exact/cuda_direct.h"
#include "ops/exact/cuda_filter.h"
#include "ops/exact/prepared.h"
#include "ops/spatial/spatial.h"
#include "support/search_path.h"
#include "tuning/exact_paths.h"

namespace torch_knn {
namespace {

int64_t count_fallbacks(const cuda::FallbackList& fallback, int64_t items, cuda::Device device) {
  std::vector<cuda::FallbackList::Count> sizes(items);
  check_cuda(cudaMemcpyAsync(sizes.data(), fallback.item_sizes, items * sizeof(sizes[0]),
                             cudaMemcpyDeviceToHost, device.stream));
  check_cuda(cudaStreamSynchronize(device.stream));
  return c10::sum_integers(sizes);
}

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
                count_fallbacks(run.fallback, search.items.output.count, device),
                skipped.item<double>() / static_cast<double>(tile_pairs));
}

// A test must not pass on another kernel than the one that it names.
void check_forced_path(const tuning::DeviceProfile& gpu) {
  const SearchPath forced = forced_path();
  const bool needs_mma = forced == SearchPath::Mma || forced == SearchPath::Skip;
  TORCH_CHECK((gpu.has_mma || !needs_mma) && (gpu.has_wgmma || forced != SearchPath::Wgmma),
              "this build lacks the forced search path for this GPU");
}

// Whether tiles read each row so often that a copy with whole Vec4s pays.
bool padding_pays(const Items& items, int64_t width) {
  constexpr int64_t kLeastReuse = 64;
  const double terms = static_cast<double>(items.output.total_size()) *
                       static_cast<double>(items.corpus.mean_size() * width);
  return width > 16 && terms >= 1 << 28 &&
         std::min(items.output.mean_size(), items.corpus.mean_size()) >= kLeastReuse;
}

}  // namespace

SearchResult search_cuda(const SearchRequest& request) {
  const c10::DeviceGuard guard(request.query.rows.device());
  PreparedSearch prepared(request);
  if (!prepared.has_work()) return prepared.finish();
  const cuda::Device device = current_device();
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
    if ((path == SearchPath::Direct || path == SearchPath::Matrix) &&
        padding_pays(search.items, search.query.width)) {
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
  return prepared.finish();
}

TORCH_LIBRARY_IMPL(torch_knn, CUDA, library) {
  library.impl("_knn_search", TORCH_FN(search_operator<search_cuda>));
}

}  // namespace torch_knn
