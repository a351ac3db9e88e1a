#include "support/cuda_context.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/CallOnce.h>

#include <array>

namespace torch_knn {

using cuda::check_cuda;

void cuda::check_cuda(int code) {
  const auto status = static_cast<cudaError_t>(code);
  if (status == cudaSuccess) return;
  // Or the next operator would report it again.
  static_cast<void>(cudaGetLastError());
  TORCH_CHECK(
      status != cudaErrorNoKernelImageForDevice,
      "torch_knn was built without kernels for this GPU. Reinstall it on this machine, or "
      "add the GPU's architecture to TORCH_CUDA_ARCH_LIST; `python -m torch_knn` lists both.");
  TORCH_CHECK(status != cudaErrorInsufficientDriver, "torch_knn was built with CUDA ",
              CUDART_VERSION / 1000,
              ", which this driver is too old for. Rebuild it with the toolkit that matches "
              "torch.version.cuda.");
  TORCH_CHECK(false, "CUDA error in torch_knn: ", cudaGetErrorString(status));
}

void check_launches() { check_cuda(cudaGetLastError()); }

void wait_for(cuda::Device device) { check_cuda(cudaStreamSynchronize(device.stream)); }

cuda::Device current_device() {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  const auto index = static_cast<unsigned char>(stream.device_index());
  const tuning::DeviceProfile gpu = gpu_profile(index);
  return {index, stream.stream(), gpu.multiprocessors, gpu.shared_bytes};
}

void* Scratch::take_bytes(size_t bytes) {
  return blocks_.emplace_back(c10::cuda::CUDACachingAllocator::get()->allocate(bytes)).get();
}

const tuning::DeviceProfile& real_profile(unsigned index) {
  static std::array<c10::once_flag, cuda::kMaxDevices> asked;
  static std::array<tuning::DeviceProfile, cuda::kMaxDevices> profiles;
  // A question that throws is asked again next time.
  c10::call_once(asked.at(index), [&] {
    const auto attribute = [&](cudaDeviceAttr which) {
      int value = 0;
      check_cuda(cudaDeviceGetAttribute(&value, which, static_cast<int>(index)));
      return value;
    };
    const int capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                           attribute(cudaDevAttrComputeCapabilityMinor);
    // The clock is in kHz, and each tick makes two transfers. A GPU without memory of its own may
    // say 0.
    const int64_t bandwidth = int64_t{attribute(cudaDevAttrMemoryClockRate)} *
                              attribute(cudaDevAttrGlobalMemoryBusWidth) / 4'000'000;
    profiles.at(index) = {
        .name = "",
        .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
        .float_lanes = capability <= 80 ? 64 : 128,
        .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .gigabytes_per_second = static_cast<int>(std::max<int64_t>(bandwidth, 100)),
        .has_mma = cuda::has_mma_kernels(),
        .has_wgmma = cuda::has_wgmma_kernels()};
  });
  return profiles.at(index);
}

}  // namespace torch_knn
