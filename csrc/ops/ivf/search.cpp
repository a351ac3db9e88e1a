// Chooses the probes, and hands runs of queries to a back end.

#include "ops/ivf/search.h"

#include <ATen/ops/empty.h>

#include <cmath>

#include "ops/index/search.h"
#include "ops/knn/request.h"
#include "support/batch_layout.h"
#include "support/no_cuda.h"

namespace torch_knn::ivf {
namespace {

constexpr int64_t kRunBytes = 512 << 20;
// A probe's distance, its list, and what grouping it takes.
constexpr int64_t kProbeBytes = 48;

at::Tensor flat(const at::Tensor& labels, at::ScalarType dtype) {
  return labels.defined() ? labels.to(dtype).contiguous() : labels;
}

int64_t queries_per_run(const ListSearch& search, [[maybe_unused]] bool on_cpu) {
  int64_t bytes = search.n_probe * kProbeBytes;
#ifdef TORCH_KNN_WITH_CUDA
  if (!on_cpu) bytes += cuda_bytes_per_query(search);
#endif
  return std::max<int64_t>(1, kRunBytes / bytes);
}

void scan(const ListSearch& search, bool on_cpu) {
  if (on_cpu) {
    scan_on_cpu(search);
    return;
  }
#ifdef TORCH_KNN_WITH_CUDA
  scan_on_cuda(search);
#else
  refuse_cuda();
#endif
}

}  // namespace

int64_t default_probes(const Index& index, int64_t k) {
  const int64_t n_lists = std::max<int64_t>(index.n_lists(), 1);
  const auto by_lists = static_cast<int64_t>(std::ceil(std::sqrt(n_lists) / 2));
  // By default a list has n_lists rows, and these hold 32 k. Slots vary with the layout, so they
  // count only where lists are far smaller.
  const int64_t list_rows = std::clamp<int64_t>(4 * index.capacity() / n_lists, 1, n_lists);
  const int64_t by_k = 32 * std::min(k, kMaxCapacity) / list_rows;
  // A centroid says less about its rows' products than about their distances.
  return std::max({int64_t{8}, by_lists, by_k}) *
         (index.kind.metric == Metric::InnerProduct ? 2 : 1);
}

Found search_lists(const Index& index, const at::Tensor& query, int64_t k, int64_t n_probe,
                   const Eligibility& eligibility) {
  at::DimVector shape(query.sizes());
  shape.back() = k;
  const at::Tensor distances = at::empty(shape, query.options());
  const at::Tensor ids = at::empty(shape, query.options().dtype(at::kLong));
  const at::Tensor slots = at::empty(shape, ids.options());
  if (ids.numel() == 0) return {distances, ids, slots};
  const at::Tensor rows = query.contiguous().flatten(0, -2);
  if (index.capacity() == 0 || index.n_lists() == 0) {
    mark_failed_queries(rows, distances.fill_(kInfinity<double>), ids.fill_(-1));
    return {distances, ids, slots.fill_(-1)};
  }

  const at::Tensor norms =
      index.kind.metric == Metric::Cosine ? inverse_norms_of(rows) : at::Tensor();
  const at::Tensor id_mask = flat(eligibility.id_mask, at::kBool);
  const at::Tensor id_group = flat(eligibility.id_group, at::kLong);
  const at::Tensor query_group = groups_by_row(eligibility.query_group, query);
  const ListSearch whole = {index.store(),
                            matrix_of<float>(rows, norms),
                            index.kind.metric,
                            nullptr,
                            std::min(n_probe, index.n_lists()),
                            data_or_null<int64_t>(query_group),
                            {data_or_null<bool>(id_mask), data_or_null<int64_t>(id_group)},
                            eligibility.id_limit,
                            eligibility.same_group,
                            eligibility.exclude_self ? 0 : -1,
                            {distances.mutable_data_ptr<float>(), ids.mutable_data_ptr<int64_t>(),
                             slots.mutable_data_ptr<int64_t>(), k}};

  // Under a distance, the list that a row is put in must be the first that it probes.
  const Metric probe_metric =
      whole.metric == Metric::InnerProduct ? whole.metric : index.kind.list_metric();
  const at::Tensor centroids = index.centroids();
  const int64_t count = rows.size(0);
  const int64_t run = ceil_div(count, ceil_div(count, queries_per_run(whole, rows.is_cpu())));
  for (int64_t first = 0; first < count; first += run) {
    const at::Tensor part = run == count ? rows : rows.slice(0, first, first + run);
    const at::Tensor probes =
        std::get<1>(search_rows(part, centroids, whole.n_probe, probe_metric));
    scan(whole.of_queries({first, part.size(0)}, probes.const_data_ptr<int64_t>()), rows.is_cpu());
  }
  // The GPU's kernels mark them as they write, since a launch counts in so short a search.
  if (rows.is_cpu()) mark_failed_queries(rows, distances, ids);
  return {distances, ids, slots};
}

}  // namespace torch_knn::ivf
