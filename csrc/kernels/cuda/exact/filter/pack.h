#pragma once

#include "kernels/cuda/exact/direct.h"
#include "kernels/cuda/exact/filter/layout.h"

namespace torch_knn::cuda {

// Chooses each corpus part's centre, scale and order. Being first, it also empties `fallback`.
void launch_choose_quant_params(const Search<float>& search, const PackedCorpus& corpus,
                                const FallbackList& fallback, Device device);

void launch_pack_corpus(const Search<float>& search, const PackedCorpus& corpus, Device device);

// Under the inner product, too, the queries must have their inverse norms.
void launch_pack_queries(const Search<float>& search, const PackedCorpus& corpus,
                         const Chunk& chunk, Device device);

}  // namespace torch_knn::cuda
