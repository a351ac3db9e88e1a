#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <vector>

#include "kernels/cuda/core/launch.h"

namespace torch_knn {

inline void check_launches() { check_cuda(cudaGetLastError()); }

// The current device and stream.
inline cuda::Device current_device() {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  int multiprocessors = 0;
  check_cuda(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount,
                                    stream.device_index()));
  return {static_cast<unsigned>(stream.device_index()), stream.stream(), multiprocessors};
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
