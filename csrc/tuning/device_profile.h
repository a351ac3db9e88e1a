#pragma once

// What plans know of a GPU. Planning is plain host code, so any build can plan for any card.

#include <array>
#include <string_view>

namespace torch_knn::tuning {

struct DeviceProfile {
  std::string_view name;
  int multiprocessors;
  int float_lanes;   // Of one multiprocessor.
  int shared_bytes;  // The most that a thread block may have.
  int gigabytes_per_second;
  bool has_mma;
  bool has_wgmma;

  // Times are fitted on an H100. These say how many times longer each kind of work takes here.
  double memory_slowdown() const;
  double arithmetic_slowdown() const;
  double scan_slowdown() const;  // Of the quickest exact search of all pairs.

  // The same GPU, without what `card` lacks, and with its rates.
  DeviceProfile posing_as(const DeviceProfile& card) const;
};

// From NVIDIA's data sheets and programming guide.
inline constexpr DeviceProfile kH100 = {"H100", 132, 128, 227 << 10, 3352, true, true};
inline constexpr auto kCards = std::to_array<DeviceProfile>({
    {"T4", 40, 64, 64 << 10, 320, false, false},
    {"A100", 108, 64, 163 << 10, 2039, true, false},
    {"RTX 4090", 128, 128, 99 << 10, 1008, true, false},
    kH100,
    {"B200", 148, 128, 227 << 10, 7700, true, false},
    {"RTX 5090", 170, 128, 99 << 10, 1792, true, false},
});

}  // namespace torch_knn::tuning
