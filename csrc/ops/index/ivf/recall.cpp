#include <cmath>

#include "kernels/common/index/ivf/probes.h"
#include "ops/distance/distance.h"
#include "ops/index/host_corpus.h"
#include "ops/index/ivf/rotation.h"
#include "ops/index/ivf/search.h"
#include "ops/index/shortlist.h"
#include "support/batch_layout.h"
#include "support/diagnostics.h"
#include "support/parallel_for.h"
#include "tuning/workspace.h"

namespace torch_knn::ivf {
namespace {

// The CPU gives room for more probes than usual while it takes less than this.
constexpr int64_t kAmpleBytes = tuning::workspace_share(1, 4);
// Lists take about five times as long as an exact search of as many rows.
constexpr int64_t kListsPerProbe = 6;
// On a GPU, one query that is given up costs a pass over all the rows. So a few may take the room
// that the others leave, up to kLongestTail times the usual probes. That takes three launches,
// which would show in a search of fewer pairs.
constexpr int64_t kLeastSharingPairs = 200'000;
constexpr int64_t kLongestTail = 8;
constexpr double kWorthwhileShare = 0.6;
// Under labels some query is often given up, and on a GPU that costs most of an exact search.
constexpr double kLabelledShare = 0.5;

class RecallSearch {
 public:
  // It finds `length` rows, of which the first k must have the recall.
  RecallSearch(const Request& request, int64_t k, int64_t length, double recall)
      : request_(request), k_(k), length_(length) {
    const Calibration& measured = request.header.calibration;
    breadth_ = static_cast<float>(measured.breadth.at(k, recall));
    relative_guess_ = static_cast<float>(measured.relative_guess.at(k, recall));
    lists_read_ = measured.lists_read.at(k, recall);
    slots_read_ = std::max(measured.slots_read.at(k, recall), 2 * static_cast<double>(length));
  }

  // Without a corpus, the exact search would have to decode the rows.
  bool pays(bool has_corpus) const {
    const Index& index = request_.index;
    const int64_t size = request_.header.size;
    const bool is_usable = std::isfinite(breadth_) && lists_read_ >= 0 && length_ <= size &&
                           lists_read_ <= static_cast<double>(index.n_lists());
    const tuning::IndexTimes times = times_for(request_.queries);
    const Storage storage = index.kind.storage;
    const double rows = unmasked_rows(request_.queries, size);
    const double exact_time =
        times.exact(rows, k_) + (has_corpus ? 0 : 2 * times.decoding(storage, rows));
    const double time =
        times.lists(storage, index.n_lists(), index.capacity() * (index.spills() ? 2 : 1),
                    slots_read_, length_) +
        (has_corpus ? times.shortlist() : 0);
    const bool is_risky =
        !request_.queries.rows.is_cpu() && may_give_up() && request_.queries.has_labels();
    return is_usable &&
           is_worth_trying(time, exact_time, is_risky ? kLabelledShare : kWorthwhileShare);
  }

  bool may_give_up() const {
    return request_.queries.rows.is_cpu() || request_.queries.size() > tuning::kMostStreamedQueries;
  }

  Found run() const {
    const at::Tensor& rows = request_.queries.rows;
    const int64_t count = rows.size(0);
    Found found = Found::allocate(request_.queries, length_);
    const at::Tensor norms =
        request_.index.kind.metric == Metric::Cosine ? inverse_norms_of(rows) : at::Tensor();
    ListSearch whole = request_.for_kernels(found, norms);
    whole.usual_probes = static_cast<int64_t>(std::ceil(lists_read_));
    plan_room(whole);
    const int64_t run = run_length(whole);
    for (int64_t first = 0; first < count; first += run) {
      const at::Tensor part = run == count ? rows : rows.slice(0, first, first + run);
      read_lists(whole.of_queries({first, part.size(0)}, nullptr), part);
    }
    return found;
  }

 private:
  // Room for the probes of nearly every query, in one round.
  int64_t usual_room(const ListSearch& search, int64_t times = 3) const {
    return std::min(times * search.usual_probes + 16, request_.index.n_lists());
  }

  int64_t run_length(const ListSearch& search) const {
    const int64_t bytes = bytes_per_query(search, request_.queries.rows) +
                          request_.index.n_lists() * int64_t{sizeof(float)};
    return queries_per_run(request_, bytes, tuning::kWorkspaceBytes);
  }

  // Sets how many probes one query may have, and how many the queries may have on average.
  void plan_room(ListSearch& search) const {
    const int64_t count = search.query.rows;
    const int64_t room = usual_room(search);
    const auto widened = [&](int64_t wanted) {
      return std::max(room, std::min(wanted, request_.index.n_lists() / kListsPerProbe));
    };
    if (request_.queries.rows.is_cpu()) {
      search.n_probe = widened(kAmpleBytes / count / kProbeBytes);
    } else if (!may_give_up()) {
      search.n_probe = request_.index.n_lists();
    } else if (count * search.usual_probes < kLeastSharingPairs) {
      search.n_probe = room;
    } else {
      search.n_probe = widened(kLongestTail * search.usual_probes);
      search.share = room;
      // Each run reads the index again.
      ListSearch tight = search;
      tight.share = usual_room(search, 2);
      if (run_length(tight) > run_length(search)) search = tight;
      if (search.share == search.n_probe) search.share = 0;
    }
  }

  template <class Choose>
  static void choose(const ProbeChoice& choice, const at::Tensor& rows) {
    const int64_t cost = 16 * choice.search.store.n_lists;
    parallel_for_teams(rows, rows.size(0), cost, Choose{choice});
    if (choice.total) parallel_for_teams(rows, rows.size(0), cost, Choose{choice.within_shares()});
  }

  void read_lists(ListSearch search, const at::Tensor& rows) const {
    const int64_t count = rows.size(0);
    const CentroidDistances centroids(request_.index, rows);
    const Buffer<int64_t> probes(rows, search.pairs());
    const Buffer<int32_t> counts(rows, count);
    const Buffer<FirstRound> first_rounds(rows, count);
    const at::Tensor totals =
        search.share > 0 ? at::zeros({2}, rows.options().dtype(at::kInt)) : at::Tensor();
    search.probes = probes.data();
    search.probe_counts = counts.data();
    const at::Tensor visits = start_visits(search, rows);
    // A few queries divide a GPU evenly in the first round, so one with many probes would be slow.
    const int64_t first_room = may_give_up() || count == 1 ? search.n_probe : usual_room(search);
    ProbeChoice choice = {.search = search,
                          .room = search.n_probe,
                          .first_room = first_room,
                          .centroids = centroids.table(),
                          .breadth = breadth_,
                          .relative_guess = relative_guess_,
                          .k = k_,
                          .has_large_k = k_ > RecallTable::kCounts.back(),
                          .probes = probes.data(),
                          .counts = counts.data(),
                          .first_rounds = first_rounds.data(),
                          .total = totals.defined() ? totals.mutable_data_ptr<int32_t>() : nullptr};
    choose<ChooseFirstProbes>(choice, rows);
    scan(search, rows);
    if (choice.total) ++choice.total;
    choose<ChooseMoreProbes>(choice, rows);
    // Most batches need none. But one that does may need them all.
    search.usual_probes = search.mean_room();
    search.continues = true;
    scan(search, rows);
  }

  const Request& request_;
  int64_t k_;
  int64_t length_;
  float breadth_;
  float relative_guess_;
  double lists_read_;
  double slots_read_;
};

}  // namespace

CentroidDistances::CentroidDistances(const Index& index, const at::Tensor& queries) {
  const Metric metric = index.kind.metric;
  const std::string_view name = metric.is_spatial()        ? "euclidean"
                                : metric == Metric::Cosine ? "cosine"
                                                           : "inner_product";
  distances_ = call_pair_distance(queries, index.centroids(), {}, name, 2);
  if (metric == Metric::InnerProduct) inverse_norms_ = inverse_norms_of(queries);
}

CentroidTable CentroidDistances::table() const {
  return {distances_.const_data_ptr<float>(), data_or_null<float>(inverse_norms_)};
}

Found search_for_recall(const Request& request, int64_t k, double recall, int64_t length) {
  if (recall > RecallTable::kRecalls.back()) return search_in_order_of_ids(request, length);
  const RecallSearch search(request, k, length, recall);
  if (!search.pays(/*has_corpus=*/false)) return search_exactly(request, length);
  Found found = search.run();
  if (!search.may_give_up()) {
    record_search(SearchPath::Index);
    return found;
  }
  const GatheredRows unfinished = found.unfinished(request.queries);
  search_exactly(request, unfinished, found);
  if (is_recording_searches()) record_search(SearchPath::Index, unfinished.read().numel());
  return found;
}

at::Tensor choose_in_corpus(const Request& request, const IndexQueries& given,
                            const at::Tensor& corpus, std::string_view metric, int64_t k,
                            double recall) {
  const Header& header = request.header;
  const Index& index = request.index;
  const int64_t length = default_shortlist(std::min(k, header.size), index.roughness());
  // Rough codes lose neighbours too, so the lists may lose fewer.
  const double of_lists = index.kind.is_rough() ? 1 - 0.8 * (1 - recall) : recall;
  // Rows that came after the training err unevenly, which a shortlist shows too
  // little.
  const bool is_uneven = index.kind.is_rough() && header.has_later_rows();
  const double of_shortlists = is_uneven ? 1 - (1 - recall) / 4 : recall;
  const int64_t rows = header.highest_id + 1;
  const auto present = [&](const GatheredRows& queries) {
    return mask_of_present_ids(request, queries, rows);
  };
  if (stays_on_host(corpus, given.rows)) {
    const auto shortlist_for = [&](const IndexQueries& some, int64_t wanted) {
      Request own = request;
      own.queries = some;
      own.queries.rows = into_index(index.kind, some.rows);
      return search_for_recall(own, k, std::min(of_lists, RecallTable::kRecalls.back()), wanted);
    };
    const HostCorpusSearch host = {given, corpus.slice(0, 0, rows), metric,
                                   header.size < rows ? present({}) : given.id_mask, shortlist_for};
    return recall > RecallTable::kRecalls.back()
               ? host.choose_exactly(given, k)
               : host.choose(k, std::max(length, k), of_shortlists);
  }
  CorpusSearch whole = {given, corpus.slice(0, 0, rows).contiguous(), metric, nullptr};
  if (header.size < rows) whole.mask_for = present;
  const RecallSearch search(request, k, length, of_lists);
  return whole.choose(search.pays(/*has_corpus=*/true) ? std::optional(search.run()) : std::nullopt,
                      k, of_shortlists);
}

}  // namespace torch_knn::ivf
