#pragma once

#include "ops/ivf/index.h"

namespace torch_knn::ivf {

// The same index in the current format. One of format 1 is measured and calibrated, which waits for
// the device the first time. The rows stay shared.
Index upgraded(const Index& index);

}  // namespace torch_knn::ivf
