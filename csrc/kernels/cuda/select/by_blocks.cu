#include "kernels/cuda/core/parallel_for.cuh"
#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/select/bands.cuh"
#include "kernels/cuda/select/select.h"

namespace torch_knn::cuda {
namespace {

template <class Rows, class T>
__global__ void __launch_bounds__(kMaxSelectorThreads<T>, 2)
    select_by_blocks(const __grid_constant__ Rows rows,
                     const __grid_constant__ SelectPass<T> pass) {
  for (int64_t task = blockIdx.x; task < pass.rows * pass.splits; task += gridDim.x) {
    const int64_t number = task / pass.splits;
    const int64_t split = task % pass.splits;
    const auto row = rows[number];
    BlockSelector<T> selector(pass.space.k);
    selector.offer_each(row.length, [&](int64_t i) { return row[i]; }, split, pass.splits);
    selector.settle();
    for (int64_t i = threadIdx.x; i < pass.places(); i += blockDim.x) {
      pass.write(number, split, i, selector[i]);
    }
  }
}

template <class Row>
struct RowFrom {
  Row row;
  int64_t first;

  __device__ auto operator[](int64_t place) const { return row[first + place]; }
};

template <class Rows, class T>
__global__ void __launch_bounds__(kMaxSelectorThreads<T>, 2)
    select_by_bands(const Rows rows, const __grid_constant__ SelectPass<T> pass,
                    const __grid_constant__ Bands<T> bands) {
  for (int64_t task = blockIdx.x; task < pass.rows * pass.splits; task += gridDim.x) {
    const int64_t number = task / pass.splits;
    const int64_t split = task % pass.splits;
    const auto row = rows[number];
    const int64_t first = row.length * split / pass.splits;
    select_in_bands(bands, RowFrom<typename Rows::Row>{row, first},
                    row.length * (split + 1) / pass.splits - first, pass.places(),
                    [&pass, number, split](int64_t place, Candidate<T> chosen) {
                      pass.write(number, split, place, chosen);
                    });
  }
}

}  // namespace

template <class Source, class T>
void launch_band_select(const Source& source, const SelectPass<T>& pass, const Bands<T>& bands,
                        int64_t blocks, Device device) {
  const SelectorBlock<T> block(bands.k, 0);
  SharedMemoryKernel<select_by_bands<Source, T>, kMaxSelectorBlockBytes>::launch(
      blocks, block.threads, block.shared_bytes(), device, source, pass, bands);
}

template <class Source, class T>
void launch_block_select(const Source& source, const SelectPass<T>& pass, SelectorBlock<T> block,
                         Device device) {
  SharedMemoryKernel<select_by_blocks<Source, T>, kMaxSelectorBlockBytes>::launch(
      blocks_for(pass.rows * pass.splits, 1), block.threads, block.shared_bytes(), device, source,
      pass);
}

#define TORCH_KNN_SELECT(Source, T)                                                           \
  template void launch_block_select(const Source<T>&, const SelectPass<T>&, SelectorBlock<T>, \
                                    Device);                                                  \
  template void launch_band_select(const Source<T>&, const SelectPass<T>&, const Bands<T>&,   \
                                   int64_t, Device)

TORCH_KNN_SELECT(ValueRows, float);
TORCH_KNN_SELECT(ValueRows, double);
TORCH_KNN_SELECT(CandidateRows, float);
TORCH_KNN_SELECT(CandidateRows, double);

}  // namespace torch_knn::cuda

TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, torch_knn::cuda::RankValues);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, torch_knn::cuda::WriteSorted);
