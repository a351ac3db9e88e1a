#pragma once

// The steps of k-means that need no search, so that the exact search can use them too.

#include "kernels/common/kmeans/steps.h"
#include "support/batch_layout.h"
#include "support/grouping.h"
#include "support/parallel_for.h"

namespace torch_knn {

// `count` distinct rows of [..., n, d], spread through them.
inline at::Tensor draw_rows(const at::Tensor& rows, int64_t count, uint64_t key) {
  const at::Tensor drawn = at::empty({count}, rows.options().dtype(at::kLong));
  parallel_for(
      rows, count, 16,
      kmeans_kernels::DrawRows{rows.size(-2), count, key, drawn.mutable_data_ptr<int64_t>()});
  return rows.index_select(-2, drawn).contiguous();
}

// The update step. `errors` has room for one value for each of the centroids'.
template <class T>
kmeans_kernels::Clusters<T> move_to_means(const at::Tensor& rows, const Grouping& members,
                                          const at::Tensor& centroids, double* errors) {
  using namespace kmeans_kernels;  // NOLINT(google-build-using-namespace)
  const Clusters<T> clusters = {typed_rows<T>(rows), members.order.const_data_ptr<int64_t>(),
                                members.partition(), centroids.mutable_data_ptr<T>()};
  const int64_t sums = clusters.members.block_count(kBlockRows) * rows.size(-1);
  const Buffer<Moments> moments(rows, sums);
  parallel_for(rows, sums, 2 * kBlockRows, SumBlocks<T>{clusters, moments.data()});
  parallel_for(rows, centroids.numel(), 8 + sums / centroids.numel(),
               MoveToMeans<T>{clusters, moments.data(), errors});
  return clusters;
}

}  // namespace torch_knn
