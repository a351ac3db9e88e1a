#include "ops/index/value.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <unordered_set>

#include "kernels/cpu/core/interrupt.h"
#include "ops/index/host_header.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

// Guards all handles, and the set below. It is held only briefly.
std::mutex handle_mutex;
std::unordered_set<const c10::TensorImpl*> edited_headers;
std::condition_variable edit_has_ended;

Tensors aliases_of(at::TensorList handles) {
  Tensors aliases;
  aliases.reserve(handles.size());
  for (const at::Tensor& handle : handles) {
    const c10::TensorImpl* own = handle.unsafeGetTensorImpl();
    aliases.emplace_back(own->shallow_copy_and_detach(own->version_counter(),
                                                      /*allow_tensor_metadata_change=*/true));
  }
  return aliases;
}

// Once an edit has dropped these tensors, the allocator must still wait for this stream.
void note_stream(at::TensorList value) {
  if (!value[0].is_cuda()) return;
  const c10::impl::VirtualGuardImpl device(at::kCUDA);
  const c10::Stream stream = device.getStream(value[0].device());
  for (const at::Tensor& part : value) {
    if (part.is_cuda()) device.recordDataPtrOnStream(part.storage().data_ptr(), stream);
  }
}

void assign(at::TensorList handles, at::TensorList value) {
  TORCH_CHECK(value.size() == handles.size(), "value must be a list of ", handles.size(),
              " tensors, got ", value.size());
  IndexEdit(handles).commit(value);
}

at::Tensor copy_of_header(at::TensorList handles) {
  TORCH_CHECK(!handles.empty(), "index must be a list of tensors, got an empty one");
  return header_on_host(value_of(handles.slice(0, 1))[0]).clone();
}

}  // namespace

Tensors value_of(at::TensorList handles) {
  if (handles.empty() || at::areAnyTensorSubclassLike(handles)) return handles.vec();
  Tensors value;
  {
    const std::scoped_lock lock(handle_mutex);
    value = aliases_of(handles);
  }
  note_stream(value);
  return value;
}

Tensors snapshot_of(at::TensorList handles) {
  Tensors value = value_of(handles);
  if (value.empty() || at::areAnyTensorSubclassLike(value)) return value;
  take_spare_slots(value[0]);
  header_on_host(value[0]);
  return value;
}

IndexEdit::IndexEdit(at::TensorList handles) : handles_(handles.vec()) {
  TORCH_CHECK(!handles.empty(), "index must be a list of tensors, got an empty one");
  std::unique_lock lock(handle_mutex);
  const c10::TensorImpl* header = handles_[0].unsafeGetTensorImpl();
  edit_has_ended.wait(lock, [&] { return !edited_headers.contains(header); });
  value_ = aliases_of(handles_);
  note_stream(value_);
  edited_headers.insert(header);
}

IndexEdit::~IndexEdit() {
  const std::scoped_lock lock(handle_mutex);
  edited_headers.erase(handles_[0].unsafeGetTensorImpl());
  edit_has_ended.notify_all();
}

// The handle has it, and the edit's own alias.
bool IndexEdit::is_unshared(const at::Tensor& part) { return part.storage().use_count() <= 2; }

void IndexEdit::point_at(at::TensorList next) const {
  for (size_t i = 0; i < handles_.size(); ++i) {
    if (next[i].is_same(value_[i])) continue;
    c10::TensorImpl* handle = handles_[i].unsafeGetTensorImpl();
    handle->shallow_copy_from(next[i].getIntrusivePtr());
    if (!handle->is_inference()) {
      handle->set_version_counter(next[i].unsafeGetTensorImpl()->version_counter());
    }
  }
}

void IndexEdit::commit(at::TensorList next) const {
  for (size_t i = 0; i < handles_.size(); ++i) {
    TORCH_CHECK(
        handles_[i].unsafeGetTensorImpl()->has_compatible_shallow_copy_type(next[i].key_set()),
        "the index's tensors must stay of one type, got ", handles_[i].toString(), " and ",
        next[i].toString());
  }
  const std::scoped_lock lock(handle_mutex);
  point_at(next);
}

bool IndexEdit::commit_in_place(at::TensorList next, at::TensorList parts,
                                c10::function_ref<void()> overwrite) const {
  const auto whole = cpu::InterruptScope::deferred();
  const std::scoped_lock lock(handle_mutex);
  if (!std::ranges::all_of(parts, is_unshared)) return false;
  overwrite();
  point_at(next);
  return true;
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  library.def("_index_snapshot(Tensor(a)[] index) -> Tensor(a)[]", TORCH_FN(snapshot_of));
  library.def("_index_header(Tensor[] index) -> Tensor", TORCH_FN(copy_of_header));
  library.def("_index_assign(Tensor(a!)[] index, Tensor[] value) -> ()", TORCH_FN(assign));
}

}  // namespace torch_knn
