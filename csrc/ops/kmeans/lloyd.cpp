#include "ops/kmeans/lloyd.h"

#include "ops/exact/request.h"
#include "support/progress.h"

namespace torch_knn {
namespace {

using namespace kmeans_kernels;  // NOLINT(google-build-using-namespace)

// A moved centroid needs this many iterations to settle.
constexpr int64_t kSettlingIterations = 3;

template <class T>
class Lloyd {
 public:
  Lloyd(const at::Tensor& rows, const Clustering& clustering)
      : rows_(rows),
        clustering_(clustering),
        centroids_(
            draw_rows(rows, clustering.n_clusters, clustering.key).to(distance_options(rows))),
        count_(centroids_.numel() / rows.size(-1)),
        errors_(rows, centroids_.numel()) {}

  const at::Tensor& centroids() const { return centroids_; }

  void iterate(int64_t iteration) {
    const Grouping grouping(assign(), count_);
    const Clusters<T> clusters = move_to_means<T>(rows_, grouping, centroids_, errors_.data());
    if (clustering_.n_clusters > 1) reseed(clusters, iteration);
  }

 private:
  // Each row's cluster, counted through the batch.
  at::Tensor assign() const {
    at::Tensor labels =
        std::get<1>(search_rows(rows_, centroids_, 1, clustering_.metric, /*is_rough=*/true));
    if (count_ == clustering_.n_clusters) return labels;
    const at::Tensor firsts = at::arange(0, count_, clustering_.n_clusters, labels.options());
    return labels.view({firsts.numel(), -1}) + firsts.unsqueeze(1);
  }

  void reseed(const Clusters<T>& clusters, int64_t iteration) {
    const int64_t per_item = clustering_.n_clusters;
    const int64_t width = rows_.size(-1);
    const bool only_empty = iteration + kSettlingIterations >= clustering_.n_iter;
    const auto others =
        SearchRequest::of_graph({SearchSide::kGraph, centroids_}, 1, {Metric::SqEuclidean, 0});
    const auto [gaps, nearest] =
        clustering_.evens_sizes || only_empty ? SearchResult() : search_on_device(others);
    const at::Tensor worths =
        at::empty({2, count_ / per_item, per_item}, rows_.options().dtype(at::kDouble));
    auto* loads = worths.mutable_data_ptr<double>();
    parallel_for(
        rows_, count_, width,
        Appraise<T>{clusters.members, width, per_item, errors_.data(), data_or_null<T>(gaps),
                    data_or_null<int64_t>(nearest), loads, loads + count_});
    const at::Tensor totals = sum_each_item(worths[0], count_ / per_item);
    const at::Tensor order = worths.argsort(/*stable=*/true, 2, /*descending=*/false);
    const auto* heaviest = order.const_data_ptr<int64_t>();
    parallel_for(rows_, count_, width,
                 Reseed<T>{clusters, per_item, loads, loads + count_,
                           totals.const_data_ptr<double>(), heaviest, heaviest + count_, only_empty,
                           derive_key(~clustering_.key, iteration)});
  }

  const at::Tensor& rows_;
  Clustering clustering_;
  at::Tensor centroids_;
  int64_t count_;
  Buffer<double> errors_;
};

}  // namespace

at::Tensor train_centroids(const at::Tensor& rows, const Clustering& clustering) {
  at::Tensor centroids;
  visit_dtype(rows, [&]<class T>(T) {
    Lloyd<T> lloyd(rows, clustering);
    Progress progress("k-means", clustering.n_iter);
    const DevicePace pace(rows, rows.numel() * clustering.n_clusters / 64);
    for (int64_t iteration = 0; iteration < clustering.n_iter; ++iteration) {
      lloyd.iterate(iteration);
      if (pace.has_caught_up(iteration + 1)) progress.update(iteration + 1);
    }
    progress.finish();
    centroids = lloyd.centroids();
  });
  return centroids;
}

at::Tensor sum_each_item(at::Tensor values, int64_t items) {
  constexpr int64_t kRun = 64;
  values = values.to(at::kDouble);
  while (values.numel() > items) {
    const int64_t length = values.numel() / items;
    const at::Tensor sums = at::empty({items * ceil_div(length, kRun)}, values.options());
    parallel_for(
        values, sums.numel(), kRun,
        SumRuns{values.const_data_ptr<double>(), length, kRun, sums.mutable_data_ptr<double>()});
    values = sums;
  }
  return values;
}

at::Tensor unit_rows(const at::Tensor& rows) { return rows * inverse_norms_of(rows).unsqueeze(-1); }

}  // namespace torch_knn
