#pragma once

// What a kernel can do on a device.

#include <array>
#include <atomic>
#include <cstdint>

#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

// Remembers an answer for each device: asking the runtime again costs about as much as a launch.
// A question that throws is asked again next time.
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
    check_cuda(cudaFuncGetAttributes(&attributes, kKernel));
    return attributes.maxThreadsPerBlock > kWarp;
  });
}

// The only way to launch with dynamic shared memory. tests/integration/test_shared_memory.py reads
// each kernel's kMostBytes from the symbol of `is_allowed`, and holds it against every card.
template <auto kKernel, int kMostBytes>
struct SharedMemoryKernel {
  static inline PerDevice is_allowed;

  template <class... Arguments>
  static void launch(int64_t blocks, int threads, int64_t shared_bytes, Device device,
                     const Arguments&... arguments) {
    is_allowed.ask(device, [] {
      check_cuda(
          cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostBytes));
      return true;
    });
    kKernel<<<blocks, threads, shared_bytes, device.stream>>>(arguments...);
    check_cuda(cudaGetLastError());
  }
};

}  // namespace torch_knn::cuda
