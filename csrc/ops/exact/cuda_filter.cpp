// The rounds of the filter, in order. Each hands the next the queries that it could not serve.

#include "ops/exact/cuda_round.h"
#include "ops/exact/cuda_skipping.h"
#include "support/batch_layout.h"
#include "support/diagnostics.h"

namespace torch_knn {
namespace {

// On the device, and zero at the start.
struct RoundCounters {
  int64_t after_int8[2];
  int64_t after_fp16[2];
  int64_t pilot_failures;
  int64_t skipped;
  RefineCounters refinement;
};

cuda::Packing packing_for(Metric metric) {
  if (!metric.is_binary()) return cuda::Packing::Fp16;
  return metric == Metric::Hamming ? cuda::Packing::Hamming : cuda::Packing::Jaccard;
}

int64_t read_counter(const int64_t* counter) {
  return view_of(counter, {}, at::kLong).item<int64_t>();
}

}  // namespace

template <class T>
FilterRecord run_filter(const Search<T>& search, const cuda::Scope& scope,
                        const tuning::FilterRounds& rounds, cuda::Device device) {
  using namespace cuda;  // NOLINT(google-build-using-namespace)
  const int64_t n = search.items.output.total_size();
  const Fallback fallback(search, sizeof(RoundCounters) / sizeof(int64_t));
  auto* counts = reinterpret_cast<RoundCounters*>(fallback.spare_counters);
  Counters to_clear = fallback.counters;
  FilterWork<T> work = {search, fallback.list, {}, {}, scope, {}, {}};
  Scratch scratch;
  FilterRecord record;

  ClusteredOrders orders;
  if constexpr (std::is_same_v<T, float>) {
    if (rounds.skips_tiles) {
      orders = order_by_cluster(search);
      work.scope.query_list = data_or_null<int64_t>(orders.query);
      work.scope.row_list = data_or_null<int64_t>(orders.corpus);
      work.scope.keeps_order = work.scope.skips_tiles = true;
    }
  }

  if (rounds.starts_in_int8) {
    FilterWork<T> first = work;
    first.retry.rows = {counts->after_int8, scratch.take<int64_t>(n)};
    first.pilot.failures = reinterpret_cast<int*>(&counts->pilot_failures);
    FilterRound<T> round(
        first,
        {Packing::Int8, rounds.uses_wgmma, /*has_two_phases=*/true, /*reports_progress=*/true},
        device);
    round.run(std::exchange(to_clear, {}));
    work.scope.queries.ptr = counts->after_int8;
    work.scope.query_list = first.retry.rows.rows;
    record.gave_up_int8 =
        is_recording_searches() && read_counter(&counts->pilot_failures) > round.work().pilot.most;
  }

  {
    // Groups' balls may overlap, and each ends in a tile that is not full.
    const int64_t spare_tiles =
        rounds.refines ? int64_t{2} * kWarp + scope.rows.block_count(kTileRows) / 8 : 0;
    if (rounds.refines) {
      work.retry = {{counts->after_fp16, scratch.take<int64_t>(n)}, scratch.take<Reach>(n)};
    }
    FilterRound<T> round(
        work,
        {packing_for(search.metric), rounds.uses_wgmma, rounds.has_two_phases,
         !rounds.starts_in_int8, is_recording_searches() ? &counts->skipped : nullptr, spare_tiles},
        device);
    rounds.is_rough ? round.run_roughly(to_clear) : round.run(to_clear);
    if (rounds.refines) run_refinement(round, spare_tiles, &counts->refinement, device);
  }
  run_direct(search, fallback.list, device);

  if (!is_recording_searches()) return record;
  record.redone_queries = fallback.read_size();
  record.skipped_share =
      static_cast<double>(read_counter(&counts->skipped)) /
      static_cast<double>(scope.block_count() * scope.rows.block_count(kTileRows));
  return record;
}

TORCH_KNN_INSTANTIATE(run_filter);

}  // namespace torch_knn
