#pragma once

// Each back end's part of the distance operators.

#include "kernels/common/problem.h"
#include "support/cuda_context.h"

namespace torch_knn {

template <class T>
void measure_on_cpu(const Pairs<T>& pairs, T* distances);
template <class T>
void differentiate_on_cpu(const PairGradients<T>& work);

// A centre for each part of the corpus, unless the metric is the inner product.
template <class T>
class CpuCentres {
 public:
  explicit CpuCentres(const Pairs<T>& pairs);

  const T* of(int64_t part) const {
    return values_.empty() ? nullptr : values_.data() + part * width_;
  }

 private:
  int64_t width_;
  std::vector<T> values_;
};

// All pairs by products, a block at a time.
template <class T>
bool cpu_blocks_pay(const Pairs<T>& pairs);
template <class T>
void measure_by_cpu_blocks(const Pairs<T>& pairs, T* distances);
template <class T>
void differentiate_by_cpu_blocks(const PairGradients<T>& work, Side side);

template <class T>
void measure_on_cuda(const Pairs<T>& pairs, T* distances, cuda::Device device);
template <class T>
void differentiate_on_cuda(const PairGradients<T>& work, cuda::Device device);

}  // namespace torch_knn
