// Without a cap, the CPU collects all rows within the radius in one scan, and so do tensor cores
// where they can. The other queries get an ordinary search, and one that fills all k columns is
// searched again with a larger k.

#include "ops/points/ranges.h"

#include "ops/distance/distance.h"
#include "ops/exact/within.h"
#include "support/cuda_context.h"
#include "tuning/workspace.h"

namespace torch_knn {
namespace {

constexpr int64_t kFirstK = 31;
constexpr int64_t kGrowth = 8;
// Of one search, whose distances and indices take at most 16 bytes each.
constexpr int64_t kMaxPaddedEntries = tuning::workspace_share(1, 2) / 16;

// The results of some queries. Those that it does not settle have a count of 0.
struct RangePart {
  at::Tensor queries;
  at::Tensor counts;
  at::Tensor distances;
  at::Tensor indices;
};

// The queries must ascend, and take part.
SearchRequest only_queries(SearchRequest request, const at::Tensor& queries) {
  SearchSide& side = request.query;
  if (queries.numel() == side.rows.size(0)) return request;
  side.rows = side.rows.index_select(0, queries);
  side.mask = at::Tensor();
  if (side.ptr.defined()) side.ptr = at::searchsorted(queries, side.ptr.to(at::kLong).contiguous());
  return request;
}

// Adds a part, and returns the queries that it leaves unsettled.
at::Tensor search_part(const SearchRequest& request, const at::Tensor& queries, RangeOrder order,
                       bool is_last, std::vector<RangePart>& parts) {
  at::Tensor distances;
  at::Tensor indices;
  if (order == RangeOrder::ByIndex) {
    indices = find_first_within(only_queries(request, queries));
  } else {
    std::tie(distances, indices) = search_on_device(only_queries(request, queries));
  }
  at::Tensor is_entry = indices.ge(0);
  at::Tensor unsettled = queries.narrow(0, 0, 0);
  if (!is_last) {
    const at::Tensor is_full = is_entry.select(1, -1).clone();
    unsettled = queries.masked_select(is_full);
    is_entry.masked_fill_(is_full.unsqueeze(1), false);
  }
  // A query that is not finite keeps one entry, so that it shows.
  if (distances.defined()) is_entry.select(1, 0).logical_or_(distances.select(1, 0).isnan());
  const at::Tensor places = is_entry.flatten().nonzero().squeeze(1);
  parts.push_back({queries, is_entry.sum(1),
                   distances.defined() ? distances.take(places) : distances, indices.take(places)});
  return unsettled;
}

// Each line gets a copy of its query, so wide rows go some lines at a time.
at::Tensor measure_lines(const SearchRequest& request, const RadiusShortlists& lists) {
  const at::Tensor& query = request.query.rows;
  const int64_t run =
      ceil_div(tuning::workspace_share(1, 4), query.size(1) * query.element_size() + 1);
  const Tensors owners = (lists.queries + lists.first_query).split(run);
  Tensors tables = lists.indices.split(run);
  for (size_t i = 0; i < tables.size(); ++i) {
    tables[i] = call_pair_distance(query.index_select(0, owners[i]), request.corpus.rows, tables[i],
                                   name_of(request.metric), /*p=*/2);
  }
  return tables.size() == 1 ? tables[0] : at::cat(tables);
}

// Measures the shortlists, and orders what is within the radius.
RangePart measure_part(const SearchRequest& request, const RadiusShortlists& lists,
                       const at::Tensor& queries, double radius) {
  const at::Tensor table = measure_lines(request, lists);
  const at::Tensor is_entry =
      table.le(at::scalar_tensor(radius, at::kDouble).to(table.scalar_type()));
  at::Tensor places = (is_entry & lists.indices.ge(0)).flatten().nonzero().squeeze(1);
  // From the last key to the first. Narrow keys take a radix sort fewer passes.
  const auto sort_by = [&](const at::Tensor& keys) {
    const auto [sorted, order] = keys.sort(std::optional<bool>(true), 0, false);
    places = places.index_select(0, order);
    return sorted;
  };
  sort_by(lists.indices.take(places).to(at::kInt));
  sort_by(table.take(places));
  const at::Tensor owners =
      sort_by(lists.queries.take(places.floor_divide(table.size(1))).to(at::kInt));
  return {queries,
          at::searchsorted(owners, at::arange(queries.numel() + 1, owners.options())).diff(),
          table.take(places), lists.indices.take(places)};
}

// Adds parts, and returns the queries that they leave unsettled.
at::Tensor filter_parts(const SearchRequest& all, const at::Tensor& pending, int64_t most_hits,
                        std::vector<RangePart>& parts) {
  const SearchRequest request = only_queries(all, pending);
  Tensors unsettled;
  const auto take = [&](const RadiusShortlists& lists) {
    const at::Tensor queries = pending.narrow(0, lists.first_query, lists.is_listed.numel());
    parts.push_back(measure_part(request, lists, queries, all.radius.value_or(kInfinity<double>)));
    unsettled.push_back(queries.masked_select(lists.is_listed.logical_not()));
  };
  on_cuda([&](auto device) { shortlist_within(request, most_hits, take, device); });
  return unsettled.empty() ? pending : at::cat(unsettled);
}

Ranges join_parts(std::vector<RangePart> parts, const at::Tensor& query) {
  const int64_t n = query.size(0);
  Ranges all = {at::zeros({n + 1}, query.options().dtype(at::kLong)), {}, {}};
  int64_t size = 0;
  for (const RangePart& part : parts) {
    all.offsets.narrow(0, 1, n).index_add_(0, part.queries, part.counts);
    size += part.indices.numel();
  }
  all.offsets.cumsum_(0);
  if (parts.size() == 1) return {all.offsets, parts[0].distances, parts[0].indices};
  all.indices = at::empty({size}, all.offsets.options());
  all.distances = at::empty({size}, distance_options(query));
  for (; !parts.empty(); parts.pop_back()) {
    const RangePart& part = parts.back();
    const int64_t count = part.indices.numel();
    const at::Tensor moves =
        all.offsets.index_select(0, part.queries) - (part.counts.cumsum(0) - part.counts);
    const at::Tensor places =
        moves.repeat_interleave(part.counts, 0, count).add_(at::arange(count, moves.options()));
    all.indices.index_copy_(0, places, part.indices);
    if (part.distances.defined()) all.distances.index_copy_(0, places, part.distances);
  }
  return all;
}

}  // namespace

Ranges find_ranges(const SearchRequest& given, RangeOrder order) {
  SearchRequest request = given;
  for (SearchSide* side : {&request.query, &request.corpus}) {
    if (!side->ptr.defined()) continue;
    SearchSide(side->names, side->rows, side->ptr.cpu()).safe_offsets(side->names.ptr);
  }
  const int64_t rows = std::max<int64_t>(request.corpus.rows.size(0), 1);
  const int64_t limit = std::min(given.k.expect_int(), rows);
  at::Tensor pending = at::arange(limit > 0 ? request.query.rows.size(0) : 0,
                                  request.query.rows.options().dtype(at::kLong));
  if (request.query.mask.defined() && limit > 0) {
    pending = pending.masked_select(request.query.mask);
  }
  std::vector<RangePart> parts;
  const bool collects = order == RangeOrder::ByDistance && limit == rows && pending.numel() > 0;
  if (collects && pending.is_cpu()) {
    const RowsWithin found = find_within_on_cpu(only_queries(request, pending));
    parts.push_back({pending, found.counts, found.distances, found.indices});
    pending = pending.masked_select(found.has_failed);
  } else if (collects) {
    // Little room first, so that many queries share a scan.
    for (const int64_t most_hits : {3072, 65536}) {
      if (pending.numel() > 0) pending = filter_parts(request, pending, most_hits, parts);
    }
  }
  for (int64_t k = kFirstK; pending.numel() > 0; k *= kGrowth) {
    // A limit that is only a little larger is not worth a round of its own.
    if (limit <= 4 * k) k = limit;
    request.k = k;
    Tensors unsettled;
    for (const at::Tensor& queries : pending.split(ceil_div(kMaxPaddedEntries, k))) {
      unsettled.push_back(search_part(request, queries, order, k == limit, parts));
    }
    pending = at::cat(unsettled);
  }
  return join_parts(std::move(parts), request.query.rows);
}

}  // namespace torch_knn
