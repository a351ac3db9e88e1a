#include "kernels/cuda/core/vec4.cuh"
#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/distance/pairs.h"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 256;
// A thread takes this many of a row's neighbours, so that a large k still spreads over the GPU.
template <class T>
__host__ __device__ int64_t neighbors_per_thread(const Pairs<T>& pairs) {
  return pairs.query.width <= 2 * kVecSize ? 8 : 32;
}

template <Term kTerm, class T>
__device__ void add_pair_grad(Vec4<T>& sum, PairGrad<T> pair_grad, Metric metric, Vec4<T> own,
                              Vec4<T> other) {
  const T weight = pair_grad.template weight<kTerm>(metric);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    const T direction = pair_grad.template direction<kTerm>(metric, own.values[i], other.values[i]);
    sum.values[i] = fma(weight, direction, sum.values[i]);
  }
}

template <class T>
__device__ void add_atomically(T* row, int64_t column, int64_t width, Vec4<T> vec) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  if constexpr (sizeof(T) == sizeof(float)) {
    if (width % kVecSize == 0) {
      atomicAdd(reinterpret_cast<float4*>(row + column),
                float4{vec.values[0], vec.values[1], vec.values[2], vec.values[3]});
      return;
    }
  }
#endif
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    if (column + i < width) atomicAdd(row + column + i, vec.values[i]);
  }
}

template <class T>
__host__ __device__ int64_t scatter_threads(const Pairs<T>& pairs) {
  return pairs.items.output.total_size() * ceil_div(pairs.k, neighbors_per_thread(pairs)) *
         ceil_div(pairs.query.width, kVecSize);
}

// A thread holds one Vec4 of a query row and visits a run of its neighbours.
template <Term kTerm, bool kNarrow, class T>
__global__ void __launch_bounds__(kThreads) scatter_gradients(PairGradients<T> work) {
  const Pairs<T>& pairs = work.pairs;
  const int64_t width = pairs.query.width;
  const int64_t vecs = ceil_div(width, kVecSize);
  const int64_t runs = ceil_div(pairs.k, neighbors_per_thread(pairs));
  const bool aligned = is_aligned(pairs.query) && is_aligned(pairs.corpus);
  for (int64_t thread = thread_in_grid(); thread < scatter_threads(pairs);
       thread += threads_in_grid()) {
    const int64_t column = thread % vecs * kVecSize;
    const int64_t output_row = thread / vecs / runs;
    const int64_t begin = output_row * pairs.k + thread / vecs % runs * neighbors_per_thread(pairs);
    const int64_t end = min(begin + neighbors_per_thread(pairs), (output_row + 1) * pairs.k);
    const Item item = pairs.item_of(output_row);
    const int64_t query_row = item.query_row(output_row);
    const Vec4<T> own =
        load_vec4(pairs.query.template at<kNarrow>(query_row), column, width, aligned);
    Vec4<T> sum = {};
    for (int64_t pair = begin; pair < end; ++pair) {
      const PairRows rows = pairs.rows(item, output_row, pair);
      if (rows.corpus < 0) continue;
      const PairGrad<T> pair_grad = work.pair_grad(pair, rows);
      if (!pair_grad.acts(pairs.metric)) continue;
      const Vec4<T> other =
          load_vec4(pairs.corpus.template at<kNarrow>(rows.corpus), column, width, aligned);
      add_pair_grad<kTerm>(sum, pair_grad, pairs.metric, own, other);
      if (!work.corpus_gradient) continue;
      Vec4<T> reaction = {};
      add_pair_grad<kTerm>(reaction, pair_grad.swapped(), pairs.metric, other, own);
      add_atomically(work.corpus_gradient + rows.corpus * width, column, width, reaction);
    }
    if (work.query_gradient) {
      add_atomically(work.query_gradient + query_row * width, column, width, sum);
    }
  }
}

// A thread walks all the pairs of one row, for one Vec4 of it.
template <Term kTerm, class T>
__global__ void __launch_bounds__(kThreads)
    gather_gradient(PairGradients<T> work, Side side, Partition by_owner, const int64_t* order) {
  const Pairs<T>& pairs = work.pairs;
  const int64_t width = pairs.query.width;
  const int64_t vecs = ceil_div(width, kVecSize);
  const bool aligned = is_aligned(pairs.query) && is_aligned(pairs.corpus);
  for (int64_t thread = thread_in_grid(); thread < by_owner.count * vecs;
       thread += threads_in_grid()) {
    const int64_t owner = thread / vecs;
    const int64_t column = thread % vecs * kVecSize;
    const Span places = by_owner.span(owner);
    if (places.size == 0) continue;
    Vec4<T> sum = {};
    for (int64_t place = places.begin; place < places.begin + places.size; ++place) {
      const PairRows rows = pairs.rows(order[place]);
      const PairGrad<T> pair_grad = work.pair_grad(order[place], rows);
      if (!pair_grad.acts(pairs.metric)) continue;
      const Vec4<T> query = load_vec4(pairs.query[rows.query], column, width, aligned);
      const Vec4<T> row = load_vec4(pairs.corpus[rows.corpus], column, width, aligned);
      if (side == Side::Query) {
        add_pair_grad<kTerm>(sum, pair_grad, pairs.metric, query, row);
      } else {
        add_pair_grad<kTerm>(sum, pair_grad.swapped(), pairs.metric, row, query);
      }
    }
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (column + i < width) work.gradient(side)[owner * width + column + i] += sum.values[i];
    }
  }
}

}  // namespace

template <class T>
void launch_scatter_gradients(const PairGradients<T>& work, Device device) {
  const unsigned blocks = blocks_for(scatter_threads(work.pairs), kThreads);
  visit_gradient_term(work.pairs.metric, [&](auto term) {
    visit_narrowness(work.pairs, [&](auto narrow) {
      scatter_gradients<term.value, narrow.value><<<blocks, kThreads, 0, device.stream>>>(work);
    });
  });
}

template <class T>
void launch_gather_gradient(const PairGradients<T>& work, Side side, Partition by_owner,
                            const int64_t* order, Device device) {
  const unsigned blocks =
      blocks_for(by_owner.count * ceil_div(work.pairs.query.width, kVecSize), kThreads);
  visit_gradient_term(work.pairs.metric, [&](auto term) {
    gather_gradient<term.value>
        <<<blocks, kThreads, 0, device.stream>>>(work, side, by_owner, order);
  });
}

TORCH_KNN_INSTANTIATE(launch_scatter_gradients);
TORCH_KNN_INSTANTIATE(launch_gather_gradient);

}  // namespace torch_knn::cuda
