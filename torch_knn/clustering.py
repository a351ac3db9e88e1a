"""k-means."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_knn._tracing import register_result


class KMeans(NamedTuple):
    centroids: Tensor
    """`[..., n_clusters, d]`; under cosine of unit length, or zero."""
    labels: Tensor
    """`[..., n]`: each row's nearest centroid, exactly."""
    inertia: Tensor
    """`[...]`: the sum of squared distances to those, or of cosine distances."""


register_result(KMeans, "KMeans")


def kmeans(
    x: Tensor, n_clusters: int, n_iter: int = 20, metric: str = "euclidean", seed: int = 0
) -> KMeans:
    """Clusters the rows of `x` `[..., n, d]`, each batch item on its own. Nothing has a gradient.

    Args:
        x: Finite, with at least `n_clusters` rows.
        n_clusters: Empty clusters, and those that are little use, move to where the error is.
        n_iter: Iterations, all of which are run.
        metric: `euclidean`, `sqeuclidean` (the same) or `cosine`.
        seed: One seed gives one result on one device.
    """
    centroids, labels, inertia = torch.ops.torch_knn.kmeans(x, n_clusters, n_iter, metric, seed)
    return KMeans(centroids, labels, inertia)
