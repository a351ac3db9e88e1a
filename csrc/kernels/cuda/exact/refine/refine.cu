#include "kernels/cuda/core/parallel_for.cuh"
#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/exact/filter/epilogues.cuh"
#include "kernels/cuda/exact/filter/fp16_packer.cuh"
#include "kernels/cuda/exact/filter/quant_params.cuh"
#include "kernels/cuda/exact/filter/rerank.cuh"
#include "kernels/cuda/exact/filter/segments.cuh"
#include "kernels/cuda/exact/refine/balls.cuh"
#include "kernels/cuda/tile/mma.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = kRefineWarps * kWarp;
constexpr int kSharedBytes = kScanStages.shared_bytes;
static_assert(kThreads == mma::kThreads<Fp16>);

#if __CUDA_ARCH__ >= 800

// The direct search serves this many queries in less time than a round takes.
constexpr int64_t kFewQueries = 32;
constexpr int kMaxRounds = 6;

using Packer = Fp16Packer<4>;

__device__ char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

// The steps are not inlined, so that each has the registers to itself.

// Whether two rows of a sample hash alike. It borrows the memory of the witnesses.
template <class T>
__device__ __noinline__ bool sample_has_copies(const Copies<T>& copies, ResidentCrew& crew) {
  using Team = TeamOf<Copies<T>>;
  constexpr int64_t kRowsPerSample = 32;
  const int64_t count = copies.rows.rows;
  const int64_t places = ceil_div(count, 4);
  for (int64_t i = crew.thread(); i < places; i += crew.threads()) copies.witnesses[i] = 0;
  if (crew.thread() == 0) *copies.counts = {};
  crew.sync();
  for (int64_t i = crew.thread() / Team::kSize; i < count / kRowsPerSample;
       i += crew.threads() / Team::kSize) {
    const int64_t row = i * kRowsPerSample + mix_bits(i) % kRowsPerSample;
    if (!copies.labels.takes_part(row)) continue;
    const uint64_t hash = copies.hash(row, Team{});
    const auto mark = static_cast<int32_t>(hash >> 32);
    if (Team::rank() == 0 &&
        atomicExch(copies.witnesses + static_cast<uint32_t>(hash) % places, mark) == mark) {
      copies.counts->masked = 1;
    }
  }
  crew.sync();
  const bool found = copies.counts->masked > 0;
  crew.sync();
  return found;
}

template <class T>
__device__ __noinline__ void mask_copies(const Copies<T>& copies, ResidentCrew& crew) {
  using Team = TeamOf<Copies<T>>;
  const auto for_each_row = [&](int lanes, auto step, auto... team) {
    const int64_t stride = crew.threads() / lanes;
    for (int64_t row = crew.thread() / lanes; row < copies.rows.rows; row += stride)
      step(row, team...);
    crew.sync();
  };
  if (!sample_has_copies(copies, crew)) {
    return for_each_row(1, [&](int64_t row) { copies.kept[row] = copies.labels.takes_part(row); });
  }
  for_each_row(1, ClearCopies<T>{copies});
  for_each_row(Team::kSize, HashCopies<T>{copies}, Team{});
  for_each_row(Team::kSize, WitnessCopies<T>{copies}, Team{});
  for_each_row(1, MaskCopies<T>{copies});
}

// Puts each query into the scope, or else leaves it to the next round or to the fallback.
template <class T>
__device__ __noinline__ void make_scope(const Refinement<T>& own, RowList queries, RowList next,
                                        bool takes_whole_items, ResidentCrew& crew) {
  using Lister = BallLister<T>;
  static_assert(sizeof(typename Lister::Shared) <= kSharedBytes);
  if (crew.thread() == 0) next.offsets[1] = 0;
  const int groups = QueryGrouper<T>(own, queries, takes_whole_items).run(crew);
  Lister(own, groups, *reinterpret_cast<typename Lister::Shared*>(shared_memory())).run(crew);
  for (int64_t place = crew.thread(); place < queries.offsets[1]; place += crew.threads()) {
    const Membership member = own.members[place];
    const int64_t row = queries.rows[place];
    const QueryGroup* group = member.group < 0 ? nullptr : own.groups + member.group;
    if (group && group->part >= 0) {
      own.query_list[own.query_offsets[group->part] + member.place] = row;
    } else if (group ? is_worth_a_ball(*group) : member.group == Membership::kNoGroup) {
      next.append(row);
    } else {
      list_for_fallback(own.work.search, own.work.fallback, row);
    }
  }
  crew.sync();
}

template <class T>
__device__ __noinline__ void pack_parts(const FilterWork<T>& work, ResidentCrew& crew) {
  for (int64_t part = crew.block; part < work.scope.rows.count; part += crew.blocks) {
    choose_quant_params(work, part);
  }
  crew.sync();
  const int64_t count = packed_row_count(work.scope);
  const int64_t stride = crew.threads() / Packer::kLanes;
  for (int64_t row = crew.thread() / Packer::kLanes; row < count; row += stride) {
    pack_corpus_row<Packer>(work, row);
  }
}

template <class T>
__device__ __noinline__ void pack_chunk(const FilterWork<T>& work, const SegmentPlan& plan,
                                        Crew crew) {
  for (int scan = crew.blocks - 1 - crew.block; scan < plan.scans; scan += crew.blocks) {
    plan_segments(plan, scan, work.scope, work.chunk, work.corpus.steps);
  }
  for (int64_t slot = crew.thread() / Packer::kLanes; slot < work.chunk.slot_count();
       slot += crew.threads() / Packer::kLanes) {
    pack_slot<Packer>(work, slot);
  }
}

template <class Epilogue, class T>
__device__ __noinline__ void scan_chunk(RoundState<T>& state, Pass pass, SegmentTable segments,
                                        Crew crew) {
  if (threadIdx.x == 0) {
    state.scan = {pass, state.work.corpus, state.work.chunk, state.work.search.same_group};
    state.scan.segments = segments;
  }
  __syncthreads();
  mma::run<Fp16, ScanTask, Epilogue>(state.scan, crew);
}

template <class T>
__device__ __noinline__ void set_thresholds(const FilterWork<T>& work, Crew crew) {
  for (int64_t slot = crew.warp(); slot < work.chunk.slot_count(); slot += crew.warps()) {
    set_threshold(work, slot);
  }
}

template <Term kTerm, int kLanes, class T>
__device__ __noinline__ void rerank_with(const FilterWork<T>& work, const SelectorSpace<T>& space,
                                         Crew crew) {
  auto* queue = reinterpret_cast<int64_t*>(shared_memory() + kRefineSelectorBytes) +
                threadIdx.x / kWarp * kWarp;
  for (int64_t slot = crew.warp(); slot < work.chunk.slot_count(); slot += crew.warps()) {
    rerank_query<kTerm, kLanes, std::is_same_v<T, float>>(work, space, {}, slot, queue);
    __syncwarp();
  }
}

template <int kLanes, class T>
__device__ void rerank(const FilterWork<T>& work, const SelectorSpace<T>& space, Crew crew) {
  const Metric metric = work.search.metric;
  if (metric == Metric::InnerProduct) return rerank_with<Term::Product, kLanes>(work, space, crew);
  if (metric == Metric::Cosine) return rerank_with<Term::UnitDifference, kLanes>(work, space, crew);
  rerank_with<Term::Difference, kLanes>(work, space, crew);
}

// The filter again, over the scope that was made.
template <class T>
__device__ void run_round(const Refinement<T>& own, RowList next, ResidentCrew& crew) {
  RoundState<T>& state = own.states[crew.block];
  FilterWork<T>& work = state.work;
  const int parts = *own.part_count;
  const int64_t queries = own.query_offsets[parts];
  const int64_t rows = own.row_offsets[parts];
  if (threadIdx.x == 0) {
    work = own.work;
    work.retry.rows = next;
    work.scope = {{parts, queries, own.query_offsets},
                  {parts, rows, own.row_offsets},
                  nullptr,
                  own.query_list,
                  own.row_list};
    work.chunk.has_two_phases = false;
    work.chunk.sampling =
        sampling_for(rows / parts / kTileRows, work.corpus.steps, own.plan.pairs_needed);
  }
  __syncthreads();
  pack_parts(work, crew);
  const int64_t blocks = ceil_div(queries, kBlockSlots);
  for (int64_t first = 0; first < blocks; first += own.work.chunk.blocks) {
    __syncthreads();
    if (threadIdx.x == 0) {
      work.chunk.first_block = first;
      work.chunk.blocks = min(blocks - first, int64_t{own.work.chunk.blocks});
    }
    __syncthreads();
    pack_chunk(work, own.plan, crew);
    crew.sync();
    scan_chunk<BoundEpilogue<Fp16Scores>>(state, Pass::Bound, own.plan.tables[0], crew);
    crew.sync();
    set_thresholds(work, crew);
    crew.sync();
    scan_chunk<CollectEpilogue<Fp16Scores>>(state, Pass::Collect, own.plan.tables[1], crew);
    crew.sync();
    work.search.query.width <= kMaxOneLaneWidth ? rerank<1>(work, own.selectors, crew)
                                                : rerank<kTeamLanes>(work, own.selectors, crew);
    crew.sync();
  }
}

#endif

template <class T>
__global__ void __launch_bounds__(kHasMma ? kThreads : kWarp, 1)
    refine(const __grid_constant__ Refinement<T> own) {
#if __CUDA_ARCH__ >= 800
  RowList queries = own.work.retry.rows;
  const int64_t first_count = queries.offsets[1];
  if (first_count <= kFewQueries) {
    if (thread_in_grid() < first_count) {
      list_for_fallback(own.work.search, own.work.fallback, queries.rows[thread_in_grid()]);
    }
    return;
  }
  ResidentCrew crew(own.crew);
  if (!crew.has_this_block()) return;
  mask_copies(own.copies, crew);
  // Without its copies, the corpus may do as it is, also for queries that are near nothing.
  bool takes_whole_items = own.copies.counts->masked >= CopyCounts::kEnough;
  for (int round = 0; round < kMaxRounds && queries.offsets[1] > kFewQueries; ++round) {
    const RowList next = own.spare_lists[round % 2];
    make_scope(own, queries, next, takes_whole_items, crew);
    const bool has_parts = *own.part_count > 0;
    if (has_parts) run_round(own, next, crew);
    queries = next;
    takes_whole_items = false;
    if (!has_parts) break;
  }
  for (int64_t place = crew.thread(); place < queries.offsets[1]; place += crew.threads()) {
    list_for_fallback(own.work.search, own.work.fallback, queries.rows[place]);
  }
#else
  __trap();
#endif
}

}  // namespace

template <class T>
void launch_refine(const Refinement<T>& refinement, Device device) {
  SharedMemoryKernel<refine<T>, kSharedBytes>::launch(device.multiprocessors, kThreads,
                                                      kSharedBytes, device, refinement);
}

TORCH_KNN_INSTANTIATE(launch_refine);

}  // namespace torch_knn::cuda
