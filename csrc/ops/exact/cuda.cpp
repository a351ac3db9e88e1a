#include "ops/exact/cuda_paths.h"
#include "ops/exact/prepared.h"
#include "ops/spatial/spatial.h"
#include "support/diagnostics.h"
#include "tuning/exact_paths.h"

namespace torch_knn {
namespace {

template <class T>
void search_filtered(const Search<T>& search, const tuning::FilterRounds& rounds,
                     const at::Tensor& like, cuda::Device device) {
  cuda::Scope scope = cuda::Scope::of(search.items);
  const int64_t count = search.corpus.rows;
  GatheredRows unmasked;
  if (rounds.lists_rows) {
    unmasked = list_unmasked(like, search.corpus_labels.mask, count);
    scope.rows.ptr = unmasked.list().offsets;
    scope.row_list = unmasked.list().rows;
  }
  TensorPair rows_by_group;
  at::Tensor queries_by_group;
  if (rounds.sorts_groups) {
    rows_by_group = view_of(search.corpus_labels.groups, {count}, at::kLong).sort();
    queries_by_group =
        view_of(search.query_labels.groups, {search.query.rows}, at::kLong).argsort();
    scope.sorted_groups = data_or_null<int64_t>(std::get<0>(rows_by_group));
    scope.row_list = data_or_null<int64_t>(std::get<1>(rows_by_group));
    scope.query_list = data_or_null<int64_t>(queries_by_group);
    scope.keeps_order = true;
  }
  const FilterRecord record = run_filter(search, scope, rounds, device);
  record_search(rounds.recorded_path(record.gave_up_int8), record.redone_queries,
                record.skipped_share);
}

// A test must not pass on another kernel than the one that it names.
void check_forced_path(const tuning::DeviceProfile& gpu) {
  const SearchPath forced = forced_path();
  const bool needs_mma = forced == SearchPath::Mma || forced == SearchPath::Skip ||
                         forced == SearchPath::Int8 || forced == SearchPath::Fused ||
                         forced == SearchPath::Nearest || forced == SearchPath::Pruned;
  TORCH_CHECK((gpu.has_mma || !needs_mma) && (gpu.has_wgmma || forced != SearchPath::Wgmma),
              "this build lacks the forced search path for this GPU");
}

}  // namespace

void search_on_cuda(PreparedSearch& prepared, cuda::Device device) {
  const SearchRequest& request = prepared.request();
  const tuning::DeviceProfile gpu = gpu_profile(device.index);
  check_forced_path(gpu);
  visit_dtype(request.query.rows, [&]<class T>(T) {
    const auto shape = tuning::SearchShape::of(prepared.search<T>(), request.is_rough);
    const SearchPath path = tuning::choose_path(shape, gpu, forced_path());
    if (path == SearchPath::Fused) return run_fused(prepared.search<float>(), device);
    prepared.add_cosine_norms();
    const bool is_filter = path == SearchPath::Mma || path == SearchPath::Wgmma;
    const bool packs = is_filter || path == SearchPath::Nearest || path == SearchPath::Pruned;
    if (packs && request.metric == Metric::InnerProduct) prepared.add_query_norms();
    if (is_filter) {
      search_filtered(prepared.search<T>(), tuning::choose_rounds(shape, path, forced_path()),
                      request.query.rows, device);
      return;
    }
    if ((path == SearchPath::Direct || path == SearchPath::Matrix) && tuning::padding_pays(shape)) {
      prepared.pad_rows_to(cuda::kVecSize);
    }
    const Search<T> search = prepared.search<T>();
    if (path == SearchPath::Sweep) run_cuda_sweep(search, request.query.rows);
    if (path == SearchPath::Spatial) run_cuda_spatial_search(search, request.query.rows, device);
    if (path == SearchPath::Nearest) {
      run_nearest(prepared.search<float>(), tuning::nearest_splits(shape, gpu));
    }
    if (path == SearchPath::Pruned) run_pruned(prepared.search<float>(), gpu.has_wgmma, device);
    if (path == SearchPath::Stream) run_stream(search);
    if (path == SearchPath::Matrix) run_matrix(search, device);
    if (path == SearchPath::Direct) run_direct(search, {}, device);
    record_search(path);
  });
}

}  // namespace torch_knn
