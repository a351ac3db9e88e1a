#include <torch_knn/kmeans.h>

#include "ops/exact/request.h"
#include "ops/kmeans/lloyd.h"
#include "support/autograd_node.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

using Results = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

Metric parse_kmeans_metric(std::string_view name) {
  const Metric metric = parse_metric(name, 2);
  TORCH_CHECK(name != "minkowski" && metric.is_product() && metric != Metric::InnerProduct,
              "metric must be euclidean, sqeuclidean or cosine for k-means, got '", name, "'");
  return {metric == Metric::Cosine ? Metric::Cosine : Metric::SqEuclidean, 0};
}

Results kmeans_host(bool is_meta, const at::Tensor& x, c10::SymInt n_clusters, int64_t n_iter,
                    std::string_view metric_name, c10::SymInt seed) {
  const Metric metric = parse_kmeans_metric(metric_name);
  check_count("n_iter", n_iter, 0, kMaxIterations);
  const c10::SymDimVector batch = check_rows({"x", x}, {"x", x});
  TORCH_SYM_CHECK(x.sym_size(-1).sym_ge(1), "x must have at least 1 column, got shape ",
                  x.sym_sizes());
  TORCH_SYM_CHECK(n_clusters.sym_ge(1).sym_and(n_clusters.sym_le(x.sym_size(-2))),
                  "n_clusters must be at least 1 and at most the rows of x (", x.sym_size(-2),
                  "), got ", n_clusters);
  const auto empty = [&](c10::SymIntArrayRef trailing, at::ScalarType dtype) {
    c10::SymDimVector shape = batch;
    shape.append(trailing.begin(), trailing.end());
    return at::empty_symint(shape, x.options().dtype(dtype));
  };
  const at::ScalarType dtype = working_dtype({"x", x}, {"x", x});
  const at::Tensor inertia = empty({}, dtype);
  if (is_meta || x.numel() == 0) {
    return {empty({n_clusters, x.sym_size(-1)}, dtype), empty({x.sym_size(-2)}, at::kLong),
            inertia};
  }
  const at::Tensor rows = readable(x, dtype).contiguous();
  check_finite({"x", rows});

  const auto as_compared = [&](const at::Tensor& given) {
    return metric == Metric::Cosine ? unit_rows(given) : given;
  };
  const at::Tensor centroids =
      as_compared(train_centroids(as_compared(rows), {n_clusters.expect_int(), n_iter, metric,
                                                      static_cast<uint64_t>(seed.expect_int()),
                                                      /*evens_sizes=*/false}));
  const auto [distances, labels] = search_rows(rows, centroids, 1, metric);
  inertia.copy_(sum_each_item(distances, inertia.numel()).view(inertia.sizes()));
  return {centroids, labels.squeeze(-1), inertia};
}

}  // namespace

KMeans kmeans(const at::Tensor& x, c10::SymInt n_clusters, int64_t n_iter, std::string_view metric,
              c10::SymInt seed) {
  return std::make_from_tuple<KMeans>(
      call_operator<"kmeans", Results>(x, n_clusters, n_iter, metric, seed));
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_operator<&kmeans_host>(
      library,
      "kmeans(Tensor x, SymInt n_clusters, int n_iter=20, str metric='euclidean', SymInt seed=0) "
      "-> (Tensor, Tensor, Tensor)");
}

}  // namespace torch_knn
