#include "ops/ivf/upkeep.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/ones_like.h>

#include <cmath>

#include "ops/ivf/slots.h"
#include "ops/ivf/train.h"
#include "ops/kmeans/lloyd.h"

namespace torch_knn::ivf {
namespace {

// One in this many rows must have changed, or be misfits.
constexpr int64_t kCalibrationShare = 8;
constexpr int64_t kMisfitShare = 16;
// In squared distance, so a misfit is twice as far from its centroid as is usual.
constexpr double kMisfitError = 4;
constexpr double kMostCrowding = 1.5;
constexpr int64_t kFullListShare = 3;
constexpr int64_t kSampleRowsPerList = 64;

// Whether a training would quantise the stored rows a second time.
bool wears_by_training(const Index& index) {
  return index.kind.storage == Storage::Pq && !index.keeps_originals();
}

void append_lists(Index& index, const at::Tensor& centroids) {
  index.centroid_bits = at::cat({index.centroid_bits, centroids.view(at::kInt)});
  index.lists = at::constant_pad_nd(index.lists, {0, centroids.size(0)});
}

void drop_empty_lists(Index& index) {
  const at::Tensor kept = rows_by_list(index).nonzero().view(-1);
  if (kept.numel() == 0) return;
  index.centroid_bits = index.centroid_bits.index_select(0, kept);
  index.lists = index.lists.index_select(1, kept);
}

// Some of the index's rows and of the new ones, in proportion.
at::Tensor sample_of_all(const Index& index, const at::Tensor& rows, int64_t count, uint64_t key) {
  const at::Tensor held = index.slot_ids.ge(0).nonzero();
  const int64_t total = held.size(0) + rows.size(0);
  const auto some = [&](const at::Tensor& all) {
    return draw_rows(all, std::min(ceil_div(all.size(0) * count, total), all.size(0)), key);
  };
  const at::Tensor slots = some(held).view(-1);
  return at::cat({index.rows_in(slots), some(rows)});
}

}  // namespace

bool needs_calibration(const Header& header, bool is_removal) {
  return header.changes * kCalibrationShare >= header.size * (is_removal ? 2 : 1);
}

Arrival::Arrival(const Index& index, const at::Tensor& rows, int64_t kept, Header& header)
    : index_(index),
      rows_(rows),
      header_(header),
      kept_(kept),
      size_(kept + rows.size(0)),
      assignment_(index.kind, rows, index.centroids()),
      misfits_(assignment_.errors.gt(kMisfitError * header.usual_error)) {
  const auto count = misfits_.sum().item<int64_t>();
  if (count == 0) misfits_.reset();
  header.misfits += count;
}

bool Arrival::has_crowded_lists() const {
  const at::Tensor& lists = assignment_.lists;
  return needs_calibration(header_) &&
         crowding_of(rows_by_list(index_).index_add_(0, lists, at::ones_like(lists))) >
             kMostCrowding * header_.crowding;
}

bool Arrival::needs_training() const {
  const bool has_doubled = size_ >= 2 * header_.trained_size;
  if (wears_by_training(index_) && kept_ > 0) {
    // That is the lesser loss if the codebooks are poor, or if the stored rows are few among all.
    return header_.trained_size < kLeastCodebookRows || (has_doubled && 8 * kept_ <= size_);
  }
  // So few rows can each have codewords of their own.
  if (index_.kind.storage == Storage::Pq && header_.trained_size < kCodewords) return true;
  return has_doubled || header_.misfits * kMisfitShare >= size_ ||
         (needs_calibration(header_) && 4 * size_ <= header_.trained_size) || has_crowded_lists();
}

// Other indexes are trained anew instead. Here old rows stay where they are, with their codes.
Assignment Arrival::make_room(Index& index) const {
  if (!wears_by_training(index)) return assignment_;
  const Index before = index;
  const int64_t wanted = lists_for(header_, size_);
  const int64_t seed = header_.next_id + header_.changes;
  if (needs_calibration(header_)) {
    if (index.n_lists() > wanted) drop_empty_lists(index);
    if (const int64_t lacking = wanted - index.n_lists(); lacking > 0) {
      const at::Tensor sample = sample_of_all(before, rows_, kSampleRowsPerList * wanted, seed);
      append_lists(index, draw_rows(train_lists(index.kind, sample, wanted, seed), lacking, seed));
    }
  }
  const int64_t even_size = ceil_div(size_, wanted);
  // The nearer the lists come to `most`, the fewer are added. Whole lists' worth of rows get
  // theirs.
  const auto add_lists_for = [&](const at::Tensor& is_chosen, int64_t most, int64_t list_size) {
    const at::Tensor chosen = rows_.index_select(0, is_chosen.nonzero().view(-1));
    const int64_t room = ceil_div(std::max<int64_t>(most - index.n_lists(), 0), 4);
    const int64_t count = std::max(std::min<int64_t>(room, std::llround(std::sqrt(chosen.size(0)))),
                                   chosen.size(0) / list_size);
    if (count > 0) append_lists(index, train_lists(index.kind, chosen, count, seed));
  };
  // Far from every centroid, a row's code would say next to nothing.
  if (misfits_.defined()) {
    add_lists_for(misfits_, 2 * wanted + 16, even_size);
  } else {
    add_lists_for(before.lists[1].take(assignment_.lists).gt(kFullListShare * even_size),
                  wanted + wanted / 2, kLargest<int64_t>);
  }
  if (index.centroid_bits.is_same(before.centroid_bits)) return assignment_;
  return {index.kind, rows_, index.centroids()};
}

}  // namespace torch_knn::ivf
