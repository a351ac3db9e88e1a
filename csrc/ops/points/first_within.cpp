// PointNet++'s ball query: the first k rows, by index, that lie within a radius.

#include <cmath>

#include "kernels/cpu/distance/measure.h"
#include "kernels/cuda/points/points.h"
#include "ops/exact/prepared.h"
#include "ops/points/ranges.h"
#include "ops/spatial/spatial.h"
#include "support/diagnostics.h"
#include "support/traced_float.h"
#include "tuning/point_paths.h"

namespace torch_knn {
namespace {

// With `gave_up`, a query stops and says so there when rows in its ball turn out to be rare.
template <class T>
void scan_in_order_on_cpu(const Search<T>& search, bool* gave_up) {
  const cpu::Measure<T> measure(search.metric, search.query.width, instruction_set());
  const Partition& outputs = search.items.output;
  const int64_t patience = tuning::ball_rows_per_hit(search.query.width);
  const auto find = [&](int64_t output) {
    const int64_t part = outputs.part_of(output);
    if (part < 0 || part == outputs.count) return;
    const Item item = search.items[part];
    if (!search.query_labels.takes_part(item.query_row(output))) return;
    cpu::PairReader<T> rows(search, instruction_set());
    const Row<T> query = rows.query[item.query_row(output)];
    for (int64_t index = 0, found = 0; index < item.corpus.size && found < search.k; ++index) {
      if (gave_up && index > patience * (found + 2)) {
        gave_up[output] = true;
        return;
      }
      const int64_t row = item.corpus.begin + index;
      if (search.corpus_labels.takes_part(row) &&
          measure.sum(query, rows.corpus[row]) <= search.radius) {
        search.indices[output * search.k + found++] = item.index_base + index;
      }
    }
  };
  parallel_rows(outputs.total_size(), search.items.corpus.mean_size() * search.query.width,
                [&](Span span) {
                  for (int64_t i = 0; i < span.size; ++i) find(span.begin + i);
                });
}

// The mask has an entry for each row of the result.
SearchRequest only_where(SearchRequest request, const at::Tensor& mask) {
  at::Tensor& rows = request.query.rows;
  rows = rows.expand(at::infer_size_dimvector(mask.unsqueeze(-1).sizes(), rows.sizes()));
  request.query.mask = mask;
  return request;
}

// Calls run(search, indices) if there is anything to find.
template <class Run>
at::Tensor indices_from(const SearchRequest& request, const Run& run) {
  const PreparedSearch prepared(request);
  at::Tensor indices = std::get<1>(prepared.result());
  if (!prepared.has_work()) return indices;
  visit_dtype(request.query.rows, [&]<class T>(T) {
    Search<T> search = prepared.search<T>();
    search.ties_within_radius = true;
    run(search, indices);
  });
  return indices;
}

template <class T>
void search_tree(const Search<T>& search, const at::Tensor& indices) {
  if (indices.is_cpu()) return run_cpu_spatial_search(search, indices);
  on_cuda([&](auto device) { run_cuda_spatial_search(search, indices, device); });
}

template <class T>
void scan_in_order(const Search<T>& search, const at::Tensor& indices, const at::Tensor& gave_up) {
  indices.fill_(-1);
  if (indices.is_cuda()) {
    return on_cuda([&](auto device) { cuda::launch_first_within(search, device); });
  }
  scan_in_order_on_cpu(search, gave_up.defined() ? gave_up.mutable_data_ptr<bool>() : nullptr);
}

// Large balls fill early in the rows' order, so the CPU tries that even where it has a tree.
at::Tensor search_by_index(const SearchRequest& request) {
  at::Tensor gave_up;
  at::Tensor found = indices_from(request, [&](const auto& search, const at::Tensor& indices) {
    if (tuning::ball_uses_tree(tuning::SearchShape::of(search), indices.is_cpu(), forced_path())) {
      if (indices.is_cuda() || forced_path() == SearchPath::Spatial) {
        return search_tree(search, indices);
      }
      gave_up = at::zeros(indices.sizes().slice(0, indices.dim() - 1), at::kBool);
    }
    scan_in_order(search, indices, gave_up);
  });
  if (!gave_up.defined() || !gave_up.any().item<bool>()) return found;
  const at::Tensor by_tree = indices_from(
      only_where(request, gave_up),
      [](const auto& search, const at::Tensor& indices) { search_tree(search, indices); });
  return at::where(gave_up.unsqueeze(-1), by_tree, found);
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
      .radius = just_below(TracedFloat(bound, traced_bound).value(is_meta), query),
      .marks_failed_queries = false};
  return is_meta ? std::get<1>(request.empty_results()) : find_first_within(request);
}

}  // namespace

double just_below(double bound, const at::Tensor& rows) {
  if (rows.scalar_type() == at::kDouble) return std::nextafter(bound, -kInfinity<double>);
  return std::nextafter(static_cast<float>(bound), -kInfinity<float>);
}

at::Tensor find_first_within(const SearchRequest& request) {
  const at::Tensor& query = request.query.rows;
  if (query.size(-1) <= kWideSpace || request.k == 0) return search_by_index(request);
  // The ordinary search of wide rows is far quicker, and it finds all of a ball that is not full.
  const at::Tensor nearest = std::get<1>(search_on_device(request));
  const at::Tensor is_full = nearest.select(-1, -1).ge(0);
  const at::Tensor sorted =
      std::get<0>(nearest.masked_fill(nearest.lt(0), kLargest<int64_t>).sort(-1));
  return at::where(is_full.unsqueeze(-1), search_by_index(only_where(request, is_full)),
                   sorted.masked_fill(nearest.lt(0), -1));
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_operator<&first_within_host>(
      library,
      "_first_within(Tensor query, Tensor corpus, float bound, SymInt k, "
      "Tensor? query_mask, Tensor? corpus_mask, Tensor? traced_bound=None) -> Tensor");
}

}  // namespace torch_knn
