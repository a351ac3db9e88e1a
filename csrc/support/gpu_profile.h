#pragma once

#include <c10/core/Device.h>

#include <optional>

#include "tuning/device_profile.h"

namespace torch_knn {

// Of the current device, which has this index, or of the card that it poses as.
tuning::DeviceProfile gpu_profile(unsigned index);

// The same, or nothing for the CPU.
inline std::optional<tuning::DeviceProfile> gpu_profile_of(c10::Device device) {
  return device.is_cpu() ? std::nullopt : std::optional(gpu_profile(device.index()));
}

}  // namespace torch_knn
