#pragma once

// An index is one value, which an edit replaces whole. The tensors that a module holds are only
// handles to it: an edit points them all at the next value at once, and a reader works on aliases
// of its own. docs/methods/index.md has the rules.

#include "support/aten.h"

namespace torch_knn {

// The value that the handles stand for now. It stays whole, whatever other threads and streams do
// to the index. Tensors that a compiler is tracing come back as they are.
Tensors value_of(at::TensorList handles);

// For a caller of operators, each of which takes the value for itself. Only one that reads the
// index twice must hold it, which costs a short search a tenth of its time.
class HeldValue {
 public:
  HeldValue(at::TensorList handles, bool reads_twice)
      : handles_(handles), value_(reads_twice ? value_of(handles) : Tensors()) {}

  at::TensorList list() const { return value_.empty() ? handles_ : value_; }

 private:
  at::TensorList handles_;
  Tensors value_;
};

// The value, for keeping: no edit changes a byte of it.
Tensors snapshot_of(at::TensorList handles);

// While it lives, other edits of the same handles wait. Readers do not.
class IndexEdit {
 public:
  explicit IndexEdit(at::TensorList handles);

  IndexEdit(const IndexEdit&) = delete;
  IndexEdit& operator=(const IndexEdit&) = delete;
  ~IndexEdit();

  const Tensors& value() const { return value_; }

  // Whether no other value has this part of the edit's.
  static bool is_unshared(const at::Tensor& part);

  void commit(at::TensorList next) const;

  // Overwrites `parts` of the old value, and commits. If another value has one of those, does
  // nothing and returns false.
  bool commit_in_place(at::TensorList next, at::TensorList parts,
                       c10::function_ref<void()> overwrite) const;

 private:
  void point_at(at::TensorList next) const;

  Tensors handles_;
  Tensors value_;
};

}  // namespace torch_knn
