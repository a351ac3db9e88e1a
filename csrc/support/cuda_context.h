#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <vector>

#include "kernels/cuda/core/errors.h"
#include "kernels/cuda/core/launch.h"
#include "support/gpu_profile.h"

namespace torch_knn {

inline void check_launches() { check_cuda(cudaGetLastError()); }

// Of the current device, which has this index. It is asked once.
const tuning::DeviceProfile& real_profile(unsigned index);

// The current device and stream.
inline cuda::Device current_device() {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  const auto index = static_cast<unsigned char>(stream.device_index());
  const tuning::DeviceProfile gpu = gpu_profile(index);
  return {index, stream.stream(), gpu.multiprocessors, gpu.shared_bytes};
}

// Uninitialised memory from PyTorch's allocator, for work on the current stream.
class Scratch {
 public:
  template <class T>
  T* take(int64_t count) {
    blocks_.push_back(c10::cuda::CUDACachingAllocator::get()->allocate(count * sizeof(T)));
    return static_cast<T*>(blocks_.back().get());
  }

 private:
  std::vector<c10::DataPtr> blocks_;
};

}  // namespace torch_knn
