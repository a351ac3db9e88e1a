// Prints the compute capability of each GPU that CUDA_VISIBLE_DEVICES leaves, which nvidia-smi
// ignores.

#include <cuda_runtime_api.h>

#include <cstdio>

int main() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) return 0;
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp properties = {};
    if (cudaGetDeviceProperties(&properties, device) != cudaSuccess) continue;
    std::printf("%d.%d\n", properties.major, properties.minor);
  }
}
