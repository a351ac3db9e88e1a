#pragma once

#include "ops/ivf/index.h"

namespace torch_knn::ivf {

// The same rows, with the calibration measured anew.
Index calibrated(const Index& index);

}  // namespace torch_knn::ivf
