#pragma once

#include "kernels/cuda/select/select.h"
#include "support/aten.h"

namespace torch_knn {

template <class T>
void select_on_cuda(const ValueRows<T>& values, int64_t rows, const Output<T>& output);

template <class T>
using FirstPass = c10::function_ref<void(const cuda::SelectPass<T>&, cuda::Device)>;

// For k up to a warpful. Each of `rows` has `length` candidates, and `first` reads about `cost`
// values for each of those.
template <class T>
void select_by_warps(const FirstPass<T>& first, int64_t rows, int64_t length, int64_t cost,
                     const Output<T>& output);

// The same, where the caller chooses the splits of the first pass.
template <class T>
void select_in_splits(const FirstPass<T>& first, int64_t rows, int64_t length, int64_t splits,
                      const Output<T>& output);

// How many thread blocks share rows that are selected in bands.
int64_t band_blocks(int64_t rows, int64_t bytes_per_block, cuda::Device device);

}  // namespace torch_knn
