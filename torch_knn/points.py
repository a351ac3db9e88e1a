"""Typed, scriptable wrappers of the operators for point clouds and graph libraries."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_knn._tracing import register_result


class Ranges(NamedTuple):
    """Query i has the entries from `offsets[i]` to `offsets[i + 1]`, by distance and then index.

    A query that holds NaN or infinity has one entry, with index -1 and a NaN distance.
    """

    offsets: Tensor
    distances: Tensor
    indices: Tensor


class NeighborList(NamedTuple):
    """Pairs of atoms, by ascending `i`. `vectors` is `x[j] - x[i] + shifts @ cell`.

    `count` is the number of pairs that exist. Padding has `i` and `j` of -1 and zero vectors.
    """

    i: Tensor
    j: Tensor
    shifts: Tensor
    vectors: Tensor
    count: Tensor  # type: ignore[assignment]


register_result(Ranges, "Ranges")
register_result(NeighborList, "NeighborList")


def range_search(
    query: Tensor,
    corpus: Tensor,
    r: float,
    metric: str = "euclidean",
    p: float = 2.0,
    query_ptr: Tensor | None = None,
    corpus_ptr: Tensor | None = None,
    query_mask: Tensor | None = None,
    corpus_mask: Tensor | None = None,
) -> Ranges:
    """All rows of `corpus` `[m, d]` at a distance of at most `r` from each of `query` `[n, d]`.

    `metric`, `p`, the offsets and the masks are those of `knn`. The distances are differentiable.
    The size of the result depends on the data, so on a GPU this waits for the device.
    """
    offsets, distances, indices = torch.ops.torch_knn.range_search(
        query, corpus, r, metric, p, query_ptr, corpus_ptr, query_mask, corpus_mask
    )
    return Ranges(offsets, distances, indices)


def neighbor_list(
    x: Tensor,
    r: float,
    ptr: Tensor | None = None,
    cell: Tensor | None = None,
    pbc: Tensor | None = None,
    k: int | None = None,
    half: bool = False,
    capacity: int | None = None,
) -> NeighborList:
    """All pairs of atoms `x` `[n, d]` that are closer than `r`, with their periodic images.

    `d` is at most 3, and `ptr` `[B + 1]` holds the offsets of several systems. `cell` is `[d, d]`
    or `[B, d, d]`, with a lattice vector in each row. `pbc` is `[d]` or `[B, d]`, and says which of
    those repeat: by default all. Positions need not lie inside the cell.

    `k` keeps only each atom's nearest. `half` keeps one direction of each pair. With `capacity`
    the list is padded to that length and does not wait for the device. If more pairs exist, all
    vectors are NaN.

    The vectors are differentiable in `x` and `cell`, to any order.
    """
    i, j, shifts, vectors, count = torch.ops.torch_knn.neighbor_list(
        x, r, ptr, cell, pbc, k, half, capacity
    )
    return NeighborList(i, j, shifts, vectors, count)


def farthest_points(
    x: Tensor,
    n_samples: int,
    ptr: Tensor | None = None,
    mask: Tensor | None = None,
    seed: int | None = None,
    random_start: bool = True,
) -> Tensor:
    """Indices of rows of `x` `[..., n, d]`, each the farthest from those before it.

    The result is `[..., n_samples]`, or with `ptr` `[items, n_samples]` of rows of the whole. It is
    padded with -1 where rows run out. The first is random; without a seed, each call draws one.
    Without `random_start`, it is the first row that takes part.
    """
    indices: Tensor = torch.ops.torch_knn.farthest_points(
        x, n_samples, ptr, mask, seed, random_start
    )
    return indices


def to_edge_index(indices: Tensor, corpus_size: int | None = None) -> Tensor:
    """Edges `[2, E]` from each neighbour in `indices` `[..., n, k]` to its query, without padding.

    Each batch item is offset by n queries and `corpus_size` neighbours, by default n too.
    """
    edges: Tensor = torch.ops.torch_knn.to_edge_index(indices, corpus_size)
    return edges


def batch_to_ptr(batch: Tensor, batch_size: int | None = None) -> Tensor:
    """The offsets `[batch_size + 1]` of a sorted vector of item numbers."""
    ptr: Tensor = torch.ops.torch_knn.batch_to_ptr(batch, batch_size)
    return ptr
