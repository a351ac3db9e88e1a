#include "kernels/common/sparse/tiles.h"
#include "ops/sparse/sparse.h"
#include "support/batch_layout.h"
#include "support/dispatch.h"
#include "support/parallel_for.h"
#include "support/progress.h"

namespace torch_knn::sparse {
namespace {

// Sorting the corpus costs about as much as merging it with this many queries.
constexpr int64_t kMaxMergedQueries = 4;
// Of the matrix that is selected from at a time.
constexpr int64_t kCpuChunkValues = 1 << 20;
constexpr int64_t kGpuChunkValues = 1 << 26;

struct InvertedCorpus {
  at::Tensor rows;
  at::Tensor values;
  at::Tensor begins;
  at::Tensor ends;

  Postings view() const {
    return {data_or_null<int32_t>(rows), data_or_null<double>(values),
            data_or_null<int64_t>(begins), data_or_null<int64_t>(ends)};
  }
};

// Nothing here has an entry for each column, of which there may be billions.
InvertedCorpus invert(const Operands& operands) {
  const Csr& corpus = operands.corpus.given;
  const auto [columns, order] = corpus.columns.sort(std::optional<bool>(true), 0, false);
  const at::Tensor& asked = operands.query.given.columns;
  return {at::repeat_interleave(corpus.offsets.diff()).to(at::kInt).take(order),
          operands.corpus.values.take(order), at::searchsorted(columns, asked),
          at::searchsorted(columns, asked, /*out_int32=*/false, /*right=*/true)};
}

}  // namespace

at::Tensor choose_neighbors(const Operands& operands, int64_t k, bool largest,
                            const Eligibility& eligible) {
  const int64_t n = operands.query.sizes.numel();
  const int64_t m = operands.corpus.sizes.numel();
  const c10::DeviceGuard device(operands.distance_options.device());
  at::Tensor indices = at::full({n, k}, -1, operands.distance_options.dtype(at::kLong));
  if (indices.numel() == 0 || m == 0) return indices;
  const InvertedCorpus inverted = n > kMaxMergedQueries ? invert(operands) : InvertedCorpus{};
  const bool is_cpu = indices.is_cpu();
  const int64_t chunk = std::min(n, is_cpu ? ceil_div(kCpuChunkValues, m) * at::get_num_threads()
                                           : ceil_div(kGpuChunkValues, m));
  const at::Tensor matrix = at::empty({chunk, m}, operands.distance_options);
  const DevicePace pace(indices, 64 * chunk * m);
  Progress progress("neighbours", n);
  for (int64_t first = 0; first < n; first += chunk) {
    const int64_t queries = std::min(chunk, n - first);
    visit_dtype(matrix, [&]<class T>(T) {
      parallel_for_teams(
          indices, queries * ceil_div(m, is_cpu ? kCpuTileRows : kGpuTileRows),
          8 * std::min<int64_t>(m, kCpuTileRows),
          DistanceTiles<T>{operands.measure<T>(), inverted.view(), eligible.query, eligible.corpus,
                           eligible.same_group, eligible.exclude_self, first, queries,
                           matrix.mutable_data_ptr<T>()});
    });
    indices.narrow(0, first, queries)
        .copy_(call_operator<"_select_k">(matrix.narrow(0, 0, queries), c10::SymInt(k), largest,
                                          false, OptionalTensor()));
    if (pace.has_caught_up(first / chunk + 1)) progress.update(first + queries);
  }
  progress.finish();
  return indices;
}

}  // namespace torch_knn::sparse
