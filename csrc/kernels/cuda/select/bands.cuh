#pragma once

// A whole block of kMaxSelectorThreads makes each call. A Source gives candidate i of `count`.

#include "kernels/common/random.h"
#include "kernels/cuda/select/bands.h"
#include "kernels/cuda/select/block_selector.cuh"

namespace torch_knn::cuda {
namespace band_selection {

// A band holds the candidates that precede its pivot, and not the one before.
template <class T>
struct Table {
  Candidate<T> pivots[kMaxBands];
  int sizes[kMaxBands];
};

template <class T, class Source>
__device__ __noinline__ void choose_pivots(const Bands<T>& bands, Source source, int64_t count,
                                           Table<T>& table) {
  const int stride = Bands<T>::kMeanSize / bands.samples_per_band;
  BlockSelector<T> selector(bands.count * bands.samples_per_band);
  selector.offer_each(ceil_div(count, stride), [&](int64_t run) {
    const int64_t i = run * stride + static_cast<uint32_t>(mix_bits(run)) % stride;
    return i < count ? source[i] : Candidate<T>::padding();
  });
  selector.settle();
  if (threadIdx.x < bands.count) {
    table.pivots[threadIdx.x] = selector[(threadIdx.x + 1) * bands.samples_per_band - 1];
    table.sizes[threadIdx.x] = 0;
  }
  __syncthreads();
}

template <class T, class Source>
__device__ __noinline__ void distribute(const Bands<T>& bands, Source source, int64_t count,
                                        Table<T>& table, Candidate<T>* stored) {
  const Candidate<T> last = table.pivots[bands.count - 1];
  for (int64_t first = threadIdx.x; first < count; first += block_selection::capacity()) {
    // Most candidates lie past the last pivot. Lanes loop over their others, and so wait less for
    // one another.
    unsigned pending = 0;
#pragma unroll
    for (int j = 0; j < kHeldPerThread; ++j) {
      const int64_t i = first + j * blockDim.x;
      pending |= unsigned((source[min(i, count - 1)] < last) & (i < count)) << j;
    }
    for (; pending != 0; pending &= pending - 1) {
      const Candidate<T> candidate = source[first + (__ffs(pending) - 1) * blockDim.x];
      int band = 0;
      for (int step = kMaxBands / 2; step > 0; step /= 2) {
        if (band + step < bands.count && !(candidate < table.pivots[band + step - 1])) band += step;
      }
      const int place = atomicAdd(table.sizes + band, 1);
      if (place < Bands<T>::kCapacity) stored[band * Bands<T>::kCapacity + place] = candidate;
    }
  }
  __syncthreads();
}

// Writes the first `wanted` candidates from `from` on, and returns the last of those.
template <class T, class Source, class Write>
__device__ __noinline__ Candidate<T> write_run(Source source, int64_t count, Candidate<T> from,
                                               int wanted, int place, Write write) {
  BlockSelector<T> selector(wanted);
  selector.offer_each(count, [&](int64_t i) {
    const Candidate<T> candidate = source[i];
    return candidate < from ? Candidate<T>::padding() : candidate;
  });
  selector.settle();
  for (int i = threadIdx.x; i < wanted; i += blockDim.x) write(place + i, selector[i]);
  return selector[wanted - 1];
}

}  // namespace band_selection

// Calls write(place, candidate) for so many places. Where the sample misleads, a band overflows or
// the bands run out. That part is then selected from the source again, so luck affects only the
// time.
template <class T, class Source, class Write>
__device__ void select_in_bands(const Bands<T>& bands, Source source, int64_t count, int64_t places,
                                Write write) {
  using namespace band_selection;
  constexpr int kCapacity = Bands<T>::kCapacity;
  __shared__ Table<T> table;
  Candidate<T>* stored = bands.scratch + blockIdx.x * bands.scratch_per_block();
  choose_pivots(bands, source, count, table);
  distribute(bands, source, count, table, stored);

  const int band_count = bands.count + (table.pivots[bands.count - 1].is_padding() ? 0 : 1);
  Candidate<T> from = {-kInfinity<T>, 0};
  int place = 0;
  for (int band = 0; band < band_count; ++band) {
    const int size = band < bands.count ? table.sizes[band] : kLargest<int>;
    const int end = place + min(size, bands.k - place);
    while (place < end) {
      const int wanted = min(end - place, kCapacity);
      const Candidate<T>* own = stored + band * kCapacity;
      from = size <= kCapacity ? write_run(own, size, from, wanted, place, write)
                               : write_run(source, count, from, wanted, place, write);
      if (!from.is_padding()) ++from.index;
      place += wanted;
    }
  }
  for (int64_t column = place + threadIdx.x; column < places; column += blockDim.x) {
    write(column, Candidate<T>::padding());
  }
}

}  // namespace torch_knn::cuda
