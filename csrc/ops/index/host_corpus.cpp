#include "ops/index/host_corpus.h"

#include "ops/distance/distance.h"
#include "ops/index/shortlist.h"
#include "ops/index/tensors.h"
#include "tuning/workspace.h"

namespace torch_knn {
namespace {

constexpr int64_t kTravellingValues = tuning::workspace_share(1, 3) / sizeof(float);
constexpr int64_t kShortlistGrowth = 4;

}  // namespace

TensorPair fetched_rows(const at::Tensor& corpus, const at::Tensor& ids) {
  const at::Tensor places = at::arange(ids.sym_numel(), ids.options()).view_as(ids);
  if (corpus.sym_size(0).maybe_as_int() == 0) return {corpus.to(ids.device()), ids};
  return {corpus.index_select(0, ids.clamp_min(0).flatten().cpu()).to(ids.device()),
          places.masked_fill(ids.lt(0), -1)};
}

at::Tensor HostCorpusSearch::distances_to(const at::Tensor& rows, const at::Tensor& ids) const {
  const int64_t run = ceil_div(kTravellingValues, ids.size(1) * corpus.size(1));
  Tensors distances;
  for (int64_t first = 0; first < rows.size(0); first += run) {
    const auto [fetched, places] = fetched_rows(corpus, ids.slice(0, first, first + run));
    distances.push_back(call_pair_distance(rows.slice(0, first, first + run),
                                           fetched.to(at::kFloat), places, metric, 2));
  }
  return at::cat(distances);
}

at::Tensor HostCorpusSearch::choose(int64_t k, int64_t length, double recall) const {
  at::Tensor numbers = at::arange(queries.size(), queries.rows.options().dtype(at::kLong));
  at::Tensor ids = at::empty({queries.size(), k}, numbers.options());
  for (bool is_first = true; numbers.numel() > 0; is_first = false, length *= kShortlistGrowth) {
    const IndexQueries pending = queries.subset(numbers);
    if (length >= corpus.size(0) / (is_first ? 1 : numbers.numel())) {
      return ids.index_copy_(0, numbers, choose_exactly(pending, k));
    }
    const Found shortlist = shortlist_for(pending, length);
    const Choice choice(pending, shortlist, distances_to(pending.rows, shortlist.ids), k, recall);
    ids.index_copy_(0, numbers, choice.chosen.ids);
    const at::Tensor doubtful = std::get<0>(choice.doubtful.read().sort());
    // One with padding holds every eligible row already.
    const at::Tensor is_full = shortlist.ids.select(1, -1).take(doubtful).ge(0);
    numbers = numbers.take(doubtful.masked_select(is_full));
  }
  return ids;
}

at::Tensor HostCorpusSearch::choose_exactly(IndexQueries some, int64_t k) const {
  some.id_mask = mask;
  const Found found = Found::nothing(some, k);
  const int64_t run = ceil_div(kTravellingValues, corpus.size(1));
  for (int64_t first = 0; first < corpus.size(0); first += run) {
    const at::Tensor part =
        corpus.slice(0, first, first + run).to(some.rows.device()).to(at::kFloat).contiguous();
    found.merge(some.against(part, parse_index_metric(metric), first).of_all(k), first);
  }
  return found.places;
}

}  // namespace torch_knn
