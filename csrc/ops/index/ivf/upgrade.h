#pragma once

#include "ops/index/ivf/index.h"

namespace torch_knn::ivf {

// Brings the index to the current format, and returns its header. One of format 1 is measured and
// calibrated, which waits for the device the first time. No tensor is written to.
Header upgrade(Index& index);

}  // namespace torch_knn::ivf
