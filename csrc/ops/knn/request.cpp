#include "ops/knn/request.h"

#include <ATen/ExpandUtils.h>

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

void check_side(const SearchSide& side) {
  if (side.ptr.defined()) {
    check_same_device({side.names.ptr, side.ptr}, side.named_rows());
    check_integer({side.names.ptr, side.ptr});
    TORCH_CHECK(
        side.ptr.dim() == 1 && side.ptr.sym_size(0).sym_ge(1).expect_true(__FILE__, __LINE__),
        side.names.ptr, " must have shape [items + 1], got ", side.ptr.sym_sizes());
    TORCH_CHECK(side.rows.dim() == 2, side.names.rows, " must have shape [rows, columns] when ",
                side.names.ptr, " is given, got ", side.rows.sym_sizes());
  }
  if (side.mask.defined()) {
    check_per_row({side.names.mask, side.mask}, side.named_rows());
    TORCH_CHECK(side.mask.scalar_type() == at::kBool, side.names.mask, " must be bool, got ",
                side.mask.scalar_type());
  }
  if (side.group.defined()) {
    check_per_row({side.names.group, side.group}, side.named_rows());
    check_integer({side.names.group, side.group});
  }
}

void check_together(Named first, Named second) {
  TORCH_CHECK(first.tensor.defined() == second.tensor.defined(), first.name, " and ", second.name,
              " must be given together, got only ",
              first.tensor.defined() ? first.name : second.name);
}

}  // namespace

c10::SymDimVector SearchRequest::check() const {
  c10::SymDimVector shape = check_rows(query.named_rows(), corpus.named_rows());
  TORCH_SYM_CHECK(k.sym_ge(0), "k must be at least 0, got ", k);
  check_together({query.names.ptr, query.ptr}, {corpus.names.ptr, corpus.ptr});
  check_together({query.names.group, query.group}, {corpus.names.group, corpus.group});
  TORCH_CHECK(!same_group || query.group.defined(), "same_group needs ", query.names.group,
              ", got None");
  check_side(query);
  check_side(corpus);
  if (query.ptr.defined()) {
    TORCH_SYM_CHECK(corpus.ptr.sym_size(0).sym_eq(query.ptr.sym_size(0)), corpus.names.ptr,
                    " must be as long as ", query.names.ptr, " (", query.ptr.sym_size(0), "), got ",
                    corpus.ptr.sym_size(0));
  }
  shape.append({query.rows.sym_size(-2), k});
  return shape;
}

}  // namespace torch_knn
