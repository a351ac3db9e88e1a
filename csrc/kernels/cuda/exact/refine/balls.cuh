#pragma once

// Lists the corpus rows in each group's ball, and makes a scope of the groups that fit. The whole
// crew makes each call.

#include "kernels/cuda/exact/refine/groups.cuh"

namespace torch_knn::cuda {

// Finding a wide ball's rows costs about as much as the direct search of a few queries.
__device__ inline bool is_worth_a_ball(const QueryGroup& group) {
  return group.queries >= 8 ||
         (group.queries > 0 && (8 * group.radius < group.norm || isinf(group.radius)));
}

template <class T>
class BallLister {
 public:
  struct Ball {
    Vec4<T> first_probe;
    int begin;  // The rows of its item. There are none if it is not wanted.
    int end;
    float square;  // Infinite to take them all.
    int count;     // This block's rows, or the place for its next one.
    int earlier;   // The rows of the blocks that came before.
  };

  struct Pair {
    int row;
    int group;
  };

  struct Shared {
    Ball balls[kMaxQueryGroups];
    Pair queues[kRefineWarps][2 * kWarp];
  };

  __device__ BallLister(const Refinement<T>& refinement, int groups, Shared& shared)
      : own_(refinement), search_(refinement.work.search), groups_(groups), shared_(shared) {}

  // Goes over the rows twice: to count, and then to list.
  __device__ void run(ResidentCrew& crew) const {
    for (int i = threadIdx.x; i < groups_; i += blockDim.x) {
      const QueryGroup group = own_.groups[i];
      const Span rows = is_worth_a_ball(group) ? search_.items[group.item].corpus : Span{};
      shared_.balls[i] = {*reinterpret_cast<const Vec4<T>*>(own_.probes + i * kProbeColumns),
                          static_cast<int>(rows.begin),
                          static_cast<int>(rows.begin + rows.size),
                          group.radius * group.radius,
                          0,
                          0};
    }
    visit_rows(crew, false);
    for (int i = threadIdx.x; i < groups_; i += blockDim.x) {
      shared_.balls[i].earlier = atomicAdd(&own_.groups[i].rows, shared_.balls[i].count);
    }
    crew.sync();
    if (crew.thread() == 0) choose_parts();
    crew.sync();
    for (int i = threadIdx.x; i < groups_; i += blockDim.x) {
      Ball& ball = shared_.balls[i];
      const int part = own_.groups[i].part;
      if (part < 0) ball.end = 0;
      if (part >= 0) ball.count = static_cast<int>(own_.row_offsets[part]) + ball.earlier;
    }
    visit_rows(crew, true);
  }

 private:
  __device__ void choose_parts() const {
    int parts = 0;
    int64_t queries = own_.query_offsets[0] = 0;
    int64_t rows = own_.row_offsets[0] = 0;
    for (int i = 0; i < groups_; ++i) {
      const QueryGroup group = own_.groups[i];
      const int64_t tiles = (rows + group.rows) / kTileRows + parts + 1;
      if (!is_worth_a_ball(group) || tiles > own_.tile_capacity) continue;
      own_.groups[i].part = parts++;
      own_.query_offsets[parts] = queries += group.queries;
      own_.row_offsets[parts] = rows += group.rows;
    }
    *own_.part_count = parts;
  }

  __device__ void accept(Pair pair, bool lists) const {
    const int place = atomicAdd(&shared_.balls[pair.group].count, 1);
    if (lists) own_.row_list[place] = pair.row;
  }

  __device__ __noinline__ void measure(const Pair* queue, int size, bool lists) const {
    const bool aligned = is_aligned(search_.query) && is_aligned(search_.corpus);
    __syncwarp();
    for (int first = 0; first < size; first += kWarp / kTeamLanes) {
      const int i = first + lane_id() / kTeamLanes;
      const Pair pair = queue[min(i, size - 1)];
      const T square = sum_of_pair<kLengthTerm, kTeamLanes>(
          search_.query[own_.groups[pair.group].leader], search_.corpus[pair.row],
          search_.query.width, aligned);
      if (i < size && lane_id() % kTeamLanes == 0 && square <= shared_.balls[pair.group].square) {
        accept(pair, lists);
      }
    }
    __syncwarp();
  }

  __device__ __noinline__ void visit_rows(Crew crew, bool lists) const {
    constexpr int kVecs = kProbeColumns / kVecSize;
    Pair* queue = shared_.queues[threadIdx.x / kWarp];
    const int64_t count = search_.corpus.rows;
    __syncthreads();
    for (int64_t first = crew.warp() * kWarp; first < count; first += crew.threads()) {
      const auto row = static_cast<int>(min(first + lane_id(), count - 1));
      const bool is_kept = first + lane_id() < count && own_.copies.kept[row];
      Vec4<T> probe[kVecs];
#pragma unroll
      for (int i = 0; i < kVecs; ++i) probe[i] = probe_of(search_.corpus, row, i);
      int size = 0;
      for (int group = 0; group < groups_; ++group) {
        const Ball& ball = shared_.balls[group];
        if (ball.end <= first || ball.begin >= first + kWarp) continue;
        const bool may_enter = is_kept && row >= ball.begin && row < ball.end;
        if (isinf(ball.square)) {
          if (may_enter) accept({row, group}, lists);
          continue;
        }
        T square = 0;
        const auto add = [&](const Vec4<T>& own, Vec4<T> other) {
#pragma unroll
          for (int j = 0; j < kVecSize; ++j) {
            square = add_term<Term::Difference>(square, own.values[j], other.values[j]);
          }
        };
        add(probe[0], ball.first_probe);
        if (!__any_sync(kAllLanes, square <= ball.square)) continue;
#pragma unroll
        for (int i = 1; i < kVecs; ++i)
          add(probe[i], reinterpret_cast<const Vec4<T>*>(own_.probes)[group * kVecs + i]);
        push_lanes(queue, size, may_enter && square <= ball.square, Pair{row, group});
        if (size < kWarp) continue;
        measure(queue, size, lists);
        size = 0;
      }
      measure(queue, size, lists);
    }
    __syncthreads();
  }

  const Refinement<T>& own_;
  const Search<T>& search_;
  int groups_;
  Shared& shared_;
};

}  // namespace torch_knn::cuda
