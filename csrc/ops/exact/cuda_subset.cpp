#include "kernels/cuda/exact/subset.h"
#include "ops/exact/cuda_paths.h"
#include "ops/exact/subset.h"
#include "support/batch_layout.h"
#include "support/diagnostics.h"
#include "support/parallel_for.h"
#include "tuning/exact_paths.h"

namespace torch_knn {

GatheredRows list_unmasked(const at::Tensor& like, const bool* mask, int64_t count,
                           RowList queries) {
  GatheredRows rows(like, mask != nullptr ? count : 0);
  parallel_for(like, mask != nullptr ? count : 1, 1,
               cuda::ListUnmasked{queries, mask, count, rows.list()});
  return rows;
}

void SubsetSearch::run_on_cuda(const GatheredRows& queries, const SearchResult& results,
                               cuda::Device device) const {
  const int64_t n = query.size(0);
  const int64_t m = rows.size(0);
  const bool is_cosine = metric == Metric::Cosine;
  const at::Tensor norms = is_cosine && !row_norms.defined() ? inverse_norms_of(rows) : row_norms;
  const at::Tensor query_norms = metric.is_spatial() ? at::Tensor() : inverse_norms_of(query);
  const auto& [distances, indices] = results;
  const Search<float> whole = {rows_view<float>(query, query_norms),
                               typed_rows<float>(rows, norms),
                               {nullptr, data_or_null<int64_t>(query_group)},
                               {data_or_null<bool>(row_mask), data_or_null<int64_t>(row_group)},
                               {{1, n, nullptr}, {1, m, nullptr}, nullptr, nullptr},
                               indices.size(1),
                               metric,
                               same_group,
                               /*largest=*/false,
                               /*exclude_self=*/false,
                               kInfinity<float>,
                               distances.mutable_data_ptr<float>(),
                               indices.mutable_data_ptr<int64_t>()};
  const SearchPath path = tuning::choose_subset_path(tuning::SearchShape::of(whole),
                                                     gpu_profile(device.index), forced_path());
  if (path == SearchPath::Direct) {
    const Fallback fallback(whole);
    parallel_for(query, n, 1, cuda::ListForDirect{queries.list(), n, fallback.list});
    run_direct(whole, fallback.list, device);
    return;
  }
  const GatheredRows unmasked = list_unmasked(query, whole.corpus_labels.mask, m, queries.list());
  const cuda::Scope scope = {{1, n, queries.list().offsets},
                             {1, m, unmasked.list().offsets},
                             nullptr,
                             queries.list().rows,
                             row_mask.defined() ? unmasked.list().rows : nullptr};
  // Most calls list no query, so they launch only the one round.
  const tuning::FilterRounds all =
      tuning::choose_rounds(tuning::SearchShape::of(whole), path, forced_path());
  run_filter(whole, scope, {.uses_wgmma = all.uses_wgmma, .has_two_phases = all.has_two_phases},
             device);
}

}  // namespace torch_knn
