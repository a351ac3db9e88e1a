#pragma once

// How hosts reach the GPU. This needs no toolkit, so one host serves both builds.

#include <utility>

#include "kernels/cuda/core/launch.h"
#include "support/aten.h"
#include "tuning/device_profile.h"

namespace torch_knn {

[[noreturn]] inline void refuse_cuda() {
  TORCH_CHECK(
      false,
      "torch_knn got a CUDA tensor, but was built for the CPU only. To rebuild it, install a "
      "CUDA build of torch and the CUDA toolkit, put nvcc on PATH (or set CUDA_HOME), and "
      "run in its source folder: TORCH_KNN_CUDA=ON pip install --no-build-isolation "
      "--force-reinstall --no-deps .");
}

// Of the current device, which has this index. It is asked once.
const tuning::DeviceProfile& real_profile(unsigned index);

// The same, or that of the card which the device poses as.
tuning::DeviceProfile gpu_profile(unsigned index);

// The current device and stream.
cuda::Device current_device();

void check_launches();
void wait_for(cuda::Device device);

// Calls launch(device), and checks what it launched. A build for the CPU refuses instead. It never
// instantiates a generic lambda, which may therefore name functions that it lacks.
template <class Launch>
void on_cuda([[maybe_unused]] const Launch& launch) {
#ifdef TORCH_KNN_WITH_CUDA
  launch(current_device());
  check_launches();
#else
  refuse_cuda();
#endif
}

// Memory on the current device, as a tensor that does not own it.
inline at::Tensor view_of(const void* values, at::IntArrayRef shape, at::ScalarType dtype) {
  // NOLINTNEXTLINE(*-const-cast)
  return at::from_blob(const_cast<void*>(values), shape, at::device(at::kCUDA).dtype(dtype));
}

// Hands out consecutive pieces of one block. Without a block, it only adds up their sizes.
class Pieces {
 public:
  explicit Pieces(char* block = nullptr) : block_(block) {}

  template <class T>
  T* take(int64_t count) {
    constexpr size_t kAlignment = 256;
    const size_t start = std::exchange(
        used_, used_ + (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment);
    return block_ ? reinterpret_cast<T*>(block_ + start) : nullptr;
  }

  // Calls lay_out(pieces) twice, and allocate(bytes) once. A short search would notice many
  // allocations.
  template <class LayOut, class Allocate>
  static void take_together(const LayOut& lay_out, const Allocate& allocate) {
    Pieces sizes;
    lay_out(sizes);
    Pieces pieces(static_cast<char*>(allocate(sizes.used_)));
    lay_out(pieces);
  }

 private:
  char* block_;
  size_t used_ = 0;
};

// Uninitialised memory from PyTorch's allocator, for work on the current stream.
class Scratch {
 public:
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

  template <class LayOut>
  void take_together(const LayOut& lay_out) {
    Pieces::take_together(lay_out, [&](size_t bytes) { return take_bytes(bytes); });
  }

 private:
  void* take_bytes(size_t bytes);

  std::vector<c10::DataPtr> blocks_;
};

}  // namespace torch_knn
