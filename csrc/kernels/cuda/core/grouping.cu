#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/common/binary_search.h"
#include "kernels/cuda/core/grouping.h"
#include "kernels/cuda/core/warp.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 256;

// Labels before the first group share key 0, and those after the last another.
template <class Label>
__global__ void __launch_bounds__(kThreads) make_keys(GroupingSort sort, const Label* labels) {
  const int64_t place = thread_in_grid();
  if (place >= sort.count) return;
  sort.keys[0][place] = min(max(labels[place], Label{-1}), Label{sort.groups}) + 1;
  sort.places[0][place] = place;
}

__global__ void __launch_bounds__(kThreads)
    find_groups(int count, int groups, const uint32_t* keys, const int* places, int64_t* order,
                int64_t* offsets) {
  const int64_t i = thread_in_grid();
  if (i < count) order[i] = places[i];
  if (i <= groups) offsets[i] = first_where(count, [&](int64_t place) { return keys[place] > i; });
}

struct Sorted {
  const uint32_t* keys;
  const int* places;
  size_t scratch_bytes;
};

// Without scratch, this only finds out how much it needs.
Sorted sort_pairs(GroupingSort sort, cudaStream_t stream) {
  cub::DoubleBuffer<uint32_t> keys(sort.keys[0], sort.keys[1]);
  cub::DoubleBuffer<int> places(sort.places[0], sort.places[1]);
  check_cuda(cub::DeviceRadixSort::SortPairs(sort.scratch, sort.scratch_bytes, keys, places,
                                             sort.count, 0, std::bit_width(sort.groups + 1U),
                                             stream));
  return {keys.Current(), places.Current(), sort.scratch_bytes};
}

}  // namespace

size_t grouping_scratch_bytes(const GroupingSort& sort) {
  return sort_pairs({sort.count, sort.groups}, nullptr).scratch_bytes;
}

template <class Label>
void launch_grouping(const GroupingSort& sort, const Label* labels, int64_t* order,
                     int64_t* offsets, Device device) {
  make_keys<<<blocks_for(sort.count, kThreads), kThreads, 0, device.stream>>>(sort, labels);
  const Sorted sorted = sort_pairs(sort, device.stream);
  const unsigned blocks = blocks_for(std::max(sort.count, sort.groups + 1), kThreads);
  find_groups<<<blocks, kThreads, 0, device.stream>>>(sort.count, sort.groups, sorted.keys,
                                                      sorted.places, order, offsets);
}

template decltype(launch_grouping<int32_t>) launch_grouping<int32_t>;
template decltype(launch_grouping<int64_t>) launch_grouping<int64_t>;

}  // namespace torch_knn::cuda
