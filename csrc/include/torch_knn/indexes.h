#pragma once

#include <torch/nn/module.h>
#include <torch_knn/neighbors.h>

#include <memory>
#include <string>
#include <vector>

namespace torch_knn {

// A module whose buffers change size, and keep their dtypes.
class TORCH_KNN_API IndexModule : public torch::nn::Module {
 public:
  // The index as its operators take it.
  const std::vector<at::Tensor>& tensors() const { return tensors_; }

  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Device device, bool non_blocking = false) override;

  // Checks what it reads, and takes an index of any size.
  void load(torch::serialize::InputArchive& archive) override;

  std::shared_ptr<Module> clone(
      const std::optional<torch::Device>& device = std::nullopt) const override;

 protected:
  using Module::Module;

  void hold(const char* name, const at::Tensor& tensor);

  // An edit that was made in place passes none.
  void adopt(const std::vector<at::Tensor>& tensors);

 private:
  virtual std::vector<at::Tensor> restored(const std::vector<at::Tensor>& given) const = 0;

  virtual std::shared_ptr<IndexModule> empty_like() const = 0;

  void clone_(Module& other, const std::optional<torch::Device>& device) override;

  void copy_from(const IndexModule& other, const std::optional<torch::Device>& device);

  std::vector<at::Tensor> tensors_;
};

// Rows in lists around centroids. A search reads only the lists nearest to its query.
class TORCH_KNN_API IVFIndex : public IndexModule {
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

 private:
  std::vector<at::Tensor> restored(const std::vector<at::Tensor>& given) const override;

  std::shared_ptr<IndexModule> empty_like() const override;

  std::string metric_;
  std::string storage_;
};

// A graph of the rows, which a search walks towards its query.
class TORCH_KNN_API GraphIndex : public IndexModule {
 public:
  // Empty, to load into.
  explicit GraphIndex(int64_t dim, std::string_view metric = "euclidean");

  static std::shared_ptr<GraphIndex> build(const at::Tensor& x, int64_t degree = 32,
                                           std::string_view metric = "euclidean", int64_t seed = 0);

  // Indices are rows of x, and of `corpus` and its mask.
  Neighbors search(const at::Tensor& query, int64_t k, std::optional<int64_t> beam_width = {},
                   const OptionalTensor& corpus = {}, const OptionalTensor& corpus_mask = {},
                   std::optional<int64_t> shortlist = {}) const;

  template <class... Arguments>
  Neighbors forward(Arguments&&... arguments) const {
    return search(std::forward<Arguments>(arguments)...);
  }

  int64_t size() const;

 private:
  std::vector<at::Tensor> restored(const std::vector<at::Tensor>& given) const override;

  std::shared_ptr<IndexModule> empty_like() const override;

  std::string metric_;
};

}  // namespace torch_knn
