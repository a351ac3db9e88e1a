#pragma once

#include "ops/exact/request.h"
#include "support/batch_layout.h"
#include "support/cuda_context.h"

namespace torch_knn {

// A checked request with its results allocated, laid out for the kernels of either back end.
class PreparedSearch {
 public:
  explicit PreparedSearch(const SearchRequest& request);

  const SearchRequest& request() const { return request_; }

  // False when nothing can be found, and the results are empty or all padding.
  bool has_work() const { return has_work_; }

  void add_cosine_norms() {
    if (request_.metric == Metric::Cosine) add_inverse_norms(query_.rows, corpus_.rows);
  }

  void add_query_norms() { query_.rows.norms = inverse_norms_of(query_.rows.values); }

  // May append columns of zeros, which change no distance.
  void pad_rows_to(int64_t multiple);

  template <class T>
  Search<T> search() const {
    return {typed_rows<T>(query_.rows.values, query_.rows.norms),
            typed_rows<T>(corpus_.rows.values, corpus_.rows.norms),
            query_.labels(),
            corpus_.labels(),
            layout_.items(),
            indices_.size(-1),
            request_.metric,
            request_.same_group,
            request_.largest,
            request_.exclude_self,
            static_cast<T>(request_.radius.value_or(kInfinity<double>)),
            distances_.mutable_data_ptr<T>(),
            indices_.mutable_data_ptr<int64_t>()};
  }

  SearchResult result() const { return {distances_, indices_}; }

  // The result, once the search has run, with NaN for the queries that failed.
  SearchResult finish() const;

 private:
  // All contiguous.
  struct Input {
    KernelRows rows;
    at::Tensor mask;
    at::Tensor group;

    Labels labels() const { return {data_or_null<bool>(mask), data_or_null<int64_t>(group)}; }
  };

  static Input input_of(const SearchSide& side, const KernelRows& rows);

  const SearchRequest& request_;
  at::Tensor distances_;
  at::Tensor indices_;
  bool has_work_ = false;
  Input query_;
  Input corpus_;
  BatchLayout layout_;
};

// Each back end's part of a search that has work.
void search_on_cpu(PreparedSearch& prepared);
void search_on_cuda(PreparedSearch& prepared, cuda::Device device);

template <class T>
void search_on_cpu(const Search<T>& search, const at::Tensor& like);

}  // namespace torch_knn
