#include "ops/distance/cuda_windows.h"

#include "kernels/common/distance/centres.h"
#include "tuning/window_plan.h"

namespace torch_knn {

Windows::Windows(const Pairs<float>& pairs, WindowNeeds needs, cuda::Device device)
    : item_count_(pairs.items.output.count), device_(device) {
  const Items& items = pairs.items;
  const tuning::WindowSize size = tuning::window_size(pairs, needs.has_weights());
  cuda::Window& window = first_;
  window.items = {0, size.items};
  window.metric = pairs.metric;
  window.query.source = pairs.query;
  window.query.parts = items.query_parts;
  window.query.part_size = items.output.max_size;
  window.query.packed = window.query.taken = {0, size.queries};
  window.corpus.source = pairs.corpus;
  window.corpus.parts = items.corpus_parts;
  window.corpus.part_size = pairs.k;
  window.corpus.packed = {0, round_up(pairs.k, cuda::kTileRows)};
  window.corpus.taken = {0, size.rows};

  const int64_t pair_count = size.items * size.queries * size.rows;
  const int64_t columns = window.padded_width();
  float* centres = nullptr;
  scratch_.take_together([&](Pieces& pieces) {
    for (const Side side : {Side::Query, Side::Corpus}) {
      const bool is_query = side == Side::Query;
      cuda::WindowSide& own = is_query ? window.query : window.corpus;
      const WindowNeeds::Sums sums = is_query ? needs.query : needs.corpus;
      const int64_t slots = size.items * own.packed.size;
      const int64_t summed_rows = size.items * window.splits(side) * own.taken.size;
      own.rows = pieces.take<cuda::SplitRow>(slots);
      if (needs.has_tiles) {
        own.tiles =
            pieces.take<char>(slots / cuda::kTileRows * window.joined_steps() * cuda::kStepBytes);
      }
      if ((is_query ? needs.corpus : needs.query) != WindowNeeds::None) {
        own.transposed = pieces.take<char>(slots * columns * int64_t{sizeof(float)});
      }
      if (sums != WindowNeeds::None) own.weight_sums = pieces.take<float>(summed_rows);
      if (sums == WindowNeeds::OfRows) own.sums = pieces.take<float>(summed_rows * columns);
    }
    if (needs.has_weights()) {
      window.weights = pieces.take<char>(pair_count * int64_t{sizeof(float)});
    }
    if (pairs.metric != Metric::InnerProduct) {
      centres = pieces.take<float>(items.corpus.count * columns);
    }
  });

  const bool query_has_bits = needs.query != WindowNeeds::None || !needs.has_weights();
  const bool corpus_has_bits = needs.corpus != WindowNeeds::None;
  const int64_t words = pair_count / 32;
  near_bits_ = at::zeros({(query_has_bits && corpus_has_bits ? 2 * words : words) + 1},
                         at::device(at::kCUDA).dtype(at::kInt));
  auto* bits = static_cast<uint32_t*>(near_bits_.mutable_data_ptr());
  window.last_with_near = bits + near_bits_.numel() - 1;
  if (query_has_bits) window.query.near = bits;
  if (corpus_has_bits) window.corpus.near = query_has_bits ? bits + words : bits;

  window.centres = centres;
  if (!centres) return;
  cuda::launch_for(ChooseCentres<float>{pairs.corpus, items.corpus, columns, centres},
                   items.corpus.count * columns, device);
}

void Windows::for_each(c10::function_ref<void(const cuda::Window&, Side)> packed,
                       c10::function_ref<void(const cuda::Window&)> visit) const {
  cuda::Window window = first_;
  const auto pack = [&](Side side) {
    cuda::launch_pack_window(window, side, device_);
    packed(window, side);
  };
  const int64_t queries = round_up(first_.query.part_size, cuda::kWindowQueryRows);
  const int64_t rows = first_.corpus.packed.size;
  for (int64_t item = 0; item < item_count_; item += first_.items.size) {
    window.items = {item, std::min(first_.items.size, item_count_ - item)};
    pack(Side::Corpus);
    for (int64_t query = 0; query < queries; query += first_.query.taken.size) {
      window.query.packed = {query, std::min(first_.query.taken.size, queries - query)};
      window.query.taken = {0, window.query.packed.size};
      pack(Side::Query);
      for (int64_t row = 0; row < rows; row += first_.corpus.taken.size) {
        window.corpus.taken = {row, std::min(first_.corpus.taken.size, rows - row)};
        ++window.number;
        visit(window);
      }
    }
  }
}

}  // namespace torch_knn
