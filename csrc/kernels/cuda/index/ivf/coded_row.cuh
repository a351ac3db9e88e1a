#pragma once

// A row of a compressed store, decoded a Vec4 at a time.

#include "kernels/common/index/ivf/search.h"
#include "kernels/cuda/core/vec4.cuh"

namespace torch_knn::cuda {

struct CodedRow {
  const ivf::Store* store;
  int64_t slot;
  int64_t list;
  float inverse_norm;
};

// The store's tensors start on 16 bytes.
__host__ __device__ inline bool is_aligned(const ivf::ListSearch& search) {
  const ivf::Subspaces cut = search.store.subspaces;
  return is_aligned(search.query) && (search.store.storage != ivf::Storage::Pq ||
                                      (cut.wide_parts == 0 && cut.narrow % kVecSize == 0));
}

// Has the bits of Store::decode.
__device__ __forceinline__ Vec4<float> load_vec4(const CodedRow& row, int64_t column, int64_t width,
                                                 bool aligned) {
  const ivf::Store& store = *row.store;
  Vec4<float> vec = {};
  if (!aligned) {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (column + i < width) vec.values[i] = store.residual(row.slot, column + i);
    }
  } else if (store.storage == ivf::Storage::Float16) {
    const uint2 bits = __ldg(reinterpret_cast<const uint2*>(store.codes + row.slot * store.words) +
                             column / kVecSize);
    const float scale = __ldg(store.scales + row.slot);
    vec = {ivf::from_half(bits.x) * scale, ivf::from_half(bits.x >> 16) * scale,
           ivf::from_half(bits.y) * scale, ivf::from_half(bits.y >> 16) * scale};
  } else {
    const uint32_t part = static_cast<uint32_t>(column) / store.subspaces.narrow;
    vec = load_vec4(store.codeword(row.slot, part), column - part * store.subspaces.narrow, width,
                    true);
  }
  const Vec4<float> centre = load_vec4(store.centroid(row.list), column, width, aligned);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) vec.values[i] += centre.values[i];
  return vec;
}

}  // namespace torch_knn::cuda
