#include "ops/exact/prepared.h"

#include "kernels/common/exact/failed_queries.h"
#include "support/parallel_for.h"

namespace torch_knn {

PreparedSearch::PreparedSearch(const SearchRequest& request) : request_(request) {
  const at::Tensor& query = request.query.rows;
  const at::Tensor& corpus = request.corpus.rows;
  std::tie(distances_, indices_) = request.empty_results();

  const bool ragged = request.query.ptr.defined();
  if (ragged) layout_ = request.ragged_layout();
  has_work_ =
      indices_.numel() > 0 && corpus.size(-2) > 0 && !(ragged && request.query.ptr.numel() == 1);
  // Kernels write every row of every item, but a ragged batch may leave rows in none.
  if (ragged || !has_work_) {
    distances_.fill_(rank_of(kInfinity<double>, request.largest));
    indices_.fill_(-1);
  }
  if (indices_.numel() == 0) return;

  query_ = input_of(request.query, KernelRows(query, request.metric));
  const bool is_one_side = corpus.is_same(query) &&
                           request.corpus.mask.is_same(request.query.mask) &&
                           request.corpus.group.is_same(request.query.group);
  corpus_ = is_one_side ? query_
                        : input_of(request.corpus, corpus.is_same(query)
                                                       ? query_.rows
                                                       : KernelRows(corpus, request.metric));
  if (ragged) return;
  const bool one_corpus = c10::multiply_integers(batch_shape(corpus)) == 1;
  if (one_corpus && !request.exclude_self) {
    // As a single item, all the queries share each pass over the corpus.
    layout_ = BatchLayout::dense(query_.rows.values.flatten(0, -2), corpus, {});
  } else {
    layout_ = BatchLayout::dense(query, corpus, indices_.sizes().slice(0, indices_.dim() - 2));
  }
}

SearchResult PreparedSearch::finish() const {
  if (!request_.marks_failed_queries || indices_.numel() == 0) return result();
  const at::Tensor query_ptr = request_.query.unchecked_offsets();
  const at::Tensor corpus_ptr = request_.corpus.unchecked_offsets();
  const int64_t k = indices_.size(-1);
  visit_dtype(distances_, [&]<class T>(T) {
    TypedRows<T> query = typed_rows<T>(query_.rows.values);
    if (request_.metric.is_binary()) query.width = 0;
    parallel_for(
        indices_, indices_.numel() / k, 8,
        MarkFailedQueries<T>{query,
                             query_.labels(),
                             layout_.items(),
                             {data_or_null<int64_t>(query_ptr), data_or_null<int64_t>(corpus_ptr)},
                             distances_.mutable_data_ptr<T>(),
                             indices_.mutable_data_ptr<int64_t>(),
                             k});
  });
  return result();
}

void PreparedSearch::pad_rows_to(int64_t multiple) {
  at::Tensor& query = query_.rows.values;
  at::Tensor& corpus = corpus_.rows.values;
  const int64_t missing = round_up(query.size(-1), multiple) - query.size(-1);
  // Strided rows may have been copied twice already, which is all that the contract allows.
  if (missing == 0 || !request_.query.rows.is_contiguous() ||
      !request_.corpus.rows.is_contiguous()) {
    return;
  }
  const bool is_one = corpus.is_same(query);
  query = at::constant_pad_nd(query, {0, missing}).contiguous();
  corpus = is_one ? query : at::constant_pad_nd(corpus, {0, missing}).contiguous();
}

PreparedSearch::Input PreparedSearch::input_of(const SearchSide& side, const KernelRows& rows) {
  return {rows, side.for_each_row(side.mask, at::kBool), side.for_each_row(side.group, at::kLong)};
}

}  // namespace torch_knn
