#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/points/points.h"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 256;

// A warp takes a query through its item, a row to a lane, until it has k.
template <int kLanes, class T>
__global__ void __launch_bounds__(kThreads) find_first_within(const Search<T> search) {
  const int64_t width = search.query.width;
  const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
  for (int64_t output = warp_in_grid(); output < search.items.output.total_size();
       output += warps_in_grid()) {
    const int64_t part = search.items.output.part_of(output);
    if (part < 0 || part == search.items.output.count) continue;
    const Item item = search.items[part];
    if (!search.query_labels.takes_part(item.query_row(output))) continue;
    const TypedRow<T> query = search.query[item.query_row(output)];
    int64_t found = 0;
    for (int64_t first = 0; first < item.corpus.size && found < search.k; first += kWarp) {
      const int64_t index = first + lane_id();
      const int64_t row = item.corpus.begin + (index < item.corpus.size ? index : first);
      T sums[1];
      sums_of_tile<Term::Difference, kLanes>(&query, search.corpus[row], width, aligned, sums);
      const bool is_within = index < item.corpus.size && search.corpus_labels.takes_part(row) &&
                             sums[0] <= search.radius;
      const unsigned votes = __ballot_sync(kAllLanes, is_within);
      const int64_t column = found + votes_before(votes);
      if (is_within && column < search.k) {
        search.indices[output * search.k + column] = item.index_base + index;
      }
      found += __popc(votes);
    }
  }
}

}  // namespace

template <class T>
void launch_first_within(const Search<T>& search, Device device) {
  const unsigned blocks = blocks_for(search.items.output.total_size() * kWarp, kThreads);
  visit_lanes(search.query.width, [&](auto lanes) {
    find_first_within<lanes.value><<<blocks, kThreads, 0, device.stream>>>(search);
  });
}

TORCH_KNN_INSTANTIATE(launch_first_within);

}  // namespace torch_knn::cuda
