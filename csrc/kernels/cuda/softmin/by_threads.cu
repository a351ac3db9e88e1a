#include "kernels/cuda/core/ptx.cuh"
#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/softmin/softmin.h"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = kSoftminThreads;

__device__ float root(float square) { return ptx::sqrt_approx(square); }
__device__ double root(double square) { return sqrt(square); }
__device__ float inverse(float value) { return ptx::rcp_approx(value); }
__device__ double inverse(double value) { return 1 / value; }

// Under cosine, a zero row is at 1 from everything. So it stands for a unit vector along an axis of
// its own, which its offset accounts for.
template <class T, int kWidth>
struct alignas(16) Point {
  T values[kWidth];
  T offset;  // A query's sum starts from it. For a corpus row, it is the bias. +inf for no row.
};

template <int kWidth, class T>
__device__ Point<T, kWidth> point_of(const Softmin<T>& softmin, Side side, Span part,
                                     int64_t offset) {
  const Search<T>& search = softmin.search;
  const int64_t number = part.begin + offset;
  Point<T, kWidth> point = {{}, kInfinity<T>};
  if (offset >= part.size ||
      !(side == Side::Query ? search.query_labels : search.corpus_labels).takes_part(number)) {
    return point;
  }
  const TypedRow<T> row = softmin.rows(side)[number];
  bool is_finite = true;
  row.visit([&](const auto* values) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const T value = i < search.query.width ? T(values[i]) * row.inverse_norm : 0;
      is_finite &= isfinite(value);
      // Pairs that do not act have weight 0, so what it multiplies must be finite.
      point.values[i] = fmax(fmin(value, kLargest<T> / 2), -kLargest<T> / 2);
    }
  });
  if (!is_finite) return {{}, kInfinity<T>};
  const T own_axis = row.inverse_norm == 0;
  point.offset = side == Side::Query ? own_axis : softmin.biases[number] + own_axis / 2;
  return point;
}

// A block's own rows, one to a thread, against a split of the other side's.
template <Term kTerm, int kWidth, int kChunk, Side kSide, class T>
class Walk {
 public:
  using Own = Point<T, kWidth>;

  __device__ Walk(const Softmin<T>& softmin, int64_t block) : softmin_(softmin) {
    const BlockPlace place = softmin.parts(kSide).locate(block, kThreads);
    own_part_ = softmin.parts(kSide).span(place.part);
    other_part_ = softmin.parts(opposite(kSide)).span(place.part);
    offset_ = place.offset + threadIdx.x;
    own = point_of<kWidth>(softmin, kSide, own_part_, offset_);
    group_ = exists() ? group_of(kSide, row()) : 0;
  }

  __device__ bool exists() const { return offset_ < own_part_.size; }
  __device__ int64_t row() const { return own_part_.begin + offset_; }

  // Calls stage(row or -1) in each thread for a tile of other rows, and then visit(first) for each
  // chunk of it.
  template <class Stage, class Visit>
  __device__ __forceinline__ void run(int64_t splits, Stage stage, Visit visit) {
    if (offset_ - threadIdx.x >= own_part_.size) return;
    const Span split = split_of(other_part_.size, blockIdx.y, splits, kThreads);
    for (int64_t tile = split.begin; tile < split.begin + split.size; tile += kThreads) {
      const int64_t offset = tile + threadIdx.x;
      const int64_t other = offset < other_part_.size ? other_part_.begin + offset : -1;
      __syncthreads();
      others()[threadIdx.x] = point_of<kWidth>(softmin_, opposite(kSide), other_part_, offset);
      if (has_groups() && other >= 0) groups()[threadIdx.x] = group_of(opposite(kSide), other);
      stage(other);
      const bool meets_self = softmin_.search.exclude_self && tile == offset_ - threadIdx.x;
      self_ = meets_self ? int(threadIdx.x) : -1;
      __syncthreads();
      const int count = min(other_part_.size - tile, int64_t{kThreads});
#pragma unroll 1
      for (int first = 0; first < count; first += kChunk) visit(first);
    }
  }

  // Either side gets the same bits for a pair.
  __device__ __forceinline__ void measure(int first, T (&distances)[kChunk],
                                          T (&costs)[kChunk]) const {
    const Metric metric = softmin_.search.metric;
    T biases[kChunk];
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      const Own other = others()[first + j];
      // The rows' order in a term changes no bit of it.
      distances[j] = kSide == Side::Query ? own.offset : other.offset;
      biases[j] = kSide == Side::Query ? other.offset : own.offset;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const T value = kTerm == Term::Product ? -own.values[i] : own.values[i];
        distances[j] = add_term<kTerm>(distances[j], value, other.values[i]);
      }
    }
    if (metric == Metric::Euclidean) {
#pragma unroll
      for (T& distance : distances) distance = root(distance);
    }
    const T scale = metric == Metric::Cosine ? 0.5 : 1;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) costs[j] = fma(distances[j], scale, biases[j]);
    if (has_groups()) {
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        if (!softmin_.search.groups_allow(group_, groups()[first + j])) costs[j] = kInfinity<T>;
      }
    }
    const unsigned self = self_ - first;
    if (self < kChunk) {
#pragma unroll
      for (int j = 0; j < kChunk; ++j) costs[j] = j == self ? kInfinity<T> : costs[j];
    }
  }

  __device__ static Own* others() {
    __shared__ Own only[kThreads];
    return only;
  }

  Own own;

 private:
  __device__ static int64_t* groups() {
    __shared__ int64_t only[kThreads];
    return only;
  }

  __device__ bool has_groups() const { return softmin_.search.query_labels.groups; }

  __device__ int64_t group_of(Side side, int64_t row) const {
    return side == Side::Query ? softmin_.search.query_labels.query_group(row)
                               : softmin_.search.corpus_labels.corpus_group(row);
  }

  const Softmin<T>& softmin_;
  Span own_part_;
  Span other_part_;
  int64_t offset_;
  int64_t group_;
  int self_;  // The place in the tile that is excluded, or -1.
};

template <Term kTerm, int kWidth, class T>
__global__ void __launch_bounds__(kThreads)
    sum_by_threads(const __grid_constant__ SoftminSums<T> work) {
  constexpr int kChunk = 32 / sizeof(T);
  const T rate = work.softmin.temperature.rate();
  for (int64_t block = blockIdx.x; block < work.softmin.parts(Side::Query).block_count(kThreads);
       block += gridDim.x) {
    Walk<kTerm, kWidth, kChunk, Side::Query, T> walk(work.softmin, block);
    SoftSum<T> sum;
    walk.run(
        work.splits, [](int64_t) {},
        [&](int first) {
          T distances[kChunk];
          T costs[kChunk];
          walk.measure(first, distances, costs);
          sum.add(costs, rate);
        });
    if (walk.exists()) work.sums[blockIdx.y * work.softmin.search.query.rows + walk.row()] = sum;
  }
}

// `pull` is the sum of weight * (own row - other row), or of -weight * other row.
template <int kWidth, class T>
__device__ void add_gradient(const SoftminGradient<T>& work, int64_t row, const T (&own)[kWidth],
                             const T (&pull)[kWidth], T weight) {
  const TypedRows<T>& rows = work.softmin.rows(work.side);
  const Metric metric = work.softmin.search.metric;
  if (work.of_biases) work.of_biases[blockIdx.y * rows.rows + row] += weight;
  const T factor = metric == Metric::SqEuclidean ? 2 : rows[row].inverse_norm;
  if (!work.of_rows || isnan(factor)) return;
  // Under cosine, only the part across the row counts.
  T along = 0;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) along += metric == Metric::Cosine ? pull[i] * own[i] : 0;
  T* gradient = work.of_rows + (blockIdx.y * rows.rows + row) * rows.width;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (i < rows.width) gradient[i] += factor * (pull[i] - along * own[i]);
  }
}

template <Term kTerm, int kWidth, Side kSide, class T>
__global__ void __launch_bounds__(kThreads)
    gradient_by_threads(const __grid_constant__ SoftminGradient<T> work) {
  // A chunk's rows stay in registers.
  constexpr int kChunk = (kWidth <= 3 ? 32 : kWidth <= 7 ? 16 : 8) / sizeof(T);
  __shared__ SoftWeights<T> of_queries[kThreads];
  const T rate = work.softmin.temperature.rate();
  const bool divides = work.softmin.search.metric == Metric::Euclidean;
  for (int64_t block = blockIdx.x; block < work.softmin.parts(kSide).block_count(kThreads);
       block += gridDim.x) {
    Walk<kTerm, kWidth, kChunk, kSide, T> walk(work.softmin, block);
    SoftWeights<T> own_weights = {};
    if (kSide == Side::Query && walk.exists()) own_weights = work.weights(walk.row());
    T pull[kWidth] = {};
    T weight = 0;
    T tile_pull[kWidth] = {};
    T tile_weight = 0;
    const auto end_tile = [&] {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) pull[i] += tile_pull[i];
      weight += tile_weight;
#pragma unroll
      for (T& value : tile_pull) value = 0;
      tile_weight = 0;
    };
    walk.run(
        work.splits,
        [&](int64_t other) {
          end_tile();
          if (kSide == Side::Query) return;
          of_queries[threadIdx.x] = other < 0 ? SoftWeights<T>{} : work.weights(other);
        },
        [&](int first) {
          T distances[kChunk];
          T weights[kChunk];
          walk.measure(first, distances, weights);
#pragma unroll
          for (int j = 0; j < kChunk; ++j) {
            const SoftWeights<T> of_query =
                kSide == Side::Query ? own_weights : of_queries[first + j];
            weights[j] = of_query.at(weights[j], rate);
            if (kSide == Side::Corpus) tile_weight += weights[j];
          }
          if (divides) {
#pragma unroll
            for (int j = 0; j < kChunk; ++j) {
              weights[j] = distances[j] > 0 ? weights[j] * inverse(distances[j]) : 0;
            }
          }
#pragma unroll
          for (int j = 0; j < kChunk; ++j) {
            const Point<T, kWidth> other = walk.others()[first + j];
#pragma unroll
            for (int i = 0; i < kWidth; ++i) {
              const T direction =
                  kTerm == Term::Product ? -other.values[i] : walk.own.values[i] - other.values[i];
              tile_pull[i] = fma(weights[j], direction, tile_pull[i]);
            }
          }
        });
    end_tile();
    if (walk.exists()) add_gradient(work, walk.row(), walk.own.values, pull, weight);
  }
}

// Calls visitor(term, width, grid) with what selects and sizes a kernel.
template <class T, class Visitor>
void visit_shape(const Softmin<T>& softmin, Side side, int64_t splits, Visitor visitor) {
  const dim3 grid(blocks_for(softmin.parts(side).block_count(kThreads), 1), splits);
  const int64_t width = softmin.search.query.width;
  visit_either<Term::Product, Term::Difference>(
      softmin.search.metric == Metric::InnerProduct, [&](auto term) {
        if (width <= 3) return visitor(term, std::integral_constant<int, 3>{}, grid);
        visit_either<7, int{kMaxThreadWidth}>(width <= 7,
                                              [&](auto most) { visitor(term, most, grid); });
      });
}

}  // namespace

template <class T>
void launch_softmin_by_threads(const SoftminSums<T>& work, Device device) {
  visit_shape(work.softmin, Side::Query, work.splits, [&](auto term, auto width, dim3 grid) {
    sum_by_threads<term.value, width.value><<<grid, kThreads, 0, device.stream>>>(work);
  });
}

template <class T>
void launch_softmin_gradient_by_threads(const SoftminGradient<T>& work, Device device) {
  visit_shape(work.softmin, work.side, work.splits, [&](auto term, auto width, dim3 grid) {
    const auto kernel = work.side == Side::Query
                            ? gradient_by_threads<term.value, width.value, Side::Query, T>
                            : gradient_by_threads<term.value, width.value, Side::Corpus, T>;
    kernel<<<grid, kThreads, 0, device.stream>>>(work);
  });
}

TORCH_KNN_INSTANTIATE(launch_softmin_by_threads);
TORCH_KNN_INSTANTIATE(launch_softmin_gradient_by_threads);

}  // namespace torch_knn::cuda
