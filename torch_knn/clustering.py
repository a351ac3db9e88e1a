"""k-means."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_knn._tracing import register_result


class KMeans(NamedTuple):
    """The result of :func:`~torch_knn.kmeans`.

    Attributes:
        centroids: The centre of each cluster, `[..., n_clusters, d]`. Under `"cosine"` a centroid
            has unit length, or is zero if its rows cancel.
        labels: The cluster of each row, `[..., n]` in int64. It is exactly the nearest centroid.
        inertia: The sum of the squared distances from the rows to their centroids, `[...]`. Under
            `"cosine"` it is the sum of the cosine distances.
    """

    centroids: Tensor
    labels: Tensor
    inertia: Tensor


register_result(KMeans, "KMeans")


def kmeans(
    x: Tensor, n_clusters: int, n_iter: int = 20, metric: str = "euclidean", seed: int = 0
) -> KMeans:
    """Clusters the rows of `x` by k-means.

    During training, the centroids of empty or barely useful clusters move to where the error is
    large. No part of the result has a gradient.

    Args:
        x: The rows, `[..., n, d]`, which must be finite. Each batch item is clustered on its own,
            from the same seed.
        n_clusters: The number of clusters, from 1 to n.
        n_iter: The number of iterations. All of them are run.
        metric: `"euclidean"`, `"sqeuclidean"` or `"cosine"`. The first two give the same result.
        seed: The random seed. One seed gives one result on one device.

    Returns:
        A :class:`~torch_knn.KMeans` tuple of `centroids`, `labels` and `inertia`.
    """
    centroids, labels, inertia = torch.ops.torch_knn.kmeans(x, n_clusters, n_iter, metric, seed)
    return KMeans(centroids, labels, inertia)
