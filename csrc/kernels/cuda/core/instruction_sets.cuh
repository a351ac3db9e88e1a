#pragma once

// A kernel that lacks its instructions is bounded to one warp. The host can see that, even in code
// that the driver compiled from PTX, and so can the test of shared memory.

#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

#if __CUDA_ARCH__ >= 800
inline constexpr bool kHasMma = true;
#else
inline constexpr bool kHasMma = false;
#endif

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
inline constexpr bool kHasWgmma = true;
#else
inline constexpr bool kHasWgmma = false;
#endif

}  // namespace torch_knn::cuda
