#include "kernels/cuda/spatial/spatial.h"
#include "ops/spatial/spatial.h"
#include "support/warp_selectors.h"

namespace torch_knn {
namespace {

template <int kAxes, class T>
void search_cuda_tree(const Search<T>& search, const at::Tensor& like) {
  const cuda::Device device = current_device();
  const SpatialIndex<T, kAxes> index(
      search, like, cuda::kSpatialFanBits, [&](Point<T, kAxes>* points) {
        const Partition& parts = search.items.corpus;
        const Buffer<char> scratch(like, cuda::ordering_bytes<T, kAxes>(parts));
        check_cuda(cuda::order_points(points, parts, scratch.data(), device));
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
    search_cuda_tree<kNarrowSpace>(search, like);
  } else {
    search_cuda_tree<kWideSpace>(search, like);
  }
}

template <class T>
void run_cuda_sweep(const Search<T>& search, const at::Tensor& like) {
  const Buffer<T> columns(like, cuda::sweep_values(search));
  cuda::launch_sweep(search, columns.data(), current_device());
  check_launches();
}

template void run_cuda_sweep(const Search<float>&, const at::Tensor&);
template void run_cuda_sweep(const Search<double>&, const at::Tensor&);
template void run_cuda_spatial_search(const Search<float>&, const at::Tensor&);
template void run_cuda_spatial_search(const Search<double>&, const at::Tensor&);

}  // namespace torch_knn
