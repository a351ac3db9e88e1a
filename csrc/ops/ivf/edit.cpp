// The operators that change an index, or read it by id. One that needs other tensors returns them
// and leaves the old ones whole; otherwise its list is empty.

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "ops/ivf/slots.h"
#include "support/dispatch.h"
#include "support/tensors.h"

namespace torch_knn::ivf {
namespace {

Tensors tensors_of(const std::optional<Index>& index) {
  return index ? index->tensors() : Tensors();
}

std::tuple<at::Tensor, Tensors> add(at::TensorList tensors, std::string_view metric,
                                    std::string_view storage, const at::Tensor& x,
                                    const OptionalTensor& ids) {
  const Index index = Index::from(tensors, metric, storage);
  const EditGuard guard(index.codes.device());
  check_same_device({"x", x}, index.named());
  const at::Tensor rows = checked_rows(x);
  index.check_width({"x", rows});
  Header header = index.read_header();
  const at::Tensor row_ids = ids_for(rows, ids, header.next_id, header.next_id);
  if (rows.size(0) == 0) return {row_ids, {}};
  TORCH_CHECK(index.n_lists() > 0,
              "the index must have lists to add to, got none: build, rebuild or load it first");
  check_finite({"the index's centroids", index.centroids()});
  return {row_ids, tensors_of(insert(index, encode(index, rows, row_ids), header))};
}

std::tuple<int64_t, Tensors> remove(at::TensorList tensors, std::string_view metric,
                                    std::string_view storage, const at::Tensor& ids) {
  const Index index = Index::from(tensors, metric, storage);
  const EditGuard guard(index.codes.device());
  int64_t erased = 0;
  Tensors replacement = tensors_of(erase(index, checked_ids(ids, -1, index.named()), erased));
  return {erased, std::move(replacement)};
}

at::Tensor reconstruct(at::TensorList tensors, std::string_view metric, std::string_view storage,
                       const at::Tensor& ids) {
  const Index index = Index::from(tensors, metric, storage);
  const EditGuard guard(index.codes.device());
  const at::Tensor flat = checked_ids(ids, -1, index.named());
  const at::Tensor slots = find_slots(index, flat);
  const at::Tensor absent = flat.masked_select(slots.lt(0) & flat.ge(0));
  TORCH_CHECK(absent.numel() == 0, "ids must be in the index, got ", absent[0].item<int64_t>());
  std::vector<int64_t> shape = ids.sizes().vec();
  shape.push_back(index.width());
  return index.decode(slots, index.lists_of(slots)).view(shape);
}

at::Tensor ids_of(at::TensorList tensors, std::string_view metric, std::string_view storage) {
  const Index index = Index::from(tensors, metric, storage);
  const EditGuard guard(index.codes.device());
  return index.slot_ids.index_select(0, index.slots_by_id());
}

at::Tensor contains(at::TensorList tensors, std::string_view metric, std::string_view storage,
                    const at::Tensor& ids) {
  const Index index = Index::from(tensors, metric, storage);
  const EditGuard guard(index.codes.device());
  return find_slots(index, checked_ids(ids, -1, index.named())).ge(0).view(ids.sizes());
}

Tensors compact(at::TensorList tensors, std::string_view metric, std::string_view storage,
                bool copy_codes) {
  Index index = Index::from(tensors, metric, storage);
  const EditGuard guard(index.codes.device());
  // Each row's old slot then stands in for its codes.
  if (!copy_codes) index.codes = at::arange(index.capacity(), index.codes.options()).unsqueeze(1);
  return compacted(index).tensors();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_eager<&add>(library,
                     "ivf_add(Tensor(a!)[] index, str metric, str storage, Tensor x, Tensor? "
                     "ids=None) -> (Tensor, Tensor[])");
  define_eager<&remove>(
      library,
      "ivf_remove(Tensor(a!)[] index, str metric, str storage, Tensor ids) -> (int, Tensor[])");
  define_eager<&reconstruct>(
      library,
      "ivf_reconstruct(Tensor(a!)[] index, str metric, str storage, Tensor ids) -> Tensor");
  define_eager<&ids_of>(library, "ivf_ids(Tensor[] index, str metric, str storage) -> Tensor");
  define_eager<&contains>(
      library, "ivf_contains(Tensor(a!)[] index, str metric, str storage, Tensor ids) -> Tensor");
  define_eager<&compact>(
      library,
      "ivf_compact(Tensor[] index, str metric, str storage, bool copy_codes=True) -> Tensor[]");
}

}  // namespace torch_knn::ivf
