#pragma once

// Fills one place of the packed corpus or of a chunk, in any packing. A Packer has kLanes threads
// share the row, and whole warps must call it together. Its corpus_row(search, steps, row, cells)
// returns the biases. Its query(search, steps, row, cells, slot) fills in the slot's numbers and
// returns its state.

#include "kernels/cuda/exact/filter/fp16_bounds.cuh"
#include "kernels/cuda/exact/filter/steps.h"
#include "kernels/cuda/tile/pack.cuh"

namespace torch_knn::cuda {

inline constexpr int64_t kLeastWideColumns = 256;

// With four lanes a row, a warp reads and writes whole 128-byte lines. Wide rows take more, or a
// few thousand of them would leave most of the GPU idle.
template <class Visitor>
void visit_row_lanes(int64_t width, Visitor&& visitor) {
  visit_either<4, 16>(width < kLeastWideColumns, visitor);
}

template <class T>
struct RowToPack {
  RowSource<T> source;  // Null data if the row takes no part.
  QuantParams params;
  uint32_t index;  // Of a corpus row, within its item.
};

template <class T>
__device__ RowToPack<T> row_to_pack(const FilterWork<T>& work, const TypedRows<T>& rows,
                                    int64_t row, bool takes_part, int64_t part,
                                    uint32_t index = 0) {
  const PackedCorpus& corpus = work.corpus;
  return {{takes_part ? rows[row] : TypedRow<T>{nullptr, 1},
           static_cast<const T*>(corpus.centres) + part * corpus.padded_width(),
           static_cast<int>(rows.width), is_aligned(rows)},
          corpus.quant_params[part],
          index};
}

// `known` is any earlier value of the target.
__device__ inline void raise_most_bias(float* target, float known, float bias) {
  if (fabsf(bias) > known && isfinite(bias))
    atomicMax(reinterpret_cast<int*>(target), __float_as_int(fabsf(bias)));
}

// Ragged parts leave some of these empty.
__device__ inline int64_t packed_row_count(const Scope& scope) {
  const Partition& rows = scope.rows;
  return kTileRows *
         (rows.ptr ? rows.first_block(rows.count, kTileRows) : rows.block_count(kTileRows));
}

template <class Packer, class T>
__device__ __forceinline__ void pack_corpus_row(const FilterWork<T>& work, int64_t packed_row) {
  const auto& [search, fallback, retry, pilot, scope, corpus, chunk] = work;
  const BlockPlace place = scope.rows.locate(packed_row / kTileRows, kTileRows);
  const Span rows = scope.rows.span(place.part);
  if (place.offset >= rows.size) return;
  const int64_t position = place.offset + packed_row % kTileRows;
  const uint64_t stride = scope.keeps_order ? 1 : corpus.quant_params[place.part].stride;
  const int64_t within = min(position, rows.size - 1) * stride % rows.size;
  const int64_t row = scope.row_at(rows.begin + within);
  const Partition& items = search.items.corpus;
  const auto index =
      static_cast<uint32_t>(scope.row_list ? row - items.span(items.part_of(row)).begin : within);
  const bool takes_part = position < rows.size && search.corpus_labels.takes_part(row);

  const RowToPack<T> source = row_to_pack(work, search.corpus, row, takes_part, place.part, index);
  const Biases biases = Packer::corpus_row(search, corpus.steps, source,
                                           first_cell(corpus.tiles, packed_row, corpus.steps));
  if (threadIdx.x % Packer::kLanes != 0) return;
  corpus.lower_bias[packed_row] = biases.lower;
  corpus.upper_bias[packed_row] = biases.upper;
  corpus.indices[packed_row] = index;
  if (corpus.packing == Packing::Fp16)
    raise_most_bias(&corpus.quant_params[place.part].most_bias, source.params.most_bias,
                    biases.upper);
  if (corpus.groups) corpus.groups[packed_row] = search.corpus_labels.corpus_group(row);
}

// The part of a slot's query and its place in the scope, which is negative if it has none.
__device__ inline BlockPlace place_of_slot(const Scope& scope, const Chunk& chunk, int64_t index) {
  BlockPlace found;
  if (scope.is_ragged()) {
    const int64_t place = chunk.first_block * kBlockSlots + index;
    found = {scope.queries.part_of(place), place};
    if (found.part < 0 || found.part >= scope.queries.count) return {0, -1};
  } else {
    found = scope.queries.locate(chunk.first_block + index / kBlockSlots, kBlockSlots);
    found.offset += scope.queries.span(found.part).begin + index % kBlockSlots;
  }
  const Span queries = scope.queries.span(found.part);
  return {found.part, found.offset < queries.begin + queries.size ? found.offset : -1};
}

// For the block of queries that starts at this place.
__device__ inline TileRange tiles_of_groups(const Scope& scope, const int64_t* groups,
                                            int64_t place) {
  const int64_t lowest = max(groups[scope.query_list[place]], int64_t{0});
  const int64_t highest =
      groups[scope.query_list[min(place + kBlockSlots, scope.queries.max_size) - 1]];
  const int64_t* sorted = scope.sorted_groups;
  const int64_t begin =
      first_where(scope.rows.max_size, [&](int64_t i) { return sorted[i] >= lowest; });
  const int64_t end =
      first_where(scope.rows.max_size, [&](int64_t i) { return sorted[i] > highest; });
  const int64_t first = begin / kTileRows;
  return {first, static_cast<int32_t>(end > begin ? ceil_div(end, kTileRows) - first : 0)};
}

template <class Packer, class T>
__device__ __forceinline__ void pack_slot(const FilterWork<T>& work, int64_t index) {
  const auto& [search, fallback, retry, pilot, scope, corpus, chunk] = work;
  const auto [query_part, place] = place_of_slot(scope, chunk, index);
  const bool present = place >= 0;
  const int64_t output_row = present && scope.query_list ? scope.query_list[place] : place;
  Slot slot = {};
  slot.item = !scope.query_list ? query_part
              : present         ? search.items.output.part_of(output_row)
                                : 0;
  slot.part = scope.row_parts ? scope.row_parts[query_part] : query_part;
  const Item item = search.items[slot.item];
  slot.offset = output_row - item.output.begin;
  const int64_t row = item.query_begin + slot.offset;
  const bool takes_part = present && search.query_labels.takes_part(row);

  slot.state = Packer::query(search, corpus.steps,
                             row_to_pack(work, search.query, row, takes_part, slot.part),
                             first_cell(chunk.tiles, index, corpus.steps), slot);
  if (!takes_part) slot.state = present ? QueryState::Excluded : QueryState::Absent;
  const int lane = threadIdx.x % Packer::kLanes;
  for (int i = lane; scope.is_ragged() && present && i < chunk.maxima_per_slot;
       i += Packer::kLanes) {
    chunk.maxima[index * chunk.maxima_per_slot + i] = -kInfinity<float>;
  }
  if (lane != 0) return;
  chunk.slots[index] = slot;
  if (chunk.groups) chunk.groups[index] = present ? search.query_labels.query_group(row) : 0;
  if (index % kBlockSlots != 0) return;
  chunk.is_live[index / kBlockSlots].in_phase[0] = chunk.is_live[index / kBlockSlots].in_phase[1] =
      false;
  TileRange tiles =
      scope.sorted_groups
          ? tiles_of_groups(scope, search.query_labels.groups, place)
          : TileRange{scope.rows.first_block(slot.part, kTileRows),
                      static_cast<int32_t>(ceil_div(scope.rows.span(slot.part).size, kTileRows))};
  const Span queries = scope.queries.span(query_part);
  tiles.slots = min(queries.begin + queries.size - place, int64_t{kBlockSlots});
  chunk.corpus_tiles[index / kBlockSlots] = tiles;
}

}  // namespace torch_knn::cuda
