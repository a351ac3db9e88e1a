#pragma once

#include "kernels/common/problem.h"
#include "tuning/device_profile.h"
#include "tuning/paths.h"

namespace torch_knn::tuning {

// Whether all pairs are measured on tensor cores, rather than by differences.
bool uses_products(const Pairs<float>& pairs, const DeviceProfile& gpu, SearchPath forced);

}  // namespace torch_knn::tuning
