#include "tuning/device_profile.h"

#include <algorithm>

namespace torch_knn::tuning {
namespace {

// Both were measured on an H100, against its wgmma filter.
constexpr double kMmaSlowdown = 3;
constexpr double kDirectSlowdown = 50;

}  // namespace

double DeviceProfile::memory_slowdown() const {
  return static_cast<double>(kH100.gigabytes_per_second) / gigabytes_per_second;
}

double DeviceProfile::arithmetic_slowdown() const {
  return static_cast<double>(kH100.multiprocessors * kH100.float_lanes) /
         (multiprocessors * float_lanes);
}

double DeviceProfile::scan_slowdown() const {
  if (!has_mma) return kDirectSlowdown * arithmetic_slowdown();
  return (has_wgmma ? 1 : kMmaSlowdown) * kH100.multiprocessors / multiprocessors;
}

DeviceProfile DeviceProfile::posing_as(const DeviceProfile& card) const {
  DeviceProfile posed = card;
  posed.shared_bytes = std::min(shared_bytes, card.shared_bytes);
  posed.has_mma = has_mma && card.has_mma;
  posed.has_wgmma = has_wgmma && card.has_wgmma;
  return posed;
}

}  // namespace torch_knn::tuning
