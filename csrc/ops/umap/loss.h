#pragma once

// The Autograd kernel of _umap_loss.

#include "support/aten.h"

namespace torch_knn::umap {

// The loss; then the kernel's totals and its random key, which the derivatives need.
using LossResults = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

LossResults loss_autograd(const at::Tensor& embedding, const at::Tensor& edge_index,
                          const at::Tensor& weights, double a, double b,
                          int64_t negative_sample_rate, double repulsion_strength, c10::SymInt seed,
                          const std::optional<at::Tensor>& drawn);

}  // namespace torch_knn::umap
