#pragma once

#include <torch/nn/module.h>
#include <torch_knn/neighbors.h>

#include <memory>
#include <string>
#include <vector>

namespace torch_knn {

// Rows in lists around centroids. A search reads only the lists nearest to its query.
class TORCH_KNN_API IVFIndex : public torch::nn::Module {
 public:
  // Empty, to load into.
  explicit IVFIndex(int64_t dim, std::string_view metric = "euclidean",
                    std::string_view storage = "float32");

  static std::shared_ptr<IVFIndex> build(const at::Tensor& x, std::optional<int64_t> n_lists = {},
                                         std::string_view metric = "euclidean",
                                         std::string_view storage = "float32",
                                         const OptionalTensor& ids = {},
                                         std::optional<int64_t> pq_dim = {}, int64_t seed = 0);

  // Indices are ids. Row i of `corpus`, and entry i of its mask and groups, belong to id i.
  Neighbors search(const at::Tensor& query, int64_t k, std::optional<int64_t> n_probe = {},
                   const OptionalTensor& corpus = {}, const OptionalTensor& corpus_mask = {},
                   const OptionalTensor& query_group = {}, const OptionalTensor& corpus_group = {},
                   bool same_group = false, std::optional<int64_t> shortlist = {}) const;

  template <class... Arguments>
  Neighbors forward(Arguments&&... arguments) const {
    return search(std::forward<Arguments>(arguments)...);
  }

  // Returns the ids. An id that is present has its row replaced.
  at::Tensor add(const at::Tensor& x, const OptionalTensor& ids = {});

  // Returns how many rows went.
  int64_t remove(const at::Tensor& ids);

  // Trains anew on x, which replaces all rows.
  void rebuild(const at::Tensor& x, const OptionalTensor& ids = {});

  // The rows of these ids, as searches see them.
  at::Tensor reconstruct(const at::Tensor& ids);

  int64_t size() const;

  // These leave the dtypes alone.
  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Device device, bool non_blocking = false) override;

  // Checks what it reads, and takes an index of any size.
  void load(torch::serialize::InputArchive& archive) override;

  std::shared_ptr<Module> clone(
      const std::optional<torch::Device>& device = std::nullopt) const override;

 private:
  void clone_(Module& other, const std::optional<torch::Device>& device) override;

  void copy_from(const IVFIndex& other, const std::optional<torch::Device>& device);

  void adopt(const std::vector<at::Tensor>& tensors);

  std::string metric_;
  std::string storage_;
  std::vector<at::Tensor> tensors_;
};

}  // namespace torch_knn
