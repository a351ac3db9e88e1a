#pragma once

#include "support/checks.h"

namespace torch_knn {

// Turns a batch into one dimension. Dimensions along which the rows are shared join the queries
// instead, so that the rows are never copied.
class FoldedBatch {
 public:
  FoldedBatch(const at::Tensor& rows, c10::SymIntArrayRef batch)
      : batch_(batch.begin(), batch.end()) {
    const c10::SymIntArrayRef own = batch_shape(rows);
    const size_t missing = batch.size() - own.size();
    std::vector<int64_t> shared;
    for (size_t i = 0; i < batch.size(); ++i) {
      const bool is_shared = i < missing || TORCH_GUARD_OR_FALSE(own[i - missing].sym_eq(1));
      (is_shared ? shared : order_).push_back(static_cast<int64_t>(i));
      (is_shared ? sharers_ : parts_) *= batch[i];
    }
    order_.insert(order_.end(), shared.begin(), shared.end());
    order_.insert(order_.end(), {std::ssize(batch), std::ssize(batch) + 1});
  }

  at::Tensor fold_rows(const at::Tensor& rows) const {
    return rows.reshape_symint({parts_, rows.sym_size(-2), rows.sym_size(-1)});
  }

  at::Tensor fold_queries(const at::Tensor& queries) const {
    c10::SymDimVector shape = batch_;
    shape.append({queries.sym_size(-2), queries.sym_size(-1)});
    return queries.expand_symint(shape).permute(order_).reshape_symint(
        {parts_, sharers_ * queries.sym_size(-2), queries.sym_size(-1)});
  }

  at::Tensor unfold(const at::Tensor& results, const c10::SymInt& count) const {
    c10::SymDimVector shape;
    std::vector<int64_t> back(order_.size());
    for (size_t i = 0; i < order_.size(); ++i) {
      if (i < batch_.size()) shape.push_back(batch_[order_[i]]);
      back[order_[i]] = static_cast<int64_t>(i);
    }
    shape.append({count, results.sym_size(-1)});
    return results.view_symint(shape).permute(back).contiguous();
  }

 private:
  c10::SymDimVector batch_;
  std::vector<int64_t> order_;
  c10::SymInt parts_ = 1;
  c10::SymInt sharers_ = 1;
};

}  // namespace torch_knn
