#pragma once

// An index's lists, as kernels read them. docs/methods/index.md describes the layout.

#include <cstdint>

#include "kernels/common/bits.h"
#include "kernels/common/items.h"

namespace torch_knn::ivf {

// These values are stored in files.
enum class Storage : uint8_t { Float32 = 0, Float16 = 1, Pq = 2 };

inline constexpr int64_t kCodewords = 256;
inline constexpr int kUsualPart = 4;  // The columns that one byte of a code stands for.

// Of a finite value, and much quicker on a CPU than Float16. One that is set to flush subnormals
// loses values below a billionth of their row's largest.
TORCH_KNN_PORTABLE inline float from_half(uint32_t bits) {
  return from_bits<float>(((bits & 0x7fffU) << 13U) | ((bits & 0x8000U) << 16U)) * 0x1p112F;
}

// How a product quantiser cuts a row. The first parts are one column wider, where that is needed.
struct Subspaces {
  struct Place {
    uint32_t part;
    uint32_t offset;
  };

  uint32_t narrow;
  uint32_t wide_parts;

  static Subspaces of(int64_t width, int64_t parts) {
    return {static_cast<uint32_t>(width / parts), static_cast<uint32_t>(width % parts)};
  }

  TORCH_KNN_PORTABLE uint32_t widest() const { return narrow + (wide_parts > 0 ? 1 : 0); }

  TORCH_KNN_PORTABLE uint32_t first_column(uint32_t part) const {
    return part * narrow + (part < wide_parts ? part : wide_parts);
  }

  TORCH_KNN_PORTABLE Place locate(uint32_t column) const {
    const uint32_t part =
        column < wide_parts * (narrow + 1) ? column / (narrow + 1) : (column - wide_parts) / narrow;
    return {part, column - first_column(part)};
  }
};

struct Store {
  Storage storage;
  int64_t width;
  int64_t n_lists;
  int64_t capacity;  // In slots, each of which holds a row.
  int64_t words;     // Of a slot's code.
  const float* centroids;
  const float* codebooks;  // [part][codeword][widest]
  Subspaces subspaces;
  const int64_t* begins;
  const int64_t* sizes;
  const int64_t* radius_bits;  // Null in format 1.
  const int64_t* ids;          // Negative in a slot without a row.
  const uint32_t* codes;
  const float* scales;         // Null but for Float16.
  const float* inverse_norms;  // Of the decoded rows; null but for cosine.

  // Within the store, whatever its tensors hold. A list that does not exist is empty.
  TORCH_KNN_PORTABLE Span span(int64_t list) const {
    if (list < 0 || list >= n_lists) return {0, 0};
    const Span given = {begins[list], sizes[list]};
    const bool fits = given.begin >= 0 && given.size >= 0 && given.size <= capacity - given.begin;
    return fits ? given : Span{0, 0};
  }

  TORCH_KNN_PORTABLE const float* centroid(int64_t list) const { return centroids + list * width; }

  // How far from its centroid the list's farthest row lies. Only the inner product needs it.
  TORCH_KNN_PORTABLE float radius(int64_t list) const {
    return from_bits<float>(static_cast<uint32_t>(radius_bits[list]));
  }

  TORCH_KNN_PORTABLE float inverse_norm(int64_t slot) const {
    return inverse_norms ? inverse_norms[slot] : 1;
  }

  // Under Float32.
  TORCH_KNN_PORTABLE const float* values(int64_t slot) const {
    return reinterpret_cast<const float*>(codes + slot * words);
  }

  // Under Pq.
  TORCH_KNN_PORTABLE const float* codeword(int64_t slot, uint32_t part) const {
    const uint32_t code = reinterpret_cast<const uint8_t*>(codes + slot * words)[part];
    return codebooks + (part * kCodewords + code) * subspaces.widest();
  }

  // The other storages code a row's difference from its list's centroid.
  TORCH_KNN_PORTABLE float residual(int64_t slot, uint32_t column) const {
    if (storage == Storage::Float16) {
      return from_half(codes[slot * words + column / 2] >> (column % 2 * 16)) * scales[slot];
    }
    const Subspaces::Place place = subspaces.locate(column);
    return codeword(slot, place.part)[place.offset];
  }

  TORCH_KNN_PORTABLE float decode(int64_t slot, int64_t list, uint32_t column) const {
    return storage == Storage::Float32 ? values(slot)[column]
                                       : centroid(list)[column] + residual(slot, column);
  }

  // Of a compressed row, with the bits of decode, in loops that vectorise. The caller is `rank` of
  // kThreads.
  template <uint32_t kThreads = 1>
  TORCH_KNN_PORTABLE void decode_row(int64_t slot, const float* __restrict centre,
                                     float* __restrict row, int64_t rank = 0) const {
    if (inverse_norm(slot) == 0) {
      for (int64_t column = rank; column < width; column += kThreads) row[column] = 0;
    } else if (storage == Storage::Float16) {
      const uint32_t* halves = codes + slot * words;
      const float scale = scales[slot];
      for (int64_t i = rank; i < width / 2; i += kThreads) {
        row[2 * i] = centre[2 * i] + from_half(halves[i]) * scale;
        row[2 * i + 1] = centre[2 * i + 1] + from_half(halves[i] >> 16U) * scale;
      }
      if (width % 2 == 1 && rank == 0) {
        row[width - 1] = centre[width - 1] + residual(slot, width - 1);
      }
    } else if (subspaces.narrow % kUsualPart == 0 && subspaces.wide_parts == 0) {
      const uint32_t narrow = subspaces.narrow;
      for (int64_t part = rank; part * narrow < width; part += kThreads) {
        const float* value = codeword(slot, part);
        for (int64_t first = part * narrow; first < (part + 1) * narrow; first += kUsualPart) {
          for (int i = 0; i < kUsualPart; ++i) row[first + i] = centre[first + i] + value[i];
          value += kUsualPart;
        }
      }
    } else {
      for (uint32_t part = rank; subspaces.first_column(part) < width; part += kThreads) {
        const float* value = codeword(slot, part);
        const uint32_t end = subspaces.first_column(part + 1);
        for (uint32_t i = subspaces.first_column(part); i < end; ++i) row[i] = centre[i] + *value++;
      }
    }
  }
};

// An item is a value of the result. Places outside the lists give zeros.
struct DecodeRows {
  Store store;
  const int64_t* slots;
  const int64_t* lists;
  float* rows;

  TORCH_KNN_PORTABLE void operator()(int64_t place) const {
    const int64_t slot = slots[place / store.width];
    const int64_t list = lists[place / store.width];
    const bool exists = slot >= 0 && slot < store.capacity && list >= 0 && list < store.n_lists;
    // Under cosine, a zero row must stay zero, whatever its code comes to.
    rows[place] = exists && (store.storage == Storage::Float32 || store.inverse_norm(slot) != 0)
                      ? store.decode(slot, list, static_cast<uint32_t>(place % store.width))
                      : 0;
  }
};

}  // namespace torch_knn::ivf
