#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/graph/project.cuh"
#include "kernels/cuda/index/graph/beam.h"

namespace torch_knn::cuda {
namespace {

using graph::BeamSearch;
using graph::kExpanded;

constexpr uint64_t kNone = graph::kNoKey<uint64_t>;
static_assert(graph::kRoutingTrees * kTeamLanes == kWarp && graph::kRoutingLeafRows == kTeamLanes);

// The least distinct keys so far, in order. A warp shares it.
struct SortedKeys {
  uint64_t* keys;
  int capacity;
  int size = 0;

  __device__ bool is_full() const { return size == capacity; }

  __device__ bool admits(uint64_t key) const {
    return key < (is_full() ? keys[size - 1] & ~kExpanded : kNone);
  }

  // One key a lane, or kNone. Returns the first place that changed.
  __device__ int offer(uint64_t offered) {
    int changed = capacity;
    for (unsigned votes = __ballot_sync(kAllLanes, admits(offered)); votes != 0;
         votes &= votes - 1) {
      const uint64_t key = __shfl_sync(kAllLanes, offered, __ffs(votes) - 1);
      int place = 0;
      for (int first = 0; first == place && first < size; first += kWarp) {
        place += __popc(
            __ballot_sync(kAllLanes, first + lane_id() < size && keys[first + lane_id()] < key));
      }
      if (place == capacity || (place < size && (keys[place] & ~kExpanded) == key)) continue;
      size = min(size + 1, capacity);
      for (int last = size - 1; last >= place; last -= kWarp) {
        const int i = last - lane_id();
        const uint64_t moved = i > place ? keys[i - 1] : key;
        __syncwarp();
        if (i >= place) keys[i] = moved;
      }
      __syncwarp();
      changed = min(changed, place);
    }
    return changed;
  }

  // Marks the first unexpanded key from `cursor` on, and returns its row, or -1.
  __device__ int32_t expand_next(int& cursor) {
    for (; cursor < size; cursor += kWarp) {
      const uint64_t key = cursor + lane_id() < size ? keys[cursor + lane_id()] : kNone;
      const unsigned votes = __ballot_sync(kAllLanes, (key & kExpanded) == 0);
      if (votes == 0) continue;
      const int lane = __ffs(votes) - 1;
      __syncwarp();
      if (lane_id() == lane) keys[cursor + lane] = key | kExpanded;
      __syncwarp();
      cursor += lane + 1;
      return __shfl_sync(kAllLanes, graph::tag_in(key) / 2, lane);
    }
    return -1;
  }
};

// Each team goes down its own tree from `node`.
__device__ __noinline__ graph::Route route(const BeamSearch& search, Row<float> query, int64_t node,
                                           bool aligned) {
  const graph::Trees& trees = search.trees;
  graph::Route way = {node};
  while (__any_sync(kAllLanes, way.node < trees.leaves())) {
    const bool has_arrived = way.node >= trees.leaves();
    const graph::Split split = trees.split(lane_id() / kTeamLanes, has_arrived ? 1 : way.node);
    const float projection = project(query, search.end_of_split(split.from),
                                     search.end_of_split(split.to), search.rows.width, aligned);
    if (!has_arrived) way.turn(split, projection);
  }
  return way;
}

// Offers each lane's row and its copies to the results.
__device__ void collect(const BeamSearch& search, int64_t query_row, SortedKeys& results,
                        uint64_t key) {
  while (__any_sync(kAllLanes, results.admits(key))) {
    const int32_t row = results.admits(key) ? static_cast<int32_t>(graph::tag_in(key) / 2) : -1;
    const int32_t copy = row < 0 ? -1 : search.next_copy(row);
    results.offer(row >= 0 && search.may_return(query_row, row) ? key : kNone);
    key = copy < 0 ? kNone : graph::key_of(graph::value_in(key), graph::unexpanded_tag(copy));
  }
}

// One warp's search for one query.
template <Term kTerm, int kLanes>
struct Walker {
  const BeamSearch& search;
  int64_t number;
  Row<float> query;
  bool aligned;
  // It forgets a row when another takes its cell. That row is then measured again, and turned away.
  int32_t* visited;
  int visited_bits;
  SortedKeys results;
  SortedKeys beam;

  // One row a lane, or -1.
  __device__ __forceinline__ uint64_t key_of(int32_t row) const {
    const int64_t width = search.rows.width;
    const Row<float> values = row < 0 ? query : search.rows[row];
    float sum[1];
    sums_of_tile<kTerm, kLanes>(&query, values, width, aligned, sum);
    const float distance = distance_from_sum(search.metric, sum[0], query, values, width);
    return row < 0 || isnan(distance) ? kNone : graph::key_of(distance, graph::unexpanded_tag(row));
  }

  __device__ __forceinline__ void walk() {
    const int lane = lane_id();
    for (int i = lane; i < 1 << visited_bits; i += kWarp) visited[i] = -1;
    __syncwarp();
    beam.size = 0;
    graph::Route way = {0, 1};
    int64_t first_leaf = 0;
    int routes = 0;
    int cursor = 0;
    int most_expanded = 0;
    const int32_t* edges = nullptr;
    int64_t edges_left = 0;
    int64_t outward = 0;
    while (true) {
      int32_t row = -1;
      if (routes < 2 && way.other_node != 0) {
        way = route(search, query, way.other_node, aligned);
        if (routes++ == 0) first_leaf = __shfl_sync(kAllLanes, way.node, 0);
        row = search.leaf_row(lane / kTeamLanes, way.node, lane % kTeamLanes);
      } else if (edges_left > 0) {
        if (lane < edges_left) row = search.checked(__ldg(edges + lane));
        edges += kWarp;
        edges_left -= kWarp;
      } else if (const int32_t expanded = beam.expand_next(cursor); expanded >= 0) {
        if (search.ends_early(cursor - 1, beam.keys[0])) return;
        most_expanded = max(most_expanded, cursor - 1);
        if (search.narrows(most_expanded, beam.keys[0])) {
          beam.capacity = search.near_width;
          beam.size = min(beam.size, beam.capacity);
        }
        edges = search.edges + expanded * search.degree;
        edges_left = search.degree;
        continue;
      } else if (outward < search.trees.rows && !beam.is_full()) {
        row = search.outward_row(first_leaf, outward + lane);
        outward += kWarp;
      } else {
        return;
      }

      if (search.is_absent(number, row)) row = -1;
      if (row >= 0 &&
          atomicExch(visited + (row * 0x9e3779b1U >> (32 - visited_bits)), row) == row) {
        row = -1;
      }
      if (!__any_sync(kAllLanes, row >= 0)) continue;
      const uint64_t key = key_of(row);
      cursor = min(cursor, beam.offer(key));
      if (search.has_labels()) collect(search, number, results, key);
    }
  }

  __device__ __forceinline__ void find() {
    const int lane = lane_id();
    for (int64_t width = search.beam_width; !search.scans(width); width *= graph::kBeamGrowth) {
      beam.capacity = width;
      walk();
      if (beam.size > 0 && graph::value_in(beam.keys[0]) > search.usual_distance) break;
      if (!search.has_labels()) {
        const int count = min(beam.size, results.capacity);
        for (int i = lane; i - lane < count; i += kWarp) {
          collect(search, number, results, i < count ? beam.keys[i] & ~kExpanded : kNone);
        }
        return;
      }
      if (!beam.is_full() ||
          (results.is_full() && graph::value_in(results.keys[results.size - 1]) <=
                                    graph::value_in(beam.keys[search.trusted_place(width)]))) {
        return;
      }
      if (search.gives_up && !results.is_full()) break;
    }
    if (search.gives_up) {
      results.size = 0;
      return;
    }
    for (int64_t i = lane;; i += kWarp) {
      const int32_t row = search.unmasked_row(i);
      if (!__any_sync(kAllLanes, row >= 0)) return;
      const bool is_eligible = row >= 0 && search.may_return(number, row);
      if (__any_sync(kAllLanes, is_eligible)) results.offer(key_of(is_eligible ? row : -1));
    }
  }
};

// The bounds leave registers for 20 warps, though some GPUs hold only 16 blocks.
template <Term kTerm, int kLanes>
__global__ void __launch_bounds__(2 * kWarp, 10)
    search_graph(const __grid_constant__ BeamSearch search, const BeamGrid grid) {
  extern __shared__ uint64_t memory[];
  uint64_t* keys = grid.scratch ? grid.scratch + blockIdx.x * grid.keys_per_warp
                                : memory + (1 << grid.visited_bits) / 2;
  for (int64_t number = blockIdx.x; number < search.query.rows; number += gridDim.x) {
    Walker<kTerm, kLanes> walker = {search,
                                    number,
                                    search.query[number],
                                    is_aligned(search.query) && is_aligned(search.rows),
                                    reinterpret_cast<int32_t*>(memory),
                                    grid.visited_bits,
                                    {keys, static_cast<int>(search.reachable_k())},
                                    {keys + search.reachable_k(), 0}};
    if (__all_sync(kAllLanes, search.query.is_finite(number, lane_id(), kWarp))) walker.find();
    for (int64_t column = lane_id(); column < search.output.k; column += kWarp) {
      search.write(number, column, column < walker.results.size ? keys[column] : kNone);
    }
    __syncwarp();
  }
}

}  // namespace

void launch_beam_search(const BeamSearch& search, const BeamGrid& grid, Device device) {
  visit_product_measure(search.metric, search.rows.width, [&](auto term, auto lanes) {
    SharedMemoryKernel<search_graph<term.value, lanes.value>, BeamGrid::kSharedBytes>::launch(
        grid.blocks, kWarp, grid.shared_bytes(), device, search, grid);
  });
}

}  // namespace torch_knn::cuda
