#pragma once

#include "ops/index/ivf/index.h"

namespace torch_knn::ivf {

// The same rows under this header, with the calibration measured anew.
Index calibrated(const Index& index, Header header);

}  // namespace torch_knn::ivf
