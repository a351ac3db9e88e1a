#include "ops/spatial/cuda_index.h"
#include "support/warp_selectors.h"

namespace torch_knn {
namespace {

template <int kAxes, class T>
void search_cuda_tree(const Search<T>& search, const at::Tensor& like, cuda::Device device) {
  const auto index =
      cuda_index<kAxes>(search.corpus, search.corpus_labels, search.items.corpus, like, device);
  Scratch scratch;
  const auto grid = selector_grid(cuda::SelectorSpace<T>(search), search.items.output.total_size(),
                                  scratch, device);
  cuda::launch_spatial_search(search, index.tree(), grid, device);
}

}  // namespace

template <class T>
void run_cuda_spatial_search(const Search<T>& search, const at::Tensor& like, cuda::Device device) {
  visit_either<kNarrowSpace, kWideSpace>(search.query.width <= kNarrowSpace, [&](auto axes) {
    search_cuda_tree<axes.value>(search, like, device);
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
