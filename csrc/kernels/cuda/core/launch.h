#pragma once

// Launchers enqueue work and return at once; the host checks for launch errors. Their headers need
// no toolkit, so that any build can plan for a GPU.

#include <cstdint>

struct CUstream_st;

namespace torch_knn::cuda {

inline constexpr int kWarp = 32;
// The columns of a row that kernels read at once.
inline constexpr int kVecSize = 4;

// PyTorch numbers devices with an int8_t.
inline constexpr int kMaxDevices = 128;

struct Device {
  unsigned index;
  CUstream_st* stream;
  int multiprocessors;
  int shared_bytes;  // The most that a thread block may have.
};

// For a ResidentCrew (crew.cuh).
struct CrewCounts {
  int started;
  int members;
  int arrivals;
};

// Takes a cudaError_t, and throws unless all went well. The host defines it.
void check_cuda(int code);

// Whether this build holds the kernels that use these instructions, for the current device.
bool has_mma_kernels();
bool has_wgmma_kernels();

// For portable kernels. A .cu file instantiates these from parallel_for.cuh for each kernel.

inline constexpr int kMaxReductionParts = 1024;

template <class Kernel>
void launch_for(const Kernel& kernel, int64_t count, Device device);

template <class Kernel>
void launch_teams(const Kernel& kernel, int64_t count, Device device);

template <class Kernel>
void launch_reduction(const Kernel& kernel, int64_t count, typename Kernel::Total* parts,
                      Device device);

}  // namespace torch_knn::cuda
