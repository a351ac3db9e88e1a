// A softmin's windows on the tile core. Forward and backward share every step up to a pair's cost,
// and so get the same bits for it.

#include "kernels/common/distance/centres.h"
#include "kernels/cuda/distance/window.cuh"
#include "kernels/cuda/softmin/warp_pairs.cuh"
#include "kernels/cuda/tile/gemm.cuh"

// Only Hopper's back end asks a schedule whether it has queries.
#pragma nv_diag_suppress declared_but_not_referenced

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    pack_terms(const __grid_constant__ SoftminWindow scan,
               const __grid_constant__ Softmin<float> softmin) {
  const WindowSide& corpus = scan.window.corpus;
  const Labels& labels = softmin.search.corpus_labels;
  for (int64_t slot = thread_in_grid(); slot < scan.window.items.size * corpus.packed.size;
       slot += threads_in_grid()) {
    const int64_t offset = slot % corpus.packed.size;
    const int64_t row =
        corpus.first_row(scan.window.items.begin + slot / corpus.packed.size) + offset;
    const bool counts = offset < corpus.part_size && labels.takes_part(row);
    const SplitRow split = counts ? corpus.rows[slot] : SplitRow{0, 0};
    scan.units[slot] = split.unit;
    const float bias = counts ? softmin.biases[row] : kInfinity<float>;
    // A bias of NaN or -inf would get past the cost of an excluded pair, so its pairs are near.
    const bool is_plain = bias > -kInfinity<float>;
    scan.squares[slot] =
        is_plain ? split.square * (scan.window.metric != Metric::InnerProduct) : kNaN<float>;
    scan.biases[slot] = is_plain ? bias : 0;
    if (scan.groups) scan.groups[slot] = counts ? labels.corpus_group(row) : -1;
  }
}

struct SoftminScan : SoftminWindow {
  SoftminUpstream<float> work;  // Forward has only its softmin.
  SoftSum<float>* partials;
  bool is_for_rows;
};

// One block of queries against a split of the window's tiles.
struct WindowTask {
  using Work = SoftminScan;

  static constexpr bool kHasOneTurn = false;

  int item;
  int first_query;
  int split;
  int begin;
  int end;

  __device__ static int count(const Work& scan) { return scan.tasks() * scan.splits; }

  __device__ WindowTask(const Work& scan, int task) {
    const int blocks = scan.window.query.taken.size / kWindowQueryRows;
    const int tiles = scan.window.corpus.taken.size / kTileRows;
    item = task / blocks / scan.splits;
    first_query = task % blocks * kWindowQueryRows;
    split = task / blocks % scan.splits;
    begin = tiles * split / scan.splits;
    end = tiles * (split + 1) / scan.splits;
  }

  __host__ __device__ static int steps(const Work& scan) { return scan.window.joined_steps(); }
  __device__ static int tile_at(int turn) { return turn; }
  __device__ static bool has_any(int /*first*/, int /*count*/) { return true; }

  __device__ int64_t first_slot(const Work& scan, int tile) const {
    return scan.window.corpus.slot_of(item, tile * kTileRows);
  }

  __device__ const char* query_tile(const Work& scan, int which) const {
    const WindowSide& query = scan.window.query;
    return query.tiles +
           (query.slot_of(item, first_query) / kTileRows + which) * steps(scan) * kStepBytes;
  }

  __device__ const char* corpus_tile(const Work& scan, int tile) const {
    return scan.window.corpus.tiles + first_slot(scan, tile) / kTileRows * steps(scan) * kStepBytes;
  }

  __device__ const float* biases(const Work& scan, int tile) const {
    return scan.units + first_slot(scan, tile);
  }
};

// A thread has two queries, and four runs of eight consecutive rows of each tile.
constexpr int kRuns = kTileRows / kPatchRows;

template <bool kTakesRoot>
class CostEpilogue {
 public:
  __device__ CostEpilogue(const SoftminScan& scan, const WindowTask& task, int first_query)
      : query_(task.first_query + first_query + lane_id() / 4),
        rate_(scan.work.softmin.temperature.rate()) {
    const Metric metric = scan.window.metric;
    const bool is_product = metric == Metric::InnerProduct;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const SplitRow row = scan.window.query.rows[scan.window.query.slot_of(task.item, query(r))];
      squares_[r] = row.square * !is_product;
      factors_[r] = (is_product ? -1 : -2) * row.unit;
    }
    // An error that is small beside the temperature does no harm, however near the pair.
    floor_ = kTakesRoot ? 0 : scan.work.softmin.temperature.value() / scale(scan);
  }

  // The staged values are the rows' units.
  __device__ __forceinline__ void add_biases(Fp16::Fragment& sums, const char* staged) const {
#pragma unroll
    for (int half_run = 0; half_run < 2 * kRuns; ++half_run) {
      const Vec4<float> units = *reinterpret_cast<const Vec4<float>*>(
          staged + (first_in_tile(half_run / 2) + half_run % 2 * kVecSize) * sizeof(float));
#pragma unroll
      for (int i = 0; i < 2 * kVecSize; ++i) {
        sums[entry(half_run / 2, half_run % 2 * kVecSize + i / 2, i % 2)] *= units.values[i / 2];
      }
    }
  }

 protected:
  __device__ static int first_in_tile(int run) {
    return run * kPatchRows + lane_id() % 4 * kCellColumns;
  }

  __device__ static constexpr int entry(int run, int i, int r) {
    return 16 * run + i / 2 * 4 + 2 * r + i % 2;
  }

  __device__ static float scale(const SoftminScan& scan) {
    return scan.window.metric == Metric::Cosine ? 0.5F : 1;
  }

  // Among the window's.
  __device__ int query(int r) const {
    // The compiler would otherwise keep all that follows from it in registers, for the whole loop.
    int own = query_;
    asm volatile("" : "+r"(own));
    return own + 8 * r;
  }

  // -1 for padding, and for a query that is masked.
  __device__ int64_t query_row(const SoftminScan& scan, const WindowTask& task, int r) const {
    const WindowSide& side = scan.window.query;
    const int64_t offset = side.offset_of(query(r));
    const int64_t row = side.first_row(scan.window.items.begin + task.item) + offset;
    return offset < side.part_size && scan.work.softmin.search.query_labels.takes_part(row) ? row
                                                                                            : -1;
  }

  // A sum of -inf gives a cost of +inf.
  __device__ __forceinline__ void exclude(Fp16::Fragment& sums, const SoftminScan& scan,
                                          const WindowTask& task, int tile) const {
    const Search<float>& search = scan.work.softmin.search;
    if (scan.groups) {
      int64_t own[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        own[r] = search.query_labels.query_group(max(query_row(scan, task, r), int64_t{0}));
      }
      const int64_t* groups = scan.groups + task.first_slot(scan, tile);
#pragma unroll
      for (int i = 0; i < kRuns * kCellColumns; i += 2) {
        const longlong2 two =
            __ldg(reinterpret_cast<const longlong2*>(groups + first_in_tile(i / 8) + i % 8));
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          if (search.groups_allow(own[e / 2], e % 2 == 0 ? two.x : two.y)) continue;
          sums[entry(i / 8, i % 8 + e % 2, e / 2)] = -kInfinity<float>;
        }
      }
    }
    if (!search.exclude_self) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int64_t self = scan.window.query.offset_of(query(r)) -
                           scan.window.corpus.offset_of(tile * kTileRows + first_in_tile(0));
      if (self < 0 || self >= kTileRows) continue;
#pragma unroll
      for (int i = 0; i < kRuns * kCellColumns; ++i) {
        if (int(self) == i / 8 * kPatchRows + i % 8)
          sums[entry(i / 8, i % 8, r)] = -kInfinity<float>;
      }
    }
  }

  struct RunOfRows {
    Vec4<float> halves[2];

    __device__ float operator[](int i) const { return halves[i / kVecSize].values[i % kVecSize]; }
  };

  __device__ __forceinline__ static RunOfRows load_run(const float* of_tile, int run) {
    const float* first = of_tile + first_in_tile(run);
    return {load_vec4(first, 0, 0, true), load_vec4(first, kVecSize, 0, true)};
  }

  // Calls visit(i, r, distance, cost) for the pairs of a run. A near pair sets its bit, and is at
  // +inf. A gradient has more of them.
  template <bool kIsGradient, class Visit>
  __device__ __forceinline__ void for_each_pair(Fp16::Fragment& sums, const SoftminScan& scan,
                                                const float* terms, int run, uint32_t (&near)[2],
                                                Visit visit) const {
    // The error's share of the two squares, over the error that is allowed. It is above kNearShare.
    const float least_share = (2e-6F + WindowTask::steps(scan) * (0x1p-21F / 3)) / kPairwiseError;
    float least_margin = kInfinity<float>;
    RunOfRows rows = load_run(terms, run);
    for_each_entry([&](int i, int r) {
      const float total = squares_[r] + rows[i];
      sums[entry(run, i, r)] = fmaf(sums[entry(run, i, r)], factors_[r], total);
      least_margin = ptx::min_nan(least_margin, fmaf(total, -least_share, sums[entry(run, i, r)]));
    });
    if (!(least_margin > (scan.window.metric == Metric::InnerProduct ? -kInfinity<float> : 0))) {
      for_each_entry([&](int i, int r) {
        const float total = squares_[r] + rows[i];
        const float square = sums[entry(run, i, r)];
        bool is_near = !((kTakesRoot ? square : fmaxf(square, floor_)) >= least_share * total);
        if (kIsGradient)
          is_near |= kTakesRoot ? square == 0 : fmaxf(square, 0) < kNearShare * total;
        if (is_near) near[r] |= 1U << (8 * run + i);
        if (is_near) sums[entry(run, i, r)] = kInfinity<float>;
      });
    }
    rows = load_run(terms + (scan.biases - scan.squares), run);
    for_each_entry([&](int i, int r) {
      const float distance =
          kTakesRoot ? ptx::sqrt_approx(sums[entry(run, i, r)]) : sums[entry(run, i, r)];
      visit(i, r, distance, fmaf(distance, kTakesRoot ? 1 : scale(scan), rows[i]));
    });
  }

  template <class Visit>
  __device__ __forceinline__ static void for_each_entry(Visit visit) {
#pragma unroll
    for (int e = 0; e < 2 * kCellColumns; ++e) visit(e / 2, e % 2);
  }

  // The next wgmma names the sums as inputs. This tells the compiler that their registers are free
  // once they have been read.
  __device__ __forceinline__ static void release(Fp16::Fragment& sums) {
#pragma unroll
    for (float& sum : sums) sum = 0;
  }

  // Makes all of a query's pairs near.
  __device__ void give_up(int r) { squares_[r] = kNaN<float>; }

  // `bits` has a byte for each run.
  __device__ __forceinline__ void mark(const SoftminScan& scan, const WindowTask& task, int tile,
                                       int r, uint32_t bits) const {
    if (bits == 0 || query_row(scan, task, r) < 0) return;
#pragma unroll 1
    for (int run = 0; run < kRuns; ++run) {
      mark_near(scan.window, task.item, query(r), tile * kTileRows + first_in_tile(run),
                bits >> 8 * run & 0xff);
    }
  }

  int query_;
  float rate_;

 private:
  float floor_;
  float squares_[2];
  float factors_[2];
};

template <bool kTakesRoot>
class SumEpilogue : public CostEpilogue<kTakesRoot> {
 public:
  using CostEpilogue<kTakesRoot>::CostEpilogue;

  __device__ __forceinline__ void take(Fp16::Fragment& sums, const SoftminScan& scan,
                                       const WindowTask& task, int tile) {
    this->exclude(sums, scan, task, tile);
    const float* terms = scan.squares + task.first_slot(scan, tile);
    uint32_t near[2] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      float costs[2][kCellColumns];
      this->template for_each_pair<false>(
          sums, scan, terms, run, near,
          [&](int i, int r, float /*distance*/, float cost) { costs[r][i] = cost; });
#pragma unroll
      for (int r = 0; r < 2; ++r) sums_[r].add(costs[r], this->rate_);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) this->mark(scan, task, tile, r, near[r]);
    this->release(sums);
  }

  __device__ __forceinline__ void finish(const SoftminScan& scan, const WindowTask& task) const {
    const int64_t first =
        (task.split * scan.window.items.size + task.item) * scan.window.query.taken.size;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const SoftSum<float> sum =
          merge_lanes<4, float>({sums_[r].base, sums_[r].sum, sums_[r].moment}, this->rate_);
      if (lane_id() % 4 == 0) scan.partials[first + this->query(r)] = sum;
    }
  }

 private:
  SoftSum<float, float> sums_[2];
};

template <bool kTakesRoot>
class WeightEpilogue : public CostEpilogue<kTakesRoot> {
 public:
  __device__ WeightEpilogue(const SoftminScan& scan, const WindowTask& task, int first_query)
      : CostEpilogue<kTakesRoot>(scan, task, first_query) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int64_t row = this->query_row(scan, task, r);
      weights_[r] = row >= 0 ? scan.work.weights(row) : SoftWeights<float>::none();
      if (isfinite(weights_[r].scale)) continue;
      // Such a gradient must reach only the rows that the query has a weight for.
      this->give_up(r);
      weights_[r].scale = 1;
    }
  }

  __device__ __forceinline__ void take(Fp16::Fragment& sums, const SoftminScan& scan,
                                       const WindowTask& task, int tile) {
    this->exclude(sums, scan, task, tile);
    const float* terms = scan.squares + task.first_slot(scan, tile);
    uint4* cells = weight_cell(scan.window, task.item, this->query(0),
                               tile * kTileRows + this->first_in_tile(0));
    uint32_t near[2] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      float weights[2][kCellColumns];
      this->template for_each_pair<true>(sums, scan, terms, run, near,
                                         [&](int i, int r, float distance, float cost) {
                                           weights[r][i] = weights_[r].at_plain(cost, this->rate_);
                                           if (kTakesRoot && scan.is_for_rows)
                                             weights[r][i] *= ptx::rcp_approx(distance);
                                         });
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        store_weights(cells + run * (kPatchBytes / kCellBytes) + r * kWarp, weights[r]);
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r)
      this->mark(scan, task, tile, r, weights_[r].scale != 0 ? near[r] : 0);
    this->release(sums);
  }

  __device__ void finish(const SoftminScan&, const WindowTask&) const {}

 private:
  SoftWeights<float> weights_[2];
};

template <template <bool> class Epilogue>
void launch_scan(const SoftminScan& scan, Device device) {
  const int64_t blocks = std::min<int64_t>(scan.tasks() * scan.splits, device.multiprocessors);
  visit_either(scan.window.metric == Metric::Euclidean, [&](auto takes_root) {
    using Gemm = TileGemm<Fp16, WindowTask, Epilogue<takes_root.value>>;
    (scan.uses_wgmma ? Gemm::launch_wgmma : Gemm::launch_mma)(scan, blocks, device);
  });
}

}  // namespace

void launch_pack_terms(const SoftminWindow& window, const Softmin<float>& softmin, Device device) {
  const int64_t slots = window.window.items.size * window.window.corpus.packed.size;
  pack_terms<<<blocks_for(slots, kThreads), kThreads, 0, device.stream>>>(window, softmin);
}

void launch_softmin_scan(const SoftminWindow& window, const Softmin<float>& softmin,
                         SoftSum<float>* partials, Device device) {
  launch_scan<SumEpilogue>({window, {softmin, nullptr, nullptr}, partials, false}, device);
}

void launch_softmin_weights(const SoftminWindow& window, const SoftminUpstream<float>& work,
                            bool is_for_rows, Device device) {
  launch_scan<WeightEpilogue>({window, work, nullptr, is_for_rows}, device);
}

}  // namespace torch_knn::cuda
