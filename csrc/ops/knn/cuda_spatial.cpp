#include "kernels/cuda/spatial.h"
#include "ops/knn/spatial.h"
#include "ops/select/cuda_passes.h"

namespace torch_knn {
namespace {

template <int kAxes, class T>
void search_tree(const Search<T>& search, const at::Tensor& like) {
  const cuda::Device device = current_device();
  const SpatialIndex<T, kAxes> index(
      search, like, cuda::kSpatialFanBits, [&](Point<T, kAxes>* points, int64_t count) {
        size_t bytes = 0;
        check_cuda(cuda::sort_points(points, count, nullptr, bytes, device));
        const Buffer<char> scratch(like, static_cast<int64_t>(bytes));
        check_cuda(cuda::sort_points(points, count, scratch.data(), bytes, device));
      });
  const WarpSelectors<T> selectors(cuda::SelectorSpace<T>(search), search.items.output.total_size(),
                                   cuda::kSpatialWarps, device);
  cuda::launch_spatial_search(search, index.tree(), selectors.space, selectors.blocks, device);
  check_launches();
}

}  // namespace

template <class T>
void run_cuda_spatial_search(const Search<T>& search, const at::Tensor& like) {
  if (search.query.width <= kNarrowSpace) {
    search_tree<kNarrowSpace>(search, like);
  } else {
    search_tree<kWideSpace>(search, like);
  }
}

template void run_cuda_spatial_search(const Search<float>&, const at::Tensor&);
template void run_cuda_spatial_search(const Search<double>&, const at::Tensor&);

}  // namespace torch_knn
