#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

// In place of kMostBytes, where the plan fits each launch to its card.
inline constexpr int kAsMuchAsFits = -1;

// The only way to launch with dynamic shared memory. tests/integration/test_shared_memory.py reads
// each kernel's kMostBytes from the symbol of `is_allowed`, and holds it against every card.
template <auto kKernel, int kMostBytes>
struct SharedMemoryKernel {
  // By device. Asking the runtime again costs about as much as a launch.
  static inline std::array<std::atomic<bool>, kMaxDevices> is_allowed;

  template <class... Arguments>
  static void launch(int64_t blocks, int threads, int64_t shared_bytes, Device device,
                     const Arguments&... arguments) {
    // A GPU that poses as a smaller one must refuse what that one would.
    if (std::max<int64_t>(kMostBytes, shared_bytes) > device.shared_bytes)
      check_cuda(cudaErrorInvalidValue);
    if (!is_allowed[device.index]) {
      check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      most_bytes(device)));
      is_allowed[device.index] = true;
    }
    kKernel<<<blocks, threads, shared_bytes, device.stream>>>(arguments...);
    check_cuda(cudaGetLastError());
  }

 private:
  static int most_bytes(Device device) {
    if (kMostBytes != kAsMuchAsFits) return kMostBytes;
    int of_card = 0;
    cudaFuncAttributes kernel = {};
    check_cuda(
        cudaDeviceGetAttribute(&of_card, cudaDevAttrMaxSharedMemoryPerBlockOptin, device.index));
    check_cuda(cudaFuncGetAttributes(&kernel, kKernel));
    return of_card - static_cast<int>(kernel.sharedSizeBytes);
  }
};

}  // namespace torch_knn::cuda
