#include "support/batch_layout.h"

namespace torch_knn {
namespace {

at::IntArrayRef own_batch(const at::Tensor& rows) { return rows.sizes().slice(0, rows.dim() - 2); }

// Which part of `rows` each item reads; undefined if simply its own.
at::Tensor part_table(const at::Tensor& rows, at::IntArrayRef batch) {
  const int64_t parts = c10::multiply_integers(own_batch(rows));
  if (parts == c10::multiply_integers(batch)) return {};
  return at::arange(parts, rows.options().dtype(at::kLong))
      .view(own_batch(rows))
      .expand(batch)
      .contiguous();
}

}  // namespace

BatchLayout BatchLayout::dense(const at::Tensor& query, const at::Tensor& corpus,
                               at::IntArrayRef batch) {
  BatchLayout layout;
  layout.query_table_ = part_table(query, batch);
  layout.corpus_table_ = part_table(corpus, batch);
  layout.items_ = {{c10::multiply_integers(batch), query.size(-2), nullptr},
                   {c10::multiply_integers(own_batch(corpus)), corpus.size(-2), nullptr},
                   data_or_null<int64_t>(layout.query_table_),
                   data_or_null<int64_t>(layout.corpus_table_)};
  return layout;
}

BatchLayout BatchLayout::ragged(const at::Tensor& query, const at::Tensor& corpus,
                                const at::Tensor& query_ptr, const at::Tensor& corpus_ptr) {
  BatchLayout layout;
  layout.query_table_ = query_ptr;
  layout.corpus_table_ = corpus_ptr;
  const int64_t count = query_ptr.numel() - 1;
  layout.items_ = {{count, query.size(0), query_ptr.const_data_ptr<int64_t>()},
                   {count, corpus.size(0), corpus_ptr.const_data_ptr<int64_t>()},
                   nullptr,
                   nullptr};
  return layout;
}

}  // namespace torch_knn
