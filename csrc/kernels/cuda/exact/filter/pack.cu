#include "kernels/cuda/exact/filter/bounds.cuh"
#include "kernels/cuda/exact/filter/steps.h"
#include "kernels/cuda/tile/pack.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kLeastWideColumns = 256;
// Under the inner product, rows within these norms neither overflow nor underflow the measure.
constexpr float kQueryNormRange = 0x1p40F;
constexpr float kMaxCorpusSquare = 0x1p120F;

struct RowSummary {
  float packed_square;  // Not finite if the row left fp16's range.
  float square;
  double centre_product;
  bool finite;
};

// Packs (value * inverse_norm - centre) * scale. Without kSubtractsCentre, the centre is multiplied
// with the row instead.
template <int kLanes, bool kSubtractsCentre>
__device__ __forceinline__ RowSummary pack_and_summarise(const RowSource& source, float scale,
                                                         uint4* cells, int steps) {
  float square = 0;
  double centre_product = 0;
  float poison = 0;  // Times zero, only a non-finite value leaves a trace.
  __builtin_assume(source.centre != nullptr);
  const float packed_square = pack_row<Fp16, kLanes>(
      source, cells, steps * kStepColumns / kCellColumns, [&](float given, float centre) {
        poison = fmaf(given, 0, poison);
        const float value = given * source.row.inverse_norm;
        square = fmaf(value, value, square);
        if (!kSubtractsCentre) centre_product = fma(double{given}, double{centre}, centre_product);
        return (kSubtractsCentre ? value - centre : value) * scale;
      });
  return {packed_square, sum_lanes<kLanes>(square),
          kSubtractsCentre ? 0 : sum_lanes<kLanes>(centre_product), sum_lanes<kLanes>(poison) == 0};
}

// Rows that bypass the filter must not put infinities into the products.
template <int kLanes>
__device__ void clear_row(uint4* cells, int steps) {
  for (int cell = threadIdx.x % kLanes; cell < steps * kStepColumns / kCellColumns;
       cell += kLanes) {
    cells[cell * kTileRows] = {};
  }
}

template <int kLanes>
__global__ void __launch_bounds__(kThreads) pack_corpus(const __grid_constant__ FilterWork work) {
  const auto& [search, fallback, corpus, chunk] = work;
  const int64_t packed_row = thread_in_grid() / kLanes;
  const BlockPlace place = search.items.corpus.locate(packed_row / kTileRows, kTileRows);
  const Span rows = search.items.corpus.span(place.part);
  if (place.offset >= rows.size) return;
  const QuantParams params = corpus.quant_params[place.part];
  const int64_t position = place.offset + packed_row % kTileRows;
  const int64_t row = rows.begin + corpus.row_at(params, min(position, rows.size - 1), rows.size);
  const bool takes_part = position < rows.size && search.corpus_labels.takes_part(row);

  const RowSource source = {takes_part ? search.corpus[row] : TypedRow<float>{nullptr, 1},
                            corpus.centres + place.part * corpus.steps * kStepColumns,
                            static_cast<int>(search.corpus.width), is_aligned(search.corpus)};
  uint4* cells = first_cell(corpus.tiles, packed_row, corpus.steps);
  RowSummary summary = pack_and_summarise<kLanes, true>(source, params.scale, cells, corpus.steps);
  // Under cosine a zero row is a unit vector along an axis of its own: at 1 from everything.
  if (source.row.inverse_norm == 0) summary.packed_square += params.scale * params.scale;

  Biases biases = Bounds(search, corpus.steps)
                      .biases(summary.packed_square, summary.square * params.scale * params.scale);
  const bool packable =
      isfinite(biases.lower) && isfinite(biases.upper) &&
      (search.metric != Metric::InnerProduct || summary.square < kMaxCorpusSquare);
  if (!takes_part || !summary.finite) {
    biases = {-kInfinity<float>, -kInfinity<float>};
  } else if (!packable) {
    biases = {-kInfinity<float>, kInfinity<float>};
  }
  if (!packable) clear_row<kLanes>(cells, corpus.steps);
  if (threadIdx.x % kLanes != 0) return;
  corpus.lower_bias[packed_row] = biases.lower;
  corpus.upper_bias[packed_row] = biases.upper;
  if (corpus.groups) corpus.groups[packed_row] = search.corpus_labels.corpus_group(row);
}

template <int kLanes, bool kInnerProduct>
__global__ void __launch_bounds__(kThreads) pack_queries(const __grid_constant__ FilterWork work) {
  const auto& [search, fallback, corpus, chunk] = work;
  const int64_t slot = thread_in_grid() / kLanes;
  const int64_t block = slot / kBlockSlots;
  const BlockPlace place = search.items.output.locate(chunk.first_block + block, kBlockSlots);
  const Item item = search.items[place.part];
  const int64_t position = place.offset + slot % kBlockSlots;
  const bool present = position < item.output.size;
  const int64_t offset = present && chunk.order ? chunk.order[position] : position;
  const int64_t row = item.query_begin + offset;
  const bool takes_part = present && search.query_labels.takes_part(row);
  const QuantParams params = corpus.quant_params[item.corpus_part];

  const float scale = kInnerProduct ? kQueryLength : params.scale;
  const RowSource source = {takes_part ? search.query[row] : TypedRow<float>{nullptr, 1},
                            corpus.centres + item.corpus_part * corpus.steps * kStepColumns,
                            static_cast<int>(search.query.width), is_aligned(search.query)};
  uint4* cells = first_cell(chunk.tiles, slot, corpus.steps);
  const RowSummary summary = pack_and_summarise<kLanes, !kInnerProduct>(
      source, search.largest ? -scale : scale, cells, corpus.steps);

  const float inverse_norm = source.row.inverse_norm;
  const bool packable =
      isfinite(summary.packed_square) &&
      (kInnerProduct ? inverse_norm > 1 / kQueryNormRange && inverse_norm < kQueryNormRange
                     : inverse_norm != 0);
  if (!packable) clear_row<kLanes>(cells, corpus.steps);
  if (threadIdx.x % kLanes != 0) return;

  QueryState state = packable ? QueryState::Packed : QueryState::Unpackable;
  if (!takes_part || !summary.finite) state = present ? QueryState::Excluded : QueryState::Absent;
  chunk.slots[slot] = {
      place.part, offset, kInnerProduct ? summary.centre_product : summary.packed_square,
      kInnerProduct ? kQueryLength * inverse_norm * params.scale : params.scale, state};
  if (chunk.groups) chunk.groups[slot] = present ? search.query_labels.query_group(row) : 0;
  if (slot % kBlockSlots == 0) {
    chunk.corpus_tiles[block] = {
        search.items.corpus.first_block(item.corpus_part, kTileRows),
        present ? static_cast<int32_t>(ceil_div(item.corpus.size, kTileRows)) : 0};
  }
}

// With four lanes a row, a warp reads and writes whole 128-byte lines. Wide rows take more, or a
// few thousand of them would leave most of the GPU idle.
template <class Visitor>
void visit_row_lanes(int64_t width, Visitor&& visitor) {
  visit_either<4, 16>(width < kLeastWideColumns, visitor);
}

}  // namespace

void launch_pack_corpus(const FilterWork& work, Device device) {
  const int64_t rows = work.search.items.corpus.block_count(kTileRows) * kTileRows;
  visit_row_lanes(work.search.corpus.width, [&](auto lanes) {
    pack_corpus<lanes.value><<<rows * lanes / kThreads, kThreads, 0, device.stream>>>(work);
  });
}

void launch_pack_queries(const FilterWork& work, Device device) {
  const bool is_product = work.search.metric == Metric::InnerProduct;
  visit_row_lanes(work.search.query.width, [&](auto lanes) {
    const auto kernel =
        is_product ? pack_queries<lanes.value, true> : pack_queries<lanes.value, false>;
    kernel<<<work.chunk.slot_count() * lanes / kThreads, kThreads, 0, device.stream>>>(work);
  });
}

}  // namespace torch_knn::cuda
