#pragma once

#include "ops/ivf/index.h"

namespace torch_knn::ivf {

// Trains on checked rows, and stores them. The header gives the lists asked for and the seed.
Index build(Kind kind, const at::Tensor& rows, const at::Tensor& ids, int64_t pq_dim,
            const Header& header);

}  // namespace torch_knn::ivf
