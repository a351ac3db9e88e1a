"""Typed, scriptable wrappers of the exact operators."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_knn._tracing import register_result


class Neighbors(NamedTuple):
    """Both are `[..., n, k]`. A missing neighbour has index -1 and an infinite distance.

    A query that holds NaN or infinity has index -1 and NaN distances.
    """

    distances: Tensor
    indices: Tensor


register_result(Neighbors, "Neighbors")


def knn(
    query: Tensor,
    corpus: Tensor,
    k: int,
    metric: str = "euclidean",
    p: float = 2.0,
    query_ptr: Tensor | None = None,
    corpus_ptr: Tensor | None = None,
    query_mask: Tensor | None = None,
    corpus_mask: Tensor | None = None,
    query_group: Tensor | None = None,
    corpus_group: Tensor | None = None,
    same_group: bool = False,
    largest: bool = False,
) -> Neighbors:
    """Finds each query's k nearest corpus rows, exactly, ordered by (distance, index).

    Distances are differentiable in both inputs.

    Args:
        query: `[..., n, d]`.
        corpus: `[..., m, d]`. Batch dimensions broadcast; indices count within an item.
        k: May exceed m, which gives padding.
        metric: `euclidean`, `sqeuclidean`, `manhattan`, `chebyshev`, `minkowski`, `cosine`,
            `correlation`, `inner_product` (negated), or on bool rows `hamming` or `jaccard`.
        p: The exponent of `minkowski`.
        query_ptr: With `corpus_ptr`, offsets that cut 2-D inputs into the items of a ragged
            batch. Indices are then rows of the whole corpus.
        query_mask: Like `corpus_mask`, one bool a row; only true rows take part.
        query_group: With `corpus_group`, one integer a row. Pairs in the same group are
            skipped. A negative group equals none.
        same_group: Keep only the pairs in the same group instead.
        largest: Find the farthest rows, in descending order.
    """
    distances, indices = torch.ops.torch_knn.knn(
        query,
        corpus,
        k,
        metric,
        p,
        query_ptr,
        corpus_ptr,
        query_mask,
        corpus_mask,
        query_group,
        corpus_group,
        same_group,
        largest,
    )
    return Neighbors(distances, indices)


def knn_graph(
    x: Tensor,
    k: int,
    metric: str = "euclidean",
    p: float = 2.0,
    ptr: Tensor | None = None,
    mask: Tensor | None = None,
    group: Tensor | None = None,
    same_group: bool = False,
    include_self: bool = False,
    method: str = "exact",
    seed: int = 0,
) -> Neighbors:
    """Finds each row's k nearest other rows of `x`. Arguments are as for `knn`.

    Args:
        include_self: Lets a row be its own neighbour. Its duplicates always are.
        method: `exact`; `ivf` or `nndescent` for an approximate graph of finite rows, under
            `euclidean`, `sqeuclidean`, `cosine` or `correlation`; or `auto` for the quickest of
            the three that reaches a recall of 0.98 on a sample.
        seed: For a method that draws random numbers; `exact` draws none.
    """
    distances, indices = torch.ops.torch_knn.knn_graph(
        x, k, metric, p, ptr, mask, group, same_group, include_self, method, seed
    )
    return Neighbors(distances, indices)


def radius(
    query: Tensor,
    corpus: Tensor,
    r: float,
    k: int,
    metric: str = "euclidean",
    p: float = 2.0,
    query_ptr: Tensor | None = None,
    corpus_ptr: Tensor | None = None,
    query_mask: Tensor | None = None,
    corpus_mask: Tensor | None = None,
) -> Neighbors:
    """`knn`, with padding in place of the neighbours that are farther than `r`."""
    distances, indices = torch.ops.torch_knn.radius(
        query, corpus, r, k, metric, p, query_ptr, corpus_ptr, query_mask, corpus_mask
    )
    return Neighbors(distances, indices)


def radius_graph(
    x: Tensor,
    r: float,
    k: int,
    metric: str = "euclidean",
    p: float = 2.0,
    ptr: Tensor | None = None,
    mask: Tensor | None = None,
    include_self: bool = False,
) -> Neighbors:
    """`knn_graph`, with padding in place of the neighbours that are farther than `r`."""
    distances, indices = torch.ops.torch_knn.radius_graph(
        x, r, k, metric, p, ptr, mask, include_self
    )
    return Neighbors(distances, indices)


def pairwise_distance(
    x: Tensor, y: Tensor | None = None, metric: str = "euclidean", p: float = 2.0
) -> Tensor:
    """All distances `[..., n, m]` between the rows of `x` and those of `y`, or of `x` itself."""
    distances: Tensor = torch.ops.torch_knn.pairwise_distance(x, y, metric, p)
    return distances


def select_k(
    values: Tensor,
    k: int,
    largest: bool = False,
    exclude_diagonal: bool = False,
    lengths: Tensor | None = None,
) -> Neighbors:
    """The k least of each row of `values` `[..., m]`, ordered by (value, column). NaN is skipped.

    Args:
        exclude_diagonal: Skips entry (i, i) of the last two dimensions.
        lengths: `[...]`. Only so many of each row's first columns count.
    """
    chosen, indices = torch.ops.torch_knn.select_k(values, k, largest, exclude_diagonal, lengths)
    return Neighbors(chosen, indices)


def merge_neighbors(
    distances: list[Tensor], indices: list[Tensor], k: int, largest: bool = False
) -> Neighbors:
    """The first k of several searches of disjoint parts of a corpus. Indices count in the whole."""
    chosen, rows = torch.ops.torch_knn.merge_neighbors(distances, indices, k, largest)
    return Neighbors(chosen, rows)


def neighbor_distance(
    query: Tensor, corpus: Tensor, indices: Tensor, metric: str = "euclidean", p: float = 2.0
) -> Tensor:
    """The differentiable distance from each query to the corpus rows in `indices` `[..., n, k]`.

    It has the same bits as a search gives for the pair, and is +inf at padding. A query that
    is not finite gets NaN, at padding too.
    """
    distances: Tensor = torch.ops.torch_knn.neighbor_distance(query, corpus, indices, metric, p)
    return distances


def neighbor_weights(distances: Tensor, temperature: Tensor) -> Tensor:
    """`softmax(-distances / temperature)` over each row; 0 at padding, and NaN is passed on."""
    weights: Tensor = torch.ops.torch_knn.neighbor_weights(distances, temperature)
    return weights


def gather_neighbors(values: Tensor, indices: Tensor, fill_value: bool | int | float = 0) -> Tensor:
    """The neighbours' values: `[..., m, c]` gives `[..., n, k, c]`, and `[m]` gives `[..., n, k]`.

    Padding gets `fill_value`. The dtype is kept.
    """
    # TorchScript must know which kind of number it passes on.
    if isinstance(fill_value, bool):
        gathered: Tensor = torch.ops.torch_knn.gather_neighbors(values, indices, int(fill_value))
    elif isinstance(fill_value, float):
        gathered = torch.ops.torch_knn.gather_neighbors(values, indices, fill_value)
    else:
        gathered = torch.ops.torch_knn.gather_neighbors(values, indices, fill_value)
    return gathered
