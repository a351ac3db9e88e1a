#include "ops/index/ivf/train.h"

#include <algorithm>
#include <cmath>

#include "ops/index/ivf/slots.h"
#include "ops/kmeans/lloyd.h"

namespace torch_knn::ivf {
namespace {

// More rows or iterations than these leave recall as it is.
constexpr int64_t kRowsPerCentroid = 128;
constexpr int64_t kIterations = 10;
constexpr int64_t kErrorSample = 1024;
// With fewer, a sample cannot stand for the rows that are planned, and shorter lists are no
// quicker.
constexpr int64_t kLeastRowsPerList = 32;
// Rows that spill have so many times the lists.
constexpr int64_t kSpillingLists = 4;
// Few rows are searched quickly anyway.
constexpr int64_t kLeastSpillingRows = 1 << 17;

// Judges by the time of a usual batch on a usual card, so that every GPU builds the same index.
class SpillJudge {
 public:
  explicit SpillJudge(const Index& plain)
      : times_(tuning::kH100, kQueries, plain.width()),
        rows_(plain.capacity()),
        n_lists_(plain.n_lists()),
        read_(slots_read(plain)) {}

  bool is_worth_a_trial() const { return pays(read_, kMostGain); }

  bool pays(const Index& spilled) const { return pays(slots_read(spilled), 1); }

 private:
  static constexpr int64_t kQueries = 10'000;
  static constexpr int64_t kNeighbors = 10;
  static constexpr double kHighRecall = 0.99;
  static constexpr double kMostGain = 6;

  static RecallTable slots_read(const Index& index) {
    return index.read_header().calibration.slots_read;
  }

  // It must be much quicker at the default recall, or else no slower there and much quicker at a
  // high one.
  bool pays(const RecallTable& read, double gain) const {
    const auto is_within = [&](double recall, double of_plain) {
      const double plain =
          times_.lists(Storage::Float32, n_lists_, rows_, read_.at(kNeighbors, recall), kNeighbors);
      const double spilled = times_.lists(Storage::Float32, kSpillingLists * n_lists_, 2 * rows_,
                                          read.at(kNeighbors, recall) / gain, kNeighbors);
      const double exact = times_.exact(static_cast<double>(rows_), kNeighbors);
      return spilled <= std::min(of_plain * plain, 0.6 * exact);
    };
    return is_within(kDefaultRecall, 0.85) ||
           (is_within(kDefaultRecall, 1) && is_within(kHighRecall, 0.85));
  }

  tuning::IndexTimes times_;
  int64_t rows_;
  int64_t n_lists_;
  RecallTable read_;
};

int64_t even_lists(const Header& header, int64_t rows) {
  return header.asked_lists > 0 ? std::min(header.asked_lists, rows)
                                : std::llround(std::sqrt(rows));
}

// How many rows a training on so many stands for.
int64_t rows_stood_for(const Header& header, int64_t rows) {
  const int64_t least =
      std::max(kLeastCodebookRows, kLeastRowsPerList * even_lists(header, header.planned_size));
  return rows >= least ? std::max(rows, header.planned_size) : rows;
}

at::Tensor sample_for(const at::Tensor& rows, int64_t centroids, uint64_t key) {
  return draw_rows(rows, std::min(rows.size(0), kRowsPerCentroid * centroids), key);
}

at::Tensor blank_codebooks(Kind kind, int64_t width, int64_t code_size, at::Device device) {
  const bool is_pq = kind.storage == Storage::Pq;
  return at::zeros({is_pq || kind.storage == Storage::Rabitq ? code_size : 0, kCodewords,
                    is_pq ? ceil_div(width, code_size) : 0},
                   at::dtype(at::kFloat).device(device));
}

}  // namespace

int64_t lists_for(const Header& header, int64_t rows) {
  return even_lists(header, rows_stood_for(header, rows));
}

at::Tensor train_lists(Kind kind, const at::Tensor& rows, int64_t n_lists, int64_t seed) {
  at::Tensor sample = sample_for(rows, n_lists, derive_key(seed, 0));
  if (kind.metric == Metric::Cosine) sample = unit_rows(sample);
  return train_centroids(sample, {n_lists, kIterations, kind.list_metric(), derive_key(seed, 1),
                                  /*evens_sizes=*/true});
}

Index blank_index(Kind kind, int64_t width, int64_t code_size, const Header& header) {
  return Index::around(kind, at::zeros({0, width}, at::kFloat),
                       blank_codebooks(kind, width, code_size, at::kCPU))
      .with_header(header);
}

Index Training::uncalibrated(Header& header, bool spills) const {
  const int64_t count = rows.size(0);
  TORCH_CHECK(count > 0, "x must have at least 1 row to train on, got shape ", rows.sizes());
  int64_t n_lists = lists_for(header, count);
  if (spills && header.asked_lists == 0) {
    n_lists = std::max(n_lists, std::min(kSpillingLists * n_lists, count / kLeastRowsPerList));
  }
  const at::Tensor centroids = train_lists(kind, rows, n_lists, header.seed);
  const at::Tensor codebooks = blank_codebooks(kind, rows.size(1), code_size, rows.device());
  if (kind.storage == Storage::Pq) {
    const at::Tensor parts = residual_parts(
        kind, sample_for(rows, kCodewords, derive_key(header.seed, 2)), centroids, code_size);
    const int64_t codewords = std::min(kCodewords, count);
    const Clustering clustering = {codewords,
                                   kIterations,
                                   {Metric::SqEuclidean, 0},
                                   derive_key(header.seed, 3),
                                   /*evens_sizes=*/false};
    codebooks.slice(1, 0, codewords).copy_(train_centroids(parts, clustering));
  }
  Index index = Index::around(kind, centroids, codebooks);
  const int64_t more_factors = keeps_originals ? rows.size(1) : spills && n_lists > 1 ? 2 : 0;
  index.factor_bits = index.factor_bits.new_empty({kind.factors() + more_factors, 0});
  const Assignment assignment(kind, rows, centroids);
  index.lists = with_radii(kind, index.lists, assignment.lists, assignment.errors);
  index = lay_out(index, encode(index, rows, ids, assignment.lists));
  header.size = header.used = count;
  note_fit(assignment.errors, index.lists[1], header);
  header.trained_size = rows_stood_for(header, count);
  if (count >= header.planned_size) header.planned_size = 0;
  return index;
}

Index Training::run(const Header& header) const {
  const auto whole = [&](bool spills) {
    Header own = header;
    const Index index = uncalibrated(own, spills);
    return calibrated(index, own, rows);
  };
  std::optional<Index> index = whole(header.spill == Spill::Always);
  // On the CPU, an edit of other indexes takes time only for its own rows.
  const bool may_spill = header.spill == Spill::WhereItPays && !rows.is_cpu() &&
                         kind.storage == Storage::Float32 && header.asked_lists == 0 &&
                         rows.size(0) >= kLeastSpillingRows && rows.size(0) >= header.planned_size;
  if (!may_spill) return *index;
  const SpillJudge judge(*index);
  if (!judge.is_worth_a_trial()) return *index;
  // One copy of the rows at a time, though a trial that loses then costs a third training.
  index.reset();
  index = whole(true);
  if (judge.pays(*index)) return *index;
  index.reset();
  return whole(false);
}

Index retrained(const Index& index, const at::Tensor& slots, const at::Tensor& rows,
                const at::Tensor& ids, Header header) {
  at::Tensor all_rows = index.rows_in(slots);
  at::Tensor all_ids = index.slot_ids.index_select(0, slots);
  if (rows.defined()) {
    all_rows = slots.numel() > 0 ? at::cat({all_rows, rows}) : rows;
    all_ids = at::cat({all_ids, ids});
  }
  const bool keeps_originals = index.kind.is_quantised() && all_ids.numel() < kLeastCodebookRows &&
                               (rows.defined() || index.keeps_originals());
  // Where most rows are known as they came, the old calibration has nothing to add.
  if (rows.defined() || index.keeps_originals()) header.calibration = {};
  return Training{index.kind, all_rows, all_ids, index.code_size(), keeps_originals}.run(header);
}

double crowding_of(const at::Tensor& sizes) {
  const at::Tensor own = sizes.cpu();
  const auto total = own.sum().item<double>();
  return own.square().sum().item<double>() * static_cast<double>(own.numel()) /
         std::max(total * total, 1.0);
}

void note_fit(const at::Tensor& errors, const at::Tensor& sizes, Header& header) {
  const int64_t count = std::min(errors.numel(), kErrorSample);
  const at::Tensor sample = draw_rows(errors.unsqueeze(1), count, header.seed).cpu();
  auto* values = sample.mutable_data_ptr<float>();
  float* high = values + count * 99 / 100;
  std::nth_element(values, high, values + count);
  header.usual_error = *high;
  header.crowding = crowding_of(sizes);
  header.trained_size = errors.numel();
  header.misfits = 0;
}

}  // namespace torch_knn::ivf
