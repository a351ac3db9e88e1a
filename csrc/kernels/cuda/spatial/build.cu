// Each round sorts every segment of the points along its widest axis, which cuts it in four. A
// segment is the part of an item within an aligned block of places.

#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/cuda/core/parallel_for.cuh"
#include "kernels/cuda/spatial/spatial.h"

namespace torch_knn::cuda {
namespace {

constexpr int kBitsPerRound = 2;
// A block of this many bits holds all places.
constexpr int kWholeBits = 31;

struct Segments {
  Partition parts;
  int block_bits;

  // Rises with the place. Rows in no item have segments too, which keep them where they are.
  __device__ int64_t number(int64_t place, int64_t part) const {
    return part + 1 + (place >> block_bits);
  }

  int64_t count() const { return parts.count + 2 + (parts.total_size() >> block_bits); }
};

template <class T, int kAxes>
struct Round {
  Segments segments;
  const Point<T, kAxes>* points;
  const uint32_t* order;  // Null in the first round.
  Cut<T>* cuts;

  __device__ uint32_t source(int64_t place) const { return order ? order[place] : place; }
};

// An item is a place, and the first of each segment acts.
template <class T, int kAxes>
struct ChooseCuts {
  Round<T, kAxes> round;

  __device__ void operator()(int64_t place) const {
    const Segments& segments = round.segments;
    const int64_t part = segments.parts.part_of(place);
    if (part < 0 || part == segments.parts.count) return;
    const Span item = segments.parts.span(part);
    const int64_t block = place >> segments.block_bits;
    if (place != max(item.begin, block << segments.block_bits)) return;
    const int64_t end = min(item.begin + item.size, (block + 1) << segments.block_bits);
    round.cuts[segments.number(place, part)] = choose_cut<T, kAxes>(
        end - place, [&](int64_t i) { return round.points[round.source(place + i)]; });
  }
};

// An item is a place.
template <class T, int kAxes>
struct MakeKeys {
  Round<T, kAxes> round;
  uint64_t* keys;
  uint32_t* sources;  // May be the round's order.

  __device__ void operator()(int64_t place) const {
    const int64_t segment = round.segments.number(place, round.segments.parts.part_of(place));
    const uint32_t source = round.source(place);
    const Point<T, kAxes>& point = round.points[source];
    uint32_t key = UINT32_MAX;
    if (point.takes_part()) {
      // From a near origin, a float tells doubles apart well enough.
      const Cut<T> cut = round.cuts[segment];
      const T origin = sizeof(T) == sizeof(float) ? 0 : cut.origin;
      key = ordered_bits(static_cast<float>(point.values[cut.axis] - origin));
    }
    keys[place] = uint64_t(segment) << 32 | key;
    sources[place] = source;
  }
};

template <class T, int kAxes>
struct GatherPoints {
  const Point<T, kAxes>* points;
  const uint32_t* order;
  Point<T, kAxes>* ordered;

  __device__ void operator()(int64_t place) const { ordered[place] = points[order[place]]; }
};

template <class T, int kAxes>
struct Workspace {
  int64_t bytes = 0;
  cub::DoubleBuffer<uint64_t> keys;
  cub::DoubleBuffer<uint32_t> order;
  Cut<T>* cuts;
  Point<T, kAxes>* ordered;
  char* sort_scratch;
  size_t sort_bytes = 0;

  // With null memory, this only counts the bytes.
  Workspace(const Partition& parts, char* memory) {
    const int count = static_cast<int>(parts.total_size());
    const auto take = [&]<class Value>(Value*& pointer, int64_t values) {
      pointer = memory ? reinterpret_cast<Value*>(memory + bytes) : nullptr;
      bytes += round_up(values * sizeof(Value), 256);
    };
    for (uint64_t*& buffer : keys.d_buffers) take(buffer, count);
    for (uint32_t*& buffer : order.d_buffers) take(buffer, count);
    take(cuts, Segments{parts, kSpatialFanBits}.count());
    take(ordered, count);
    cub::DeviceRadixSort::SortPairs(nullptr, sort_bytes, keys, order, count);
    take(sort_scratch, sort_bytes);
  }
};

}  // namespace

template <class T, int kAxes>
int64_t ordering_bytes(const Partition& parts) {
  return Workspace<T, kAxes>(parts, nullptr).bytes;
}

template <class T, int kAxes>
void order_points(Point<T, kAxes>* points, const Partition& parts, char* scratch, Device device) {
  Workspace<T, kAxes> space(parts, scratch);
  const int count = static_cast<int>(parts.total_size());
  int size_bits = std::bit_width(static_cast<uint64_t>(parts.max_size - 1));
  // The first round takes whole items, wherever they lie.
  for (bool is_first = true; is_first || size_bits > int{kSpatialFanBits};
       is_first = false, size_bits -= kBitsPerRound) {
    const Segments segments = {parts, is_first ? kWholeBits : size_bits};
    const Round<T, kAxes> round = {segments, points, is_first ? nullptr : space.order.Current(),
                                   space.cuts};
    launch_for(ChooseCuts<T, kAxes>{round}, count, device);
    launch_for(MakeKeys<T, kAxes>{round, space.keys.Current(), space.order.Current()}, count,
               device);
    const int key_bits = 32 + std::bit_width(static_cast<uint64_t>(segments.count() - 1));
    check_cuda(cub::DeviceRadixSort::SortPairs(space.sort_scratch, space.sort_bytes, space.keys,
                                               space.order, count, 0, key_bits, device.stream));
  }
  launch_for(GatherPoints<T, kAxes>{points, space.order.Current(), space.ordered}, count, device);
  check_cuda(cudaMemcpyAsync(points, space.ordered, count * sizeof(*points),
                             cudaMemcpyDeviceToDevice, device.stream));
}

#define TORCH_KNN_TREE(T, kAxes)                                                 \
  template int64_t ordering_bytes<T, kAxes>(const Partition&);                   \
  template void order_points(Point<T, kAxes>*, const Partition&, char*, Device); \
  template void launch_for(const MakePoints<T, kAxes>&, int64_t, Device);        \
  template void launch_for(const MakeBoxes<T, kAxes>&, int64_t, Device)

TORCH_KNN_TREE(float, kNarrowSpace);
TORCH_KNN_TREE(float, kWideSpace);
TORCH_KNN_TREE(double, kNarrowSpace);
TORCH_KNN_TREE(double, kWideSpace);

}  // namespace torch_knn::cuda
