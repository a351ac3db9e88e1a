"""Approximate graphs. Their distances are true and differentiable."""

import torch
from torch import Tensor

from torch_knn.neighbors import Neighbors


def forest_graph(
    x: Tensor,
    k: int,
    metric: str = "euclidean",
    n_trees: int | None = None,
    leaf_size: int = 64,
    seed: int = 0,
) -> Neighbors:
    """Each row's k nearest among the rows that share a leaf with it, in random-projection trees.

    Args:
        x: `[..., n, d]`, finite.
        k: A row with fewer leaf mates gets padding.
        metric: `euclidean`, `sqeuclidean`, `cosine` or `correlation`.
        n_trees: By default 16.
        leaf_size: The most rows in a leaf. Each has about half as many, or more.
    """
    distances, indices = torch.ops.torch_knn.forest_graph(x, k, metric, n_trees, leaf_size, seed)
    return Neighbors(distances, indices)


def nn_descent(
    x: Tensor,
    k: int,
    metric: str = "euclidean",
    init: Tensor | None = None,
    n_trees: int | None = None,
    max_iter: int | None = None,
    tolerance: float = 1e-3,
    seed: int = 0,
) -> Neighbors:
    """Improves a forest's graph through neighbours' neighbours. With n > k, it has no padding.

    Args:
        x: `[..., n, d]`, finite.
        metric: As for `forest_graph`.
        init: Indices `[..., n, j]` to start from. Padding, repeats and self are passed over.
        n_trees: By default 6, or none with `init`.
        max_iter: By default a little over 20.
        tolerance: It stops once no more than this share of the neighbours is new.
    """
    distances, indices = torch.ops.torch_knn.nn_descent(
        x, k, metric, init, n_trees, max_iter, tolerance, seed
    )
    return Neighbors(distances, indices)
