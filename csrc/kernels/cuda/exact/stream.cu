#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/exact/direct.h"
#include "kernels/cuda/select/warp_pass.cuh"

namespace torch_knn::cuda {
namespace {

template <Term kTerm, int kLanes, class T>
struct MeasuredStream {
  Search<T> search;

  __device__ void scan(int64_t number, int64_t split, const SelectPass<T>& pass,
                       WarpfulSelector<T>& selector) const {
    const Item item = search.items[number / search.items.output.max_size];
    const int64_t query_row = item.query_row(number);
    if (!search.query_labels.takes_part(query_row)) return;
    const TypedRow<T> query = search.query[query_row];
    const int64_t width = search.query.width;
    const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
    for (int64_t first = split * kWarp; first < item.corpus.size; first += pass.splits * kWarp) {
      const int64_t index = first + lane_id();
      const int64_t corpus_row = item.corpus.begin + min(index, item.corpus.size - 1);
      const TypedRow<T> row = search.corpus[corpus_row];
      T sum[1];
      sums_of_tile<kTerm, kLanes>(&query, row, width, aligned, sum);
      Candidate<T> candidate = Candidate<T>::padding();
      if (index < item.corpus.size && search.is_eligible(item, number - item.output.begin, index)) {
        candidate = {search.rank(sum[0], query, row), static_cast<uint32_t>(index)};
      }
      selector.offer(candidate, pass.space);
    }
  }
};

}  // namespace

template <class T>
void launch_stream_search(const Search<T>& search, const SelectPass<T>& pass, Device device) {
  visit_measure<T>(search.metric, search.query.width, [&](auto term, auto lanes) {
    launch_warp_pass(MeasuredStream<term.value, lanes.value, T>{search}, pass, device);
  });
}

TORCH_KNN_INSTANTIATE(launch_stream_search);

}  // namespace torch_knn::cuda
