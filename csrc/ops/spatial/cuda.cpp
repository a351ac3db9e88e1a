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
        const Buffer<char> room(like, cuda::ordering_bytes<T, kAxes>(parts));
        cuda::order_points(points, parts, room.data(), device);
      });
  Scratch scratch;
  const auto grid = selector_grid(cuda::SelectorSpace<T>(search), search.items.output.total_size(),
                                  scratch, device);
  cuda::launch_spatial_search(search, index.tree(), grid, device);
}

}  // namespace

template <class T>
void run_cuda_spatial_search(const Search<T>& search, const at::Tensor& like) {
  visit_either<kNarrowSpace, kWideSpace>(search.query.width <= kNarrowSpace, [&](auto axes) {
    search_cuda_tree<axes.value>(search, like);
  });
}

template <class T>
void run_cuda_sweep(const Search<T>& search, const at::Tensor& like) {
  const Buffer<T> columns(like, cuda::sweep_values(search));
  cuda::launch_sweep(search, columns.data(), current_device());
}

TORCH_KNN_INSTANTIATE(run_cuda_sweep);
TORCH_KNN_INSTANTIATE(run_cuda_spatial_search);

}  // namespace torch_knn
