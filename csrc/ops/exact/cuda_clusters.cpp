// Any order gives the same neighbours, so a few rough steps of k-means do, on unchecked rows.

#include <cmath>

#include "kernels/cuda/distance/pairs.h"
#include "ops/exact/cuda_skipping.h"
#include "ops/exact/request.h"
#include "support/lloyd_steps.h"

namespace torch_knn {
namespace {

constexpr int64_t kSampleRowsPerCluster = 64;
constexpr int kIterations = 4;
constexpr int64_t kClustersPerRegion = 16;

at::Tensor tensor_of(const TypedRows<float>& side) {
  return view_of(side.data, {side.rows, side.width},
                 kStoredDtypes.at(static_cast<size_t>(side.stored)));
}

// -1 for a row that is not finite.
at::Tensor assign(const at::Tensor& rows, const at::Tensor& centroids, Metric metric) {
  return std::get<1>(search_rows(rows, centroids, 1, metric, /*is_rough=*/true)).flatten();
}

// Near ones mostly follow one another, so that a tile across two clusters stays small.
at::Tensor find_centroids(const at::Tensor& rows, int64_t count, Metric metric) {
  const at::Tensor sample =
      draw_rows(rows, std::min(rows.size(0), kSampleRowsPerCluster * count), 0).to(at::kFloat);
  const at::Tensor centroids = draw_rows(sample, count, 0);
  const Buffer<double> errors(rows, centroids.numel());
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    move_to_means<float>(sample, Grouping(assign(sample, centroids, metric), count), centroids,
                         errors.data());
  }
  const at::Tensor regions =
      assign(centroids, draw_rows(centroids, ceil_div(count, kClustersPerRegion), 0), metric);
  return centroids.index_select(0, regions.argsort(/*stable=*/true, 0, false));
}

// Within a cluster, rows go outwards. Its few far rows then widen only its last tiles.
at::Tensor order_of(const TypedRows<float>& side, Labels labels, const at::Tensor& centroids,
                    Metric metric) {
  const at::Tensor rows = tensor_of(side);
  const at::Tensor clusters = assign(rows, centroids, metric);
  if (labels.mask) {
    clusters.masked_fill_(view_of(labels.mask, {side.rows}, at::kBool).logical_not(), -1);
  }
  const at::Tensor distances = at::empty({side.rows}, centroids.options());
  const BatchLayout layout = BatchLayout::dense(rows, centroids, {});
  cuda::launch_pair_distances(
      Pairs<float>{typed_rows<float>(rows), typed_rows<float>(centroids), layout.items(),
                   clusters.const_data_ptr<int64_t>(), 1, metric},
      distances.mutable_data_ptr<float>(), current_device());
  return distances.view(at::kInt)
      .add(clusters, int64_t{UINT32_MAX} + 1)
      .argsort(/*stable=*/true, 0, false);
}

}  // namespace

ClusteredOrders order_by_cluster(const Search<float>& search) {
  const int64_t rows = std::min(search.query.rows, search.corpus.rows);
  const at::Tensor centroids = find_centroids(
      tensor_of(search.corpus), std::llround(std::ceil(std::sqrt(rows) / 2)), search.metric);
  const at::Tensor of_corpus =
      order_of(search.corpus, search.corpus_labels, centroids, search.metric);
  return {search.is_self_search()
              ? of_corpus
              : order_of(search.query, search.query_labels, centroids, search.metric),
          of_corpus};
}

}  // namespace torch_knn
