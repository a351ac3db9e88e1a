// The C++ class. Like Python's, it only holds the tensors and calls the operators.

#include <torch_knn/ivf.h>

#include "ops/ivf/index.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

using Tensors = std::vector<at::Tensor>;
using Name = std::string_view;
using Count = std::optional<int64_t>;
using Size = std::optional<c10::SymInt>;

Size as_size(Count count) { return count ? Size(*count) : std::nullopt; }

}  // namespace

IVFIndex::IVFIndex(int64_t dim, Name metric, Name storage)
    : Module("IVFIndex"), metric_(metric), storage_(storage) {
  static const auto op = find_operator<Tensors(int64_t, Name, Name)>("ivf_empty");
  tensors_ = op.call(dim, metric, storage);
  for (size_t i = 0; i < tensors_.size(); ++i)
    register_buffer(ivf::kTensorNames.at(i), tensors_[i]);
}

std::shared_ptr<IVFIndex> IVFIndex::build(const at::Tensor& x, Count n_lists, Name metric,
                                          Name storage, const OptionalTensor& ids, Count pq_dim,
                                          int64_t seed) {
  static const auto op = find_operator<Tensors(const at::Tensor&, Count, Name, Name,
                                               const OptionalTensor&, Count, int64_t)>("ivf_build");
  const Tensors tensors = op.call(x, n_lists, metric, storage, ids, pq_dim, seed);
  auto index = std::make_shared<IVFIndex>(x.size(1), metric, storage);
  index->adopt(tensors);
  return index;
}

Neighbors IVFIndex::search(const at::Tensor& query, int64_t k, Count n_probe,
                           const OptionalTensor& corpus, const OptionalTensor& corpus_mask,
                           const OptionalTensor& query_group, const OptionalTensor& corpus_group,
                           bool same_group, Count shortlist) const {
  static const auto op = find_operator<std::tuple<at::Tensor, at::Tensor>(
      at::TensorList, Name, Name, const at::Tensor&, c10::SymInt, Size, const OptionalTensor&,
      const OptionalTensor&, const OptionalTensor&, const OptionalTensor&, bool, Size)>(
      "ivf_search");
  auto [distances, ids] =
      op.call(tensors_, metric_, storage_, query, k, as_size(n_probe), corpus, corpus_mask,
              query_group, corpus_group, same_group, as_size(shortlist));
  return {std::move(distances), std::move(ids)};
}

at::Tensor IVFIndex::add(const at::Tensor& x, const OptionalTensor& ids) {
  static const auto op = find_operator<std::tuple<at::Tensor, Tensors>(
      at::TensorList, Name, Name, const at::Tensor&, const OptionalTensor&)>("ivf_add");
  const auto [added, replacement] = op.call(tensors_, metric_, storage_, x, ids);
  adopt(replacement);
  return added;
}

int64_t IVFIndex::remove(const at::Tensor& ids) {
  static const auto op =
      find_operator<std::tuple<int64_t, Tensors>(at::TensorList, Name, Name, const at::Tensor&)>(
          "ivf_remove");
  const auto [removed, replacement] = op.call(tensors_, metric_, storage_, ids);
  adopt(replacement);
  return removed;
}

void IVFIndex::rebuild(const at::Tensor& x, const OptionalTensor& ids) {
  static const auto op =
      find_operator<Tensors(at::TensorList, Name, Name, const at::Tensor&, const OptionalTensor&)>(
          "ivf_rebuild");
  adopt(op.call(tensors_, metric_, storage_, x, ids));
}

at::Tensor IVFIndex::reconstruct(const at::Tensor& ids) {
  static const auto op =
      find_operator<at::Tensor(at::TensorList, Name, Name, const at::Tensor&)>("ivf_reconstruct");
  return op.call(tensors_, metric_, storage_, ids);
}

int64_t IVFIndex::size() const {
  return ivf::Index::from(tensors_, metric_, storage_).read_header().size;
}

void IVFIndex::to(torch::Device device, torch::Dtype /*dtype*/, bool non_blocking) {
  Module::to(device, non_blocking);
}

void IVFIndex::to(torch::Dtype /*dtype*/, bool /*non_blocking*/) {}

void IVFIndex::to(torch::Device device, bool non_blocking) { Module::to(device, non_blocking); }

void IVFIndex::load(torch::serialize::InputArchive& archive) {
  static const auto op = find_operator<Tensors(at::TensorList, Name, Name, int64_t)>("ivf_restore");
  Tensors given(tensors_.size());
  for (size_t i = 0; i < given.size(); ++i)
    archive.read(ivf::kTensorNames.at(i), given[i], /*is_buffer=*/true);
  adopt(op.call(given, metric_, storage_, tensors_[1].size(1)));
}

std::shared_ptr<torch::nn::Module> IVFIndex::clone(
    const std::optional<torch::Device>& device) const {
  auto copy = std::make_shared<IVFIndex>(tensors_[1].size(1), metric_, storage_);
  copy->copy_from(*this, device);
  return copy;
}

void IVFIndex::clone_(Module& other, const std::optional<torch::Device>& device) {
  const auto* index = other.as<IVFIndex>();
  TORCH_CHECK(index != nullptr, "an IVFIndex must be cloned from an IVFIndex, got ", other.name());
  metric_ = index->metric_;
  storage_ = index->storage_;
  copy_from(*index, device);
}

void IVFIndex::copy_from(const IVFIndex& other, const std::optional<torch::Device>& device) {
  Tensors copies;
  for (const at::Tensor& tensor : other.tensors_) {
    copies.push_back(tensor.to(device.value_or(tensor.device()), tensor.scalar_type(),
                               /*non_blocking=*/false, /*copy=*/true));
  }
  adopt(copies);
}

// The registered buffers are these same tensors, so they follow.
void IVFIndex::adopt(const Tensors& tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) tensors_[i].set_data(tensors[i]);
}

}  // namespace torch_knn
