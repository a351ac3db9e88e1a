#pragma once

#include "support/aten.h"

namespace torch_knn::umap {

// How strongly each row holds its neighbours, [n, k], differentiable in float32 or float64
// distances. It is 0 where they are not finite.
at::Tensor memberships_of(const at::Tensor& distances, double local_connectivity);

}  // namespace torch_knn::umap
