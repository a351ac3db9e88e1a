// PointNet++'s ball query: the first k rows, by index, whose squared distance is below a bound.

#include "kernels/cpu/distance/measure.h"
#include "kernels/cuda/points/points.h"
#include "ops/exact/prepared.h"
#include "support/dispatch.h"
#include "support/parallel_for.h"

namespace torch_knn {
namespace {

template <class T>
void find_on_cpu(const Search<T>& search) {
  const cpu::Measure<T> measure(search.metric, search.query.width, instruction_set());
  const auto find = [&](int64_t output) {
    const Item item = search.items[search.items.output.part_of(output)];
    if (!search.query_labels.takes_part(item.query_row(output))) return;
    cpu::PairReader<T> rows(search, instruction_set());
    const Row<T> query = rows.query[item.query_row(output)];
    for (int64_t index = 0, found = 0; index < item.corpus.size && found < search.k; ++index) {
      const int64_t row = item.corpus.begin + index;
      if (search.corpus_labels.takes_part(row) &&
          measure.sum(query, rows.corpus[row]) < search.radius) {
        search.indices[output * search.k + found++] = index;
      }
    }
  };
  parallel_rows(search.items.output.total_size(), search.items.corpus.max_size * search.query.width,
                [&](Span span) {
                  for (int64_t i = 0; i < span.size; ++i) find(span.begin + i);
                });
}

at::Tensor first_within_host(bool is_meta, const at::Tensor& query, const at::Tensor& corpus,
                             double bound, c10::SymInt k, const OptionalTensor& query_mask,
                             const OptionalTensor& corpus_mask,
                             const OptionalTensor& traced_bound) {
  const SearchRequest request = {
      .query = {SearchSide::kQuery, query, {}, query_mask},
      .corpus = {SearchSide::kCorpus, corpus, {}, corpus_mask},
      .k = std::move(k),
      .metric = check_operands({"query", query}, {"corpus", corpus}, "sqeuclidean", 2),
      .radius = traced_bound && !is_meta ? traced_bound->item<double>() : bound};
  if (is_meta) return std::get<1>(request.empty_results());
  const PreparedSearch prepared(request);
  at::Tensor indices = std::get<1>(prepared.result()).fill_(-1);
  if (!prepared.has_work()) return indices;
  visit_dtype(query, [&]<class T>(T) {
    if (query.is_cpu()) return find_on_cpu(prepared.search<T>());
    on_cuda([&](auto device) { cuda::launch_first_within(prepared.search<T>(), device); });
  });
  return indices;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_operator<&first_within_host>(
      library,
      "_first_within(Tensor query, Tensor corpus, float bound, SymInt k, "
      "Tensor? query_mask, Tensor? corpus_mask, Tensor? traced_bound=None) -> Tensor");
}

}  // namespace torch_knn
