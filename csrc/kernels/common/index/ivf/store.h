#pragma once

// An index's lists, as kernels read them. docs/methods/index.md describes the layout.

#include <cstdint>

#include "kernels/common/index/ivf/levels.h"
#include "kernels/common/items.h"
#include "kernels/common/rows.h"

namespace torch_knn::ivf {

// These values are stored in files.
enum class Storage : uint8_t { Float32 = 0, Float16 = 1, Pq = 2, Int8 = 3, Rabitq = 4 };

// Whether a row's code is one level for each column, which a scale of the row's multiplies.
TORCH_KNN_PORTABLE constexpr bool has_levels(Storage storage) {
  return storage != Storage::Float32 && storage != Storage::Pq;
}

// Whether those levels fit in a signed byte.
TORCH_KNN_PORTABLE constexpr bool has_byte_levels(Storage storage) {
  return storage == Storage::Int8 || storage == Storage::Rabitq;
}

// Of any column of a compressed row's difference from its centroid.
inline constexpr float kMostResidual = kLargest<float> / 4;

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

// The rows that a search of a list reads: its own, and then its guests, which lie in other lists.
struct ListRows {
  Span own;
  const int64_t* guests;
  int64_t size;
  int64_t capacity;

  TORCH_KNN_PORTABLE int64_t slot(int64_t row) const {
    if (row < own.size) return own.begin + row;
    const int64_t guest = guests[row - own.size];
    return guest >= 0 && guest < capacity ? guest : 0;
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
  int bits;  // Of a column, under Rabitq.
  const int64_t* begins;
  const int64_t* sizes;
  const int64_t* radius_bits;  // Null in format 1.
  const int64_t* ids;          // Negative in a slot without a row.
  const uint32_t* codes;
  const float* scales;         // Null without levels.
  const float* inverse_norms;  // Of the decoded rows; null but for cosine.
  // Under Rabitq, the squared cosine between a row's levels and what they stand for.
  const float* fits;
  // These are null unless rows spill into second lists.
  const int32_t* first_lists;
  const int32_t* second_lists;
  const int64_t* guest_ends;
  const int64_t* guests;
  // Under Rabitq: whether distances are estimates for the original rows, and not those to the
  // decoded ones. Rows then decode to longer ones, and their `excess` must be subtracted.
  bool estimates = false;

  // Within the store, whatever its tensors hold. A list that does not exist is empty.
  TORCH_KNN_PORTABLE Span span(int64_t list) const {
    if (list < 0 || list >= n_lists) return {0, 0};
    const Span given = {begins[list], sizes[list]};
    const bool fits = given.begin >= 0 && given.size >= 0 && given.size <= capacity - given.begin;
    return fits ? given : Span{0, 0};
  }

  // Where in `guests` a list's are.
  TORCH_KNN_PORTABLE Span guest_span(int64_t list) const {
    if (!guests || list < 0 || list >= n_lists) return {0, 0};
    const int64_t begin = list > 0 ? guest_ends[list - 1] : 0;
    const int64_t end = guest_ends[list];
    return begin < 0 || end < begin || end > capacity ? Span{0, 0} : Span{begin, end - begin};
  }

  TORCH_KNN_PORTABLE ListRows rows_of(int64_t list) const {
    const Span own = span(list);
    const Span others = guest_span(list);
    return {own, guests + others.begin, own.size + others.size, capacity};
  }

  // What all the lists together have to read.
  TORCH_KNN_PORTABLE int64_t listed_slots() const { return guests ? 2 * capacity : capacity; }

  TORCH_KNN_PORTABLE const float* centroid(int64_t list) const { return centroids + list * width; }

  // How far from its centroid the list's farthest row lies. Only the inner product needs it.
  TORCH_KNN_PORTABLE float radius(int64_t list) const {
    return from_bits<float>(static_cast<uint32_t>(radius_bits[list]));
  }

  // An estimate is for a row of unit length already.
  TORCH_KNN_PORTABLE float inverse_norm(int64_t slot) const {
    if (!inverse_norms) return 1;
    return estimates && inverse_norms[slot] != 0 ? 1 : inverse_norms[slot];
  }

  TORCH_KNN_PORTABLE float scale(int64_t slot) const {
    return estimates ? scales[slot] / fits[slot] : scales[slot];
  }

  // The share of a decoded difference's square that the original lacks.
  TORCH_KNN_PORTABLE float excess_share(int64_t slot) const {
    return estimates ? 1 - fits[slot] : 0;
  }

  TORCH_KNN_PORTABLE float excess(int64_t slot) const {
    if (!estimates) return 0;
    const auto levels = static_cast<float>(square_of_levels(codes + slot * words, bits, width));
    return scale(slot) * (scale(slot) * levels * excess_share(slot));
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

  // Under Int8 and Rabitq: the levels of the four columns from 4 `quad` on, as signed bytes.
  TORCH_KNN_PORTABLE uint32_t level_bytes(int64_t slot, uint32_t quad) const {
    const uint32_t* code = codes + slot * words;
    if (storage == Storage::Int8) return code[quad];
    return four_levels(code + int64_t{quad / 8} * bits, bits, quad % 8);
  }

  // The other storages code a row's difference from its list's centroid.
  TORCH_KNN_PORTABLE float residual(int64_t slot, uint32_t column) const {
    if (storage == Storage::Float16) {
      return from_half(codes[slot * words + column / 2] >> (column % 2 * 16)) * scale(slot);
    }
    if (storage != Storage::Pq) {
      return signed_byte(level_bytes(slot, column / 4), column % 4) * scale(slot);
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
  TORCH_KNN_PORTABLE __attribute__((always_inline)) void decode_row(int64_t slot,
                                                                    const float* __restrict centre,
                                                                    float* __restrict row,
                                                                    int64_t rank = 0) const {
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
    } else if (storage == Storage::Int8) {
      const auto* levels = reinterpret_cast<const int8_t*>(codes + slot * words);
      const float scale = scales[slot];
      for (int64_t i = rank; i < width; i += kThreads) {
        row[i] = centre[i] + static_cast<float>(levels[i]) * scale;
      }
    } else if (storage == Storage::Rabitq) {
      const float own = scale(slot);
      for (int64_t i = rank; i < width; i += kThreads) {
        row[i] = centre[i] + signed_byte(level_bytes(slot, i / 4), i % 4) * own;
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

// How many slots of each list hold a row. An item is a list.
struct CountRows {
  Store store;
  int64_t* counts;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t list, Team /*team*/) const {
    const Span slots = store.span(list);
    int own = 0;
    for (int64_t i = Team::rank(); i < slots.size; i += Team::kSize) {
      own += store.ids[slots.begin + i] >= 0 ? 1 : 0;
    }
    own = Team::sum(own);
    if (Team::rank() == 0) counts[list] = own;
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
