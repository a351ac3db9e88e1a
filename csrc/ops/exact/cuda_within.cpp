#include <algorithm>

#include "kernels/cuda/exact/filter/within.h"
#include "ops/exact/cuda_round.h"
#include "ops/exact/prepared.h"
#include "ops/exact/within.h"
#include "support/diagnostics.h"
#include "tuning/workspace.h"

namespace torch_knn {
namespace {

template <class T>
RadiusShortlists read_hit_lists(const cuda::FilterWork<T>& work, int64_t most_hits,
                                const at::Tensor& like, cuda::Device device) {
  const int64_t first = work.chunk.first_block * cuda::kBlockSlots;
  const int64_t queries = std::min(work.chunk.slot_count(), work.search.query.rows - first);
  const at::TensorOptions options = like.options().dtype(at::kLong);
  const at::Tensor ends = at::empty({queries}, options);
  RadiusShortlists lists = {first, at::empty({queries}, options.dtype(at::kBool)), {}, {}};
  cuda::HitTable table = {queries,
                          most_hits,
                          lists.is_listed.mutable_data_ptr<bool>(),
                          ends.mutable_data_ptr<int64_t>(),
                          nullptr,
                          nullptr};
  cuda::launch_count_hit_lines(work.chunk, table, device);
  const auto lines = ends.cumsum_(0)[-1].item<int64_t>();
  lists.queries = at::empty({lines}, options);
  lists.indices = at::empty({lines, cuda::kWarp}, options);
  table.slots = lists.queries.mutable_data_ptr<int64_t>();
  table.indices = lists.indices.mutable_data_ptr<int64_t>();
  cuda::launch_write_hit_lines(work, table, device);
  return lists;
}

template <class T>
void collect_within(const Search<T>& search, int64_t most_hits, bool uses_wgmma,
                    c10::function_ref<void(const RadiusShortlists&)> take, const at::Tensor& like,
                    cuda::Device device) {
  using namespace cuda;  // NOLINT(google-build-using-namespace)
  const Scope scope = Scope::of(search.items);
  FilterRound<T> round(
      {search, {}, {}, {}, scope, {}, {}},
      {Packing::Fp16, uses_wgmma, /*has_two_phases=*/false, /*reports_progress=*/false}, device);
  const int64_t capacity = std::min(most_hits, round.plan().tiles * kHitMasksPerTile);
  // A hit mask with its score, and a hit's index and distance.
  const int64_t slot_bytes =
      capacity * int64_t{sizeof(HitMask) + sizeof(float)} +
      std::min(most_hits, search.corpus.rows) * int64_t{sizeof(int64_t) + sizeof(T)};
  const int64_t total = scope.block_count();
  const int64_t most_blocks = std::max<int64_t>(
      tuning::kWorkspaceBytes / (round.plan().block_bytes() + kBlockSlots * slot_bytes), 1);
  const int64_t per_chunk = ceil_div(total, ceil_div(total, most_blocks));
  round.prepare({}, per_chunk);

  FilterWork<T> work = round.work();
  Chunk& chunk = work.chunk;
  Scratch scratch;
  chunk.list_capacity = static_cast<int>(capacity);
  chunk.hit_masks = scratch.take<HitMask>(chunk.slot_count() * capacity);
  chunk.hit_scores = scratch.take<float>(chunk.slot_count() * capacity);
  for (; chunk.first_block < total; chunk.first_block += per_chunk) {
    chunk.blocks = static_cast<int>(std::min(per_chunk, total - chunk.first_block));
    launch_pack_queries(work, {}, device);
    launch_open_within(work, device);
    Scan scan = {Pass::Collect, work.corpus, chunk};
    scan.grid = round.plan().chunk(chunk.blocks).grids[1];
    launch_scan(scan, uses_wgmma, device);
    take(read_hit_lists(work, most_hits, like, device));
  }
}

}  // namespace

void shortlist_within(const SearchRequest& given, int64_t most_hits,
                      c10::function_ref<void(const RadiusShortlists&)> take, cuda::Device device) {
  if (!given.metric.is_product() || given.query.ptr.defined()) return;
  SearchRequest request = given;
  request.k = 1;
  PreparedSearch prepared(request);
  if (!prepared.has_work()) return;
  visit_dtype(request.query.rows, [&]<class T>(T) {
    const SearchPath path = tuning::choose_range_path(tuning::SearchShape::of(prepared.search<T>()),
                                                      gpu_profile(device.index), forced_path());
    if (path == SearchPath::Direct) return;
    prepared.add_cosine_norms();
    if (request.metric == Metric::InnerProduct) prepared.add_query_norms();
    collect_within(prepared.search<T>(), most_hits, path == SearchPath::Wgmma, take,
                   request.query.rows, device);
    record_search(path);
  });
}

}  // namespace torch_knn
