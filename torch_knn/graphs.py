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
    """Builds an approximate k-nearest-neighbour graph with random-projection trees.

    Each row's neighbours are the nearest among the rows that share a leaf with it in any tree. They
    are chosen in float32, after centring the rows. Their distances are the true ones, and are
    differentiable in `x`.

    Args:
        x: The rows, `[..., n, d]`, which must be finite. Batch items are processed one at a time.
        k: The number of neighbours for each row. A row that shares its leaves with fewer than k
            others gets padding.
        metric: `"euclidean"`, `"sqeuclidean"`, `"cosine"` or `"correlation"`.
        n_trees: The number of trees, by default 16. More trees find more of the true neighbours.
        leaf_size: The greatest number of rows in a leaf. Each leaf holds about half as many, or
            more.
        seed: The seed from which the trees are drawn.

    Returns:
        A :class:`~torch_knn.Neighbors` tuple of distances and indices, both `[..., n, k]`.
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
    """Builds an approximate k-nearest-neighbour graph by NN-descent.

    It starts from the graph of :func:`~torch_knn.forest_graph`, from `init`, or from both. Each
    iteration then looks for nearer rows among the neighbours of each row's neighbours. For a higher
    recall, ask for a larger k and drop the last columns.

    Neighbours are chosen in float32, after centring the rows. Their distances are the true ones,
    and are differentiable in `x`.

    Args:
        x: The rows, `[..., n, d]`, which must be finite. Batch items are processed one at a time.
        k: The number of neighbours for each row.
        metric: `"euclidean"`, `"sqeuclidean"`, `"cosine"` or `"correlation"`.
        init: The indices of a graph to start from, `[..., n, j]` for any j, such as the graph of
            the same rows before they moved. Padding, repeats and a row's own index are ignored.
        n_trees: The number of random-projection trees to start from. By default there are 6, or
            none if `init` is given.
        max_iter: The greatest number of iterations, by default a little over 20.
        tolerance: The descent stops once no more than this share of the neighbours is new in an
            iteration.
        seed: The random seed.

    Returns:
        A :class:`~torch_knn.Neighbors` tuple of distances and indices, both `[..., n, k]`. If n is
        greater than k, there is no padding.
    """
    distances, indices = torch.ops.torch_knn.nn_descent(
        x, k, metric, init, n_trees, max_iter, tolerance, seed
    )
    return Neighbors(distances, indices)
