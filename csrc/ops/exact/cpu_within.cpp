#include "kernels/cpu/select/selection.h"
#include "ops/exact/prepared.h"
#include "ops/exact/within.h"
#include "support/cpu_context.h"

namespace torch_knn {
namespace {

template <class T>
RowsWithin collect_on_cpu(PreparedSearch& prepared) {
  const at::Tensor& query = prepared.request().query.rows;
  const int64_t n = query.size(0);
  CpuScratch scratch;
  cpu::AllWithin<T> found = {std::pmr::vector<std::pmr::vector<Candidate<T>>>(n, &scratch)};
  if (prepared.has_work()) {
    prepared.add_cosine_norms();
    Search<T> search = prepared.search<T>();
    search.all_within = &found;
    search_on_cpu(search, query);
  }
  const at::Tensor nearest = std::get<0>(prepared.finish());
  const at::Tensor counts = at::empty({n}, query.options().dtype(at::kLong));
  std::ranges::transform(found.lists, counts.mutable_data_ptr<int64_t>(),
                         [](const auto& list) { return std::ssize(list); });
  const at::Tensor ends = counts.cumsum(0);
  const auto size = ends[-1].item<int64_t>();
  RowsWithin all = {counts, at::empty({size}, nearest.options()),
                    at::empty({size}, counts.options()), nearest.squeeze(1).isnan()};
  const auto* end_of = ends.const_data_ptr<int64_t>();
  auto* distances = all.distances.mutable_data_ptr<T>();
  auto* indices = all.indices.mutable_data_ptr<int64_t>();
  parallel_rows(n, size / n + 1, [&](Span rows) {
    for (int64_t row = rows.begin; row < rows.begin + rows.size; ++row) {
      int64_t place = end_of[row] - std::ssize(found.lists[row]);
      for (const Candidate<T> entry : found.lists[row]) {
        distances[place] = entry.rank;
        indices[place++] = entry.index;
      }
    }
  });
  return all;
}

}  // namespace

RowsWithin find_within_on_cpu(const SearchRequest& given) {
  SearchRequest request = given;
  request.k = 1;
  PreparedSearch prepared(request);
  RowsWithin all;
  visit_dtype(request.query.rows, [&]<class T>(T) { all = collect_on_cpu<T>(prepared); });
  return all;
}

}  // namespace torch_knn
