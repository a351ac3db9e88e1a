// Hands queries and their probes to a back end.

#include "ops/index/ivf/search.h"

#include "support/batch_layout.h"
#include "support/cuda_context.h"
#include "support/parallel_for.h"
#include "tuning/list_plan.h"
#include "tuning/workspace.h"

namespace torch_knn::ivf {
namespace {

constexpr int64_t kRunBytes = tuning::workspace_share(2, 3);
constexpr int64_t kScratchShare = 8;
// What the search of the centroids takes for each probe.
constexpr int64_t kNearestListBytes = 32;

}  // namespace

ListSearch Request::for_kernels(const Found& found, const at::Tensor& norms) const {
  Store store = index.store();
  store.estimates = makes_shortlists && store.storage == Storage::Rabitq;
  return {
      .store = store,
      .query = rows_view<float>(queries.rows, norms),
      .metric = index.kind.metric,
      .probes = nullptr,
      .n_probe = 0,
      .query_labels = {nullptr, data_or_null<int64_t>(queries.query_group)},
      .id_labels = {data_or_null<bool>(queries.id_mask), data_or_null<int64_t>(queries.id_group)},
      .id_limit = id_limit,
      .same_group = queries.same_group,
      .first_own_id = exclude_self ? 0 : -1,
      .output = {found.ids.defined() ? found.results() : IndexResults{}}};
}

int64_t scratch_bytes(const Index& index, int64_t usual_bytes) {
  return std::max(usual_bytes, static_cast<int64_t>(index.codes.nbytes()) / kScratchShare);
}

int64_t queries_per_run(const Request& request, int64_t query_bytes, int64_t usual_bytes) {
  const int64_t bytes = scratch_bytes(request.index, usual_bytes);
  const int64_t count = request.queries.size();
  return ceil_div(count, ceil_div(count, std::max<int64_t>(1, bytes / query_bytes)));
}

int64_t bytes_per_query(const ListSearch& search, const at::Tensor& like) {
  const int64_t set_bytes =
      like.is_cpu() ? 0 : tuning::ListPlan(search, gpu_profile(like.device().index())).set_bytes();
  return search.n_probe * kProbeBytes + search.mean_room() * set_bytes +
         (search.store.guests ? search.store.n_lists : 0);
}

at::Tensor start_visits(ListSearch& search, const at::Tensor& like) {
  if (!search.store.guests) return {};
  at::Tensor visits =
      at::zeros({search.query.rows, search.store.n_lists}, like.options().dtype(at::kByte));
  search.visits = visits.mutable_data_ptr<uint8_t>();
  return visits;
}

void scan(const ListSearch& search, const at::Tensor& like) {
  if (search.visits) {
    parallel_for_teams(like, search.query.rows, search.n_probe, NoteVisits{search});
  }
  if (like.is_cpu()) return scan_on_cpu(search);
  on_cuda([&](auto device) { scan_on_cuda(search, device); });
}

Found search_lists(const Request& request, int64_t k, int64_t n_probe) {
  const Index& index = request.index;
  const at::Tensor& rows = request.queries.rows;
  Found found = Found::allocate(request.queries, k);
  const at::Tensor norms =
      index.kind.metric == Metric::Cosine ? inverse_norms_of(rows) : at::Tensor();
  ListSearch whole = request.for_kernels(found, norms);
  whole.n_probe = std::min(n_probe, index.n_lists());

  // Under a distance, the list that a row is put in must be the first that it probes.
  const Metric probe_metric =
      whole.metric == Metric::InnerProduct ? whole.metric : index.kind.list_metric();
  const at::Tensor centroids = index.centroids();
  const int64_t count = rows.size(0);
  const int64_t bytes = bytes_per_query(whole, rows) + whole.n_probe * kNearestListBytes;
  const int64_t run = queries_per_run(request, bytes, kRunBytes);
  for (int64_t first = 0; first < count; first += run) {
    const at::Tensor part = run == count ? rows : rows.slice(0, first, first + run);
    const at::Tensor probes =
        std::get<1>(search_rows(part, centroids, whole.n_probe, probe_metric));
    ListSearch search = whole.of_queries({first, part.size(0)}, probes.const_data_ptr<int64_t>());
    const at::Tensor visits = start_visits(search, rows);
    scan(search, rows);
  }
  // The GPU's kernels mark them as they write, since a launch counts in so short a search.
  if (rows.is_cpu()) found.mark_failed(request.queries);
  return found;
}

}  // namespace torch_knn::ivf
