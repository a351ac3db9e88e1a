#pragma once

// A threshold is the least upper score that one of a query's neighbours can have.

#include "kernels/cuda/exact/filter/integer_bounds.cuh"
#include "kernels/cuda/exact/filter/steps.h"

namespace torch_knn::cuda {

// From the k-th highest lower score, which is -inf if there are fewer.
template <class T>
__device__ float threshold_from_score(const FilterWork<T>& work, const Slot& slot, float score) {
  const PackedCorpus& corpus = work.corpus;
  if (score == -kInfinity<float>) return -kLargest<float>;
  if (corpus.packing == Packing::Fp16) {
    const Fp16Bounds bounds(work.search, corpus.steps);
    return fmaxf(bounds.threshold_from_score(slot, score),
                 bounds.threshold_from_afar(slot, score, corpus.quant_params[slot.part].most_bias));
  }
  if (corpus.packing == Packing::Jaccard) return JaccardBounds::threshold_from_score(score);
  return Int8Bounds(work.search, corpus.quant_params[slot.part]).threshold_from_score(slot, score);
}

// From the k-th pair that was measured, whose rank is infinite while fewer are known.
template <class T>
__device__ __noinline__ float threshold_from_neighbor(const FilterWork<T>& work, int64_t index,
                                                      Candidate<T> neighbor) {
  const PackedCorpus& corpus = work.corpus;
  const Slot& slot = work.chunk.slots[index];
  if (!isfinite(neighbor.rank)) return -kLargest<float>;
  if (corpus.packing == Packing::Fp16) {
    return Fp16Bounds(work.search, corpus.steps).threshold_from_rank(slot, neighbor.rank);
  }
  if (corpus.packing == Packing::Jaccard) return JaccardBounds::threshold_from_rank(neighbor.rank);
  return Int8Bounds(work.search, corpus.quant_params[slot.part])
      .threshold_from_neighbor(slot, neighbor);
}

}  // namespace torch_knn::cuda
