#pragma once

// A row of a compressed store, decoded a piece at a time.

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
                                      (cut.wide_parts == 0 && cut.narrow % kPiece == 0));
}

// Has the bits of Store::decode.
__device__ __forceinline__ Piece<float> load_piece(const CodedRow& row, int64_t column,
                                                   int64_t width, bool aligned) {
  const ivf::Store& store = *row.store;
  Piece<float> piece = {};
  if (!aligned) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      if (column + i < width) piece.values[i] = store.residual(row.slot, column + i);
    }
  } else if (store.storage == ivf::Storage::Float16) {
    const uint2 bits = __ldg(reinterpret_cast<const uint2*>(store.codes + row.slot * store.words) +
                             column / kPiece);
    const float scale = __ldg(store.scales + row.slot);
    piece = {ivf::from_half(bits.x) * scale, ivf::from_half(bits.x >> 16) * scale,
             ivf::from_half(bits.y) * scale, ivf::from_half(bits.y >> 16) * scale};
  } else {
    const uint32_t part = static_cast<uint32_t>(column) / store.subspaces.narrow;
    piece = load_piece(store.codeword(row.slot, part), column - part * store.subspaces.narrow,
                       width, true);
  }
  const Piece<float> centre = load_piece(store.centroid(row.list), column, width, aligned);
#pragma unroll
  for (int i = 0; i < kPiece; ++i) piece.values[i] += centre.values[i];
  return piece;
}

}  // namespace torch_knn::cuda
