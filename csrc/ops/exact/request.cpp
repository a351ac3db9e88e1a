#include "ops/exact/request.h"

#include <cmath>

namespace torch_knn {
namespace {

void check_per_row(Named labels, Named rows) {
  check_same_device(labels, rows);
  const c10::SymIntArrayRef shape = rows.tensor.sym_sizes().slice(0, rows.tensor.dim() - 1);
  TORCH_CHECK(labels.tensor.dim() >= 1 && at::is_expandable_to(labels.tensor.sym_sizes(), shape) &&
                  labels.tensor.sym_size(-1).sym_eq(shape.back()).expect_true(__FILE__, __LINE__),
              labels.name, " must have one entry for each row of ", rows.name, " (shape ", shape,
              "), got ", labels.tensor.sym_sizes());
}

void check_together(Named first, Named second) {
  TORCH_CHECK(first.tensor.defined() == second.tensor.defined(), first.name, " and ", second.name,
              " must be given together, got only ",
              first.tensor.defined() ? first.name : second.name);
}

}  // namespace

void SearchSide::check() const {
  if (ptr.defined()) {
    check_same_device({names.ptr, ptr}, named_rows());
    check_integer({names.ptr, ptr});
    TORCH_CHECK(ptr.dim() == 1 && ptr.sym_size(0).sym_ge(1).expect_true(__FILE__, __LINE__),
                names.ptr, " must have shape [items + 1], got ", ptr.sym_sizes());
    TORCH_CHECK(rows.dim() == 2, names.rows, " must have shape [rows, columns] when ", names.ptr,
                " is given, got ", rows.sym_sizes());
  }
  if (mask.defined()) {
    check_per_row({names.mask, mask}, named_rows());
    TORCH_CHECK(mask.scalar_type() == at::kBool, names.mask, " must be bool, got ",
                mask.scalar_type());
  }
  if (group.defined()) {
    check_per_row({names.group, group}, named_rows());
    check_integer({names.group, group});
  }
}

at::Tensor SearchSide::safe_offsets(const char* name) const {
  const int64_t count = rows.size(0);
  at::Tensor given = ptr.to(at::kLong).contiguous();
  if (!given.is_cpu()) return std::get<0>(given.clamp(0, count).cummax(0));
  const auto* offsets = given.const_data_ptr<int64_t>();
  for (int64_t i = 0; i < given.numel(); ++i) {
    TORCH_CHECK(offsets[i] >= (i == 0 ? 0 : offsets[i - 1]) && offsets[i] <= count, name,
                " must be non-decreasing and within [0, ", count, "], got ", offsets[i],
                " at position ", i);
  }
  return given;
}

at::Tensor SearchSide::for_each_row(const at::Tensor& labels, at::ScalarType dtype) const {
  if (!labels.defined()) return labels;
  return labels.to(dtype).expand(rows.sizes().slice(0, rows.dim() - 1)).contiguous();
}

c10::SymDimVector SearchRequest::check() const {
  c10::SymDimVector shape = check_rows(query.named_rows(), corpus.named_rows());
  TORCH_SYM_CHECK(k.sym_ge(0), "k must be at least 0, got ", k);
  TORCH_CHECK(!radius || !std::isnan(*radius), "r must be a number, got NaN");
  TORCH_CHECK(!radius || !largest, "largest must be false with a radius, got true");
  check_together({query.names.ptr, query.ptr}, {corpus.names.ptr, corpus.ptr});
  check_together({query.names.group, query.group}, {corpus.names.group, corpus.group});
  TORCH_CHECK(!same_group || query.group.defined(), "same_group needs ", query.names.group,
              ", got None");
  query.check();
  corpus.check();
  if (query.ptr.defined()) {
    TORCH_SYM_CHECK(corpus.ptr.sym_size(0).sym_eq(query.ptr.sym_size(0)), corpus.names.ptr,
                    " must be as long as ", query.names.ptr, " (", query.ptr.sym_size(0), "), got ",
                    corpus.ptr.sym_size(0));
  }
  shape.append({query.rows.sym_size(-2), k});
  return shape;
}

BatchLayout SearchRequest::ragged_layout() const {
  const bool shared = corpus.ptr.is_same(query.ptr) && corpus.rows.size(0) == query.rows.size(0);
  const at::Tensor query_ptr = query.safe_offsets(shared ? "ptr" : query.names.ptr);
  return BatchLayout::ragged(query.rows, corpus.rows, query_ptr,
                             shared ? query_ptr : corpus.safe_offsets(corpus.names.ptr));
}

at::Tensor SearchSide::unchecked_offsets() const {
  return ptr.defined() && !ptr.is_cpu() ? ptr.to(at::kLong).contiguous() : at::Tensor();
}

TensorPair SearchRequest::empty_results() const {
  const c10::SymDimVector shape = check();
  const at::TensorOptions options = distance_options(query.rows);
  return {at::empty_symint(shape, options), at::empty_symint(shape, options.dtype(at::kLong))};
}

}  // namespace torch_knn
