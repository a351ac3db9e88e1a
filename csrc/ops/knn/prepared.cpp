#include "ops/knn/prepared.h"

#include <ATen/ops/empty.h>

namespace torch_knn {
namespace {

// Offsets that kernels can trust. Only on the CPU can they be checked without waiting.
at::Tensor safe_offsets(const SearchSide& side, const char* name) {
  const int64_t rows = side.rows.size(0);
  at::Tensor ptr = side.ptr.to(at::kLong).contiguous();
  if (!ptr.is_cpu()) return std::get<0>(ptr.clamp(0, rows).cummax(0));
  const auto* offsets = ptr.const_data_ptr<int64_t>();
  for (int64_t i = 0; i < ptr.numel(); ++i) {
    TORCH_CHECK(offsets[i] >= (i == 0 ? 0 : offsets[i - 1]) && offsets[i] <= rows, name,
                " must be non-decreasing and within [0, ", rows, "], got ", offsets[i],
                " at position ", i);
  }
  return ptr;
}

BatchLayout ragged_layout(const SearchSide& query, const SearchSide& corpus) {
  const bool shared = corpus.ptr.is_same(query.ptr) && corpus.rows.size(0) == query.rows.size(0);
  const at::Tensor query_ptr = safe_offsets(query, shared ? "ptr" : query.names.ptr);
  return BatchLayout::ragged(query.rows, corpus.rows, query_ptr,
                             shared ? query_ptr : safe_offsets(corpus, corpus.names.ptr));
}

}  // namespace

PreparedSearch::PreparedSearch(const SearchRequest& request) : request_(request) {
  const at::Tensor& query = request.query.rows;
  const at::Tensor& corpus = request.corpus.rows;
  distances_ = at::empty_symint(request.check(), query.options());
  indices_ = at::empty(distances_.sizes(), query.options().dtype(at::kLong));

  const bool ragged = request.query.ptr.defined();
  if (ragged) layout_ = ragged_layout(request.query, request.corpus);
  has_work_ =
      indices_.numel() > 0 && corpus.size(-2) > 0 && !(ragged && request.query.ptr.numel() == 1);
  // Kernels write every row of every item, but a ragged batch may leave rows in none.
  if (ragged || !has_work_) {
    distances_.fill_(rank_of(kInfinity<double>, request.largest));
    indices_.fill_(-1);
  }
  if (!has_work_) return;

  query_ = input_of(request.query, query.contiguous());
  corpus_ = input_of(request.corpus, corpus.is_same(query) ? query_.rows : corpus.contiguous());
  if (ragged) return;
  const bool one_corpus = c10::multiply_integers(batch_shape(corpus)) == 1;
  if (one_corpus && !request.exclude_self) {
    // As a single item, all the queries share each pass over the corpus.
    layout_ = BatchLayout::dense(query_.rows.flatten(0, -2), corpus, {});
  } else {
    layout_ = BatchLayout::dense(query, corpus, indices_.sizes().slice(0, indices_.dim() - 2));
  }
}

PreparedSearch::Input PreparedSearch::input_of(const SearchSide& side,
                                               const at::Tensor& contiguous_rows) {
  const auto per_row = [&](const at::Tensor& labels, at::ScalarType dtype) {
    if (!labels.defined()) return labels;
    return labels.to(dtype).expand(side.rows.sizes().slice(0, side.rows.dim() - 1)).contiguous();
  };
  return {contiguous_rows, per_row(side.mask, at::kBool), per_row(side.group, at::kLong), {}};
}

void PreparedSearch::add_inverse_norms(at::Tensor (*inverse_norms)(const at::Tensor&),
                                       bool of_corpus_too) {
  query_.inverse_norms = inverse_norms(query_.rows);
  if (!of_corpus_too) return;
  corpus_.inverse_norms =
      corpus_.rows.is_same(query_.rows) ? query_.inverse_norms : inverse_norms(corpus_.rows);
}

}  // namespace torch_knn
