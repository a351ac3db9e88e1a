#pragma once

// The private operators behind UMAP's losses.

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

namespace torch_knn::umap {

// The loss; then the kernel's totals and its random key, which the derivatives need.
using LossResults = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

// _umap_loss.
LossResults call_loss(const at::Tensor& embedding, const at::Tensor& edge_index,
                      const at::Tensor& weights, double a, double b, int64_t negative_sample_rate,
                      double repulsion_strength, c10::SymInt seed,
                      const std::optional<at::Tensor>& drawn);

// _umap_loss_backward: the gradients of the embedding and of the weights.
std::tuple<at::Tensor, at::Tensor> call_loss_gradients(
    const at::Tensor& upstream, const at::Tensor& embedding, const at::Tensor& edge_index,
    const at::Tensor& weights, double a, double b, int64_t negative_sample_rate,
    double repulsion_strength, const at::Tensor& totals, const at::Tensor& key);

// _umap_loss_pairs: each edge and then its negative samples, as [2, edges, 1 + rate].
at::Tensor call_loss_pairs(const at::Tensor& edge_index, const at::Tensor& weights, c10::SymInt n,
                           int64_t negative_sample_rate, const at::Tensor& key);

// _umap_loss's Autograd kernel.
LossResults loss_autograd(const at::Tensor& embedding, const at::Tensor& edge_index,
                          const at::Tensor& weights, double a, double b,
                          int64_t negative_sample_rate, double repulsion_strength, c10::SymInt seed,
                          const std::optional<at::Tensor>& drawn);

}  // namespace torch_knn::umap
