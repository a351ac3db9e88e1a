#include <ATen/Context.h>

#include "kernels/cuda/distance/pair_distance.h"
#include "kernels/cuda/distance/pair_gradient.h"
#include "ops/distance/cuda_pairwise.h"
#include "ops/distance/host.h"
#include "support/cuda_context.h"
#include "support/grouping.h"

namespace torch_knn {
namespace {

struct CudaBackend {
  template <class T>
  static void measure(const Pairs<T>& pairs, const at::Tensor& distances) {
    if (pairs.indices) {
      cuda::launch_pair_distances(pairs, distances.mutable_data_ptr<T>(), current_device());
    } else {
      measure_pairwise(pairs, distances.mutable_data_ptr<T>());
    }
    check_launches();
  }

  template <class T>
  static void differentiate(const PairGradients<T>& work, at::TensorOptions options) {
    if (!work.pairs.indices) {
      differentiate_pairwise(work, options);
    } else if (at::globalContext().deterministicAlgorithms()) {
      for (const Side side : {Side::Query, Side::Corpus}) {
        if (work.gradient(side)) differentiate_in_order(work, side, options);
      }
    } else {
      cuda::launch_scatter_gradients(work, current_device());
    }
    check_launches();
  }

  template <class T>
  static void differentiate_in_order(const PairGradients<T>& work, Side side,
                                     at::TensorOptions options) {
    const at::Tensor owners = at::empty({work.pairs.count()}, options.dtype(at::kLong));
    cuda::launch_pair_owners(work.pairs, side, owners.mutable_data_ptr<int64_t>(),
                             current_device());
    const Grouping grouping(owners,
                            (side == Side::Query ? work.pairs.query : work.pairs.corpus).rows);
    cuda::launch_gather_gradient(work, side, grouping.partition(),
                                 grouping.order.const_data_ptr<int64_t>(), current_device());
  }
};

}  // namespace

at::Tensor cuda_inverse_norms(const at::Tensor& rows) {
  at::Tensor result = at::empty(rows.sizes().slice(0, rows.dim() - 1), distance_options(rows));
  visit_dtype(rows, [&]<class T>(T) {
    cuda::launch_inverse_norms(typed_rows<T>(rows), result.mutable_data_ptr<T>(), current_device());
  });
  check_launches();
  return result;
}

TORCH_LIBRARY_IMPL(torch_knn, CUDA, library) { DistanceHost<CudaBackend>::register_in(library); }

}  // namespace torch_knn
