#pragma once

#include "ops/index/graph/index.h"

namespace torch_knn::graph {

// The index with this header, whose calibration is measured here.
Index calibrated(const Index& index, Header header);

// The same index in the current format. One of format 1 is calibrated, which waits for the device
// the first time.
Index upgraded(const Index& index);

}  // namespace torch_knn::graph
