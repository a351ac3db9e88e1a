#include "ops/index/search.h"

#include "kernels/common/failed_queries.h"
#include "ops/index/tensors.h"
#include "ops/knn/request.h"
#include "support/batch_layout.h"
#include "support/each.h"

namespace torch_knn {
namespace {

void check_by_id(const char* name, const OptionalTensor& labels, Named index) {
  if (!labels) return;
  check_same_device({name, *labels}, index);
  TORCH_CHECK(labels->dim() == 1, name, " must have shape [ids], got ", labels->sym_sizes());
}

void check_labels(const IndexLabels& labels, const at::Tensor& query, Named index) {
  const auto& [mask, query_group, corpus_group, same_group] = labels;
  check_by_id("corpus_mask", mask, index);
  TORCH_CHECK(!mask || mask->scalar_type() == at::kBool, "corpus_mask must be bool, got ",
              mask->scalar_type());
  check_by_id("corpus_group", corpus_group, index);
  TORCH_CHECK(query_group.has_value() == corpus_group.has_value(),
              "query_group and corpus_group must be given together, got only ",
              query_group ? "query_group" : "corpus_group");
  TORCH_CHECK(!same_group || query_group, "same_group needs query_group, got None");
  if (corpus_group) check_integer({"corpus_group", *corpus_group});
  SearchSide(SearchSide::kQuery, query, {}, {}, query_group).check();
}

}  // namespace

c10::SymDimVector check_index_search(Named index, const c10::SymInt& width, const at::Tensor& query,
                                     const c10::SymInt& k, const IndexLabels& labels) {
  check_same_device({"query", query}, index);
  c10::SymDimVector shape = check_rows({"query", query}, {"query", query});
  check_index_width({"query", query}, width);
  TORCH_CHECK(query.scalar_type() == at::kFloat, "query must be float32, got ",
              query.scalar_type());
  TORCH_SYM_CHECK(k.sym_ge(0), "k must be at least 0, got ", k);
  check_labels(labels, query, index);
  shape.append({query.sym_size(-2), k});
  return shape;
}

at::Tensor groups_by_row(const at::Tensor& query_group, const at::Tensor& query) {
  if (!query_group.defined()) return {};
  return query_group.expand(query.sizes().slice(0, query.dim() - 1)).to(at::kLong).contiguous();
}

void check_covers(const char* name, int64_t covered, int64_t highest_id) {
  TORCH_CHECK(highest_id < covered, name, " must cover every id in the index (0 to ", highest_id,
              "), got ", covered, " rows");
}

void mark_failed_queries(const at::Tensor& query, const at::Tensor& distances,
                         const at::Tensor& indices) {
  const Matrix<float> rows = matrix_of<float>(query);
  const Items one_item = {{1, rows.rows, nullptr}, {1, 0, nullptr}, nullptr, nullptr};
  for_each(query, rows.rows, 8,
           MarkFailedQueries<float>{rows,
                                    {},
                                    one_item,
                                    nullptr,
                                    nullptr,
                                    distances.mutable_data_ptr<float>(),
                                    indices.mutable_data_ptr<int64_t>(),
                                    indices.size(-1)});
}

TensorPair IndexSearch::run(const at::Tensor& query, const c10::SymInt& k,
                            const OptionalTensor& corpus, OptionalSize shortlist) const {
  check_dense({"query", query});
  const bool is_double = working_dtype({"query", query}, {"query", query}) == at::kDouble;
  TORCH_CHECK(corpus || !shortlist, "shortlist needs corpus, got None");
  if (!corpus && !is_double) {
    Found found = select(query.to(at::kFloat), k, {});
    return {std::move(found.distances), std::move(found.ids)};
  }
  const at::Tensor single = query.detach().to(at::kFloat);
  if (!corpus) {
    const Found found = select(single, k, {});
    const auto [rows, indices] = stored_rows(found.places);
    auto [distances, ids] =
        merge_neighbors({neighbor_distance(query, rows, indices, metric)}, {found.ids}, k);
    return {std::move(distances), std::move(ids)};
  }

  check_rows({"query", query}, {"corpus", *corpus});
  TORCH_CHECK(corpus->dim() == 2, "corpus must have shape [ids, columns], got ",
              corpus->sym_sizes());
  TORCH_SYM_CHECK(k.sym_ge(0), "k must be at least 0, got ", k);
  if (shortlist) {
    TORCH_SYM_CHECK(shortlist->sym_ge(k), "shortlist must be at least k (", k, "), got ",
                    *shortlist);
  }
  const Operands operands({"query", query}, {"corpus", *corpus}, metric, 2);
  const at::Tensor listed =
      select(single, std::move(shortlist).value_or(is_rough ? 4 * k + 24 : 2 * k + 8),
             corpus->sym_size(0))
          .ids;
  const at::Tensor scores =
      call_pair_distance(operands.query.detach(), operands.corpus.detach(), listed, metric, 2);
  at::Tensor ids = merge_neighbors({scores}, {listed}, k).indices;
  return {call_pair_distance(operands.query, operands.corpus, ids, metric, 2), std::move(ids)};
}

}  // namespace torch_knn
