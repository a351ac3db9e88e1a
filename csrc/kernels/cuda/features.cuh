#pragma once

// What a kernel can do on a device.

#include <array>
#include <atomic>
#include <cstdint>

#include "kernels/cuda/launch.h"

namespace torch_knn::cuda {

// Remembers an answer for each device: asking the runtime again costs about as much as a launch.
class PerDevice {
 public:
  template <class Question>
  bool ask(Device device, Question question) {
    if (device.index >= answers_.size()) return question();
    std::atomic<int8_t>& answer = answers_[device.index];
    if (answer == 0) answer = question() ? 1 : -1;
    return answer > 0;
  }

 private:
  std::array<std::atomic<int8_t>, 64> answers_ = {};
};

// A kernel's body exists only on some architectures. Elsewhere it is bounded to one warp, which the
// host can see, even in code that the driver compiled from PTX.
template <auto kKernel>
bool has_body(Device device) {
  static PerDevice known;
  return known.ask(device, [] {
    cudaFuncAttributes attributes{};
    return cudaFuncGetAttributes(&attributes, kKernel) == cudaSuccess &&
           attributes.maxThreadsPerBlock > kWarp;
  });
}

template <auto kKernel, int kSharedBytes>
void allow_shared_bytes(Device device) {
  static PerDevice allowed;
  allowed.ask(device, [] {
    return cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                kSharedBytes) == cudaSuccess;
  });
}

}  // namespace torch_knn::cuda
