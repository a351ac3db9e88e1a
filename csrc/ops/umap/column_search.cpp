// The exact search under the metrics that only UMAP has: blocks of distances, and a selection.

#include "kernels/common/umap/column_metrics.h"
#include "ops/umap/arguments.h"
#include "support/batch_layout.h"
#include "support/dispatch.h"
#include "support/parallel_for.h"
#include "support/progress.h"

namespace torch_knn::umap {
namespace {

constexpr int64_t kCpuBlockValues = 1 << 22;
constexpr int64_t kGpuBlockValues = 1 << 26;

template <ColumnMetric kMetric>
at::Tensor column_distances(const at::Tensor& query, const at::Tensor& corpus,
                            const at::Tensor& mask) {
  const int64_t runs = ceil_div(query.size(0), kQueryRun);
  const int64_t width = query.size(1);
  const at::Tensor packed = at::constant_pad_nd(query, {0, 0, 0, runs * kQueryRun - query.size(0)})
                                .reshape({runs, kQueryRun, width})
                                .mT()
                                .contiguous();
  const at::Tensor matrix = at::empty({runs * kQueryRun, corpus.size(0)}, query.options());
  visit_dtype(query, [&]<class T>(T) {
    parallel_for(query, runs * corpus.size(0), kQueryRun * width,
                 ColumnDistances<T, kMetric>{data_or_null<T>(packed), data_or_null<T>(corpus),
                                             data_or_null<bool>(mask), corpus.size(0), width,
                                             matrix.mutable_data_ptr<T>()});
  });
  return matrix.narrow(0, 0, query.size(0));
}

TensorPair column_search_host(bool is_meta, const at::Tensor& query, const at::Tensor& given_corpus,
                              c10::SymInt k, std::string_view metric,
                              const OptionalTensor& given_mask) {
  check_matrix({"query", query});
  check_matrix({"corpus", given_corpus});
  check_rows({"query", query}, {"corpus", given_corpus});
  check_working_dtype({"query", query}, {"corpus", given_corpus});
  TORCH_SYM_CHECK(k.sym_ge(0), "k must be at least 0, got ", k);
  TORCH_CHECK(metric == "hamming" || metric == "canberra" || metric == "braycurtis",
              "metric must be hamming, canberra or braycurtis, got '", metric, "'");
  const at::Tensor distances = at::empty_symint({query.sym_size(0), k}, query.options());
  const at::Tensor indices = at::empty_like(distances, at::kLong);
  if (is_meta || indices.numel() == 0) return {distances, indices};
  const at::Tensor corpus = given_corpus.contiguous();
  const int64_t n = query.size(0);
  const int64_t m = corpus.size(0);
  if (given_mask) check_values({"corpus_mask", *given_mask}, at::kBool, m, {"corpus", corpus});
  const at::Tensor mask = given_mask ? given_mask->contiguous() : at::Tensor();
  const auto measure = metric == "hamming"    ? column_distances<ColumnMetric::Hamming>
                       : metric == "canberra" ? column_distances<ColumnMetric::Canberra>
                                              : column_distances<ColumnMetric::BrayCurtis>;
  const int64_t block =
      round_up(ceil_div(query.is_cpu() ? kCpuBlockValues : kGpuBlockValues, m + 1), kQueryRun);
  const DevicePace pace(query, block * m * query.size(1));
  Progress progress("neighbours", n);
  for (int64_t first = 0; first < n; first += block) {
    const int64_t count = std::min(block, n - first);
    const Neighbors found = select_k(measure(query.narrow(0, first, count), corpus, mask), k);
    distances.narrow(0, first, count).copy_(found.distances);
    indices.narrow(0, first, count).copy_(found.indices);
    if (Progress::is_observed() && pace.has_caught_up(first / block + 1)) {
      progress.update(first + count);
    }
  }
  progress.finish();
  return {distances, indices};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_operator<&column_search_host>(
      library,
      "_umap_column_search(Tensor query, Tensor corpus, SymInt k, str metric, Tensor? corpus_mask) "
      "-> (Tensor, Tensor)");
}

}  // namespace torch_knn::umap
