"""Typed, scriptable wrappers of the operators for point clouds and graph libraries."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_knn._tracing import register_result


class Ranges(NamedTuple):
    """The result of :func:`~torch_knn.range_search`: all queries' neighbours, in one list.

    Query i has the entries from `offsets[i]` up to `offsets[i + 1]`. They are sorted by distance,
    and ties go to the lower index. A masked query has no entries. Any other query that holds NaN or
    infinity has one entry, with index -1 and a NaN distance.

    Attributes:
        offsets: Where each query's entries start, and where the last query's end, `[n + 1]`.
        distances: The distance of each of the E entries, `[E]`.
        indices: The corpus row of each entry, `[E]`.
    """

    offsets: Tensor
    distances: Tensor
    indices: Tensor


class NeighborList(NamedTuple):
    """The result of :func:`~torch_knn.neighbor_list`: E pairs of atoms.

    The pairs are in ascending order of `i`. The pairs of one atom are not sorted, but their order
    is the same in every run. With a `capacity`, E is that capacity, and padding follows the pairs.
    Padding has `i` and `j` of -1, and shifts and vectors of zero.

    Attributes:
        i: The first atom of each pair, as a row of `x`, `[E]`.
        j: The second atom of each pair, `[E]`.
        shifts: How many of each lattice vector to add to `x[j]`, as you gave it, to reach the
            periodic image that is near `x[i]`. It is `[E, d]` in int32.
        vectors: The vector from the first atom to that image of the second, `[E, d]`, which is
            `x[j] - x[i] + shifts.to(cell.dtype) @ cell`. It is differentiable in `x` and `cell`, to
            any order.
        count: The number of pairs that exist, as a scalar tensor. If it exceeds `capacity`, the
            list is incomplete and all vectors are NaN, so call again with a capacity of at least
            `count`. On a GPU, a call with `capacity` cannot raise for bad values without waiting.
            It gives a count of -1 instead, with NaN vectors and with `i` and `j` of 0. Call without
            `capacity` to read the error.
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
    """Finds all corpus rows within a distance `r` of each query.

    The memory that it takes follows the number of rows found. That number depends on the data, so
    on a GPU the call waits for the device. If you know a cap on the number of neighbours,
    :func:`~torch_knn.radius` does not wait.

    Args:
        query: The rows whose neighbours are wanted, as a dense tensor `[n, d]`.
        corpus: The rows to search, as a dense tensor `[m, d]`.
        r: The greatest distance of a neighbour. A row at exactly `r` is included, and distances are
            compared with `r` in their own dtype. Under `"inner_product"`, distances are negated
            products, so `r=-0.95` finds products of at least 0.95.
        metric: The name of the distance, as in :func:`~torch_knn.knn`.
        p: The exponent of the `"minkowski"` metric.
        query_ptr: The offsets of a ragged batch of queries, as in :func:`~torch_knn.knn`.
        corpus_ptr: The offsets of the same batch in the corpus.
        query_mask: Which queries take part, as in :func:`~torch_knn.knn`.
        corpus_mask: Which corpus rows take part.

    Returns:
        A :class:`~torch_knn.Ranges` tuple of offsets, distances and indices. The distances are
        differentiable in `query` and `corpus`.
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
    """Finds all pairs of atoms that are closer than `r`, including periodic images.

    The conventions are those of ASE and vesin. Each pair appears in both directions. An atom is not
    its own neighbour, but its images can be. Pairs are chosen and their vectors are computed in
    float64, so float32 atoms far from the cell lose no digits.

    Args:
        x: The positions of the atoms, `[n, d]`, with d from 1 to 3. They need not lie inside the
            cell.
        r: The cutoff. A pair at exactly this distance is left out.
        ptr: Offsets `[B + 1]`, from 0 to n, that cut the atoms into B systems. The systems may
            differ in size, cell and periodic axes. :func:`~torch_knn.batch_to_ptr` makes offsets
            from PyTorch Geometric's `batch`. By default there is one system.
        cell: The unit cell `[d, d]`, or one for each system, `[B, d, d]`. Each row is a lattice
            vector. A cell may be skewed, and may be smaller than `r`. Without a cell, nothing is
            periodic.
        pbc: A bool tensor, `[d]` or `[B, d]`, that says which lattice vectors are periodic. By
            default all are. The other lattice vectors are not read, so they may be zero.
        k: If given, keeps only the k nearest neighbours of each atom. Ties go to the lower index,
            and then to the lower shift. All atoms within `r` are still read, so choose a tight `r`.
        half: If true, keeps one direction of each pair. That is the direction with i < j, or for an
            atom's own image the one whose first non-zero shift is positive. With `k`, a pair with i
            > j also stays if j is among the nearest of i, while i is not among the nearest of j.
        capacity: If given, the list is padded to this length, and on a GPU the call does not wait
            for the device. CUDA graphs and `vmap` need that. If more pairs exist, all vectors are
            NaN, and `count` says how many pairs there are.

    Returns:
        A :class:`~torch_knn.NeighborList` tuple of `i`, `j`, `shifts`, `vectors` and `count`.

    Raises:
        RuntimeError: If a cell is singular, or a position or a cell holds NaN or infinity. On a GPU
            with `capacity`, `count` is -1 instead.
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
    """Samples rows that are spread evenly over `x`, by farthest point sampling.

    Each sample after the first is the row that is farthest, in Euclidean distance, from the samples
    before it. No row is chosen twice.

    Args:
        x: The points, `[..., n, d]`. Each batch item is sampled on its own.
        n_samples: The number of samples from each batch item.
        ptr: Offsets `[B + 1]` that cut a 2-D `x` into a ragged batch of B items.
        mask: One bool for each row, `[..., n]`. Only rows whose entry is true take part.
        seed: The seed that picks the first sample. By default each call draws a seed from PyTorch's
            generator.
        random_start: If false, the first sample is the first row that takes part.

    Returns:
        The indices of the samples in the order that they were chosen, `[..., n_samples]`. With
        `ptr`, they are `[B, n_samples]` and count rows of the whole of `x`. An item that runs out
        of rows is padded with -1.
    """
    indices: Tensor = torch.ops.torch_knn.farthest_points(
        x, n_samples, ptr, mask, seed, random_start
    )
    return indices


def to_edge_index(indices: Tensor, corpus_size: int | None = None) -> Tensor:
    """Converts the indices from a search into an edge list, as PyTorch Geometric takes it.

    Padding is left out, so the number of edges depends on the data. On a GPU the call therefore
    waits for the device.

    Args:
        indices: The indices from a search, `[..., n, k]`.
        corpus_size: The number of corpus rows in each batch item. With batch dimensions it is n by
            default, and without them it is not needed. Batch items are joined into one graph, in
            which item b has its queries numbered from `b * n` and its neighbours from
            `b * corpus_size`.

    Returns:
        The edges, `[2, E]`, with the neighbours in row 0 and their queries in row 1.

    Raises:
        RuntimeError: If an index is neither -1 nor below `corpus_size`.
    """
    edges: Tensor = torch.ops.torch_knn.to_edge_index(indices, corpus_size)
    return edges


def batch_to_ptr(batch: Tensor, batch_size: int | None = None) -> Tensor:
    """Converts a vector of item numbers into the offsets of a ragged batch.

    On a GPU the call waits for the device.

    Args:
        batch: The batch item of each row, `[n]`, in ascending order, like PyTorch Geometric's
            `batch`.
        batch_size: The number of items, B. By default it is the largest item number plus 1.

    Returns:
        The offsets `[B + 1]`, for the `ptr` arguments of other functions. Item b has the rows from
        `ptr[b]` up to `ptr[b + 1]`.

    Raises:
        RuntimeError: If `batch` is not sorted, or holds a number outside 0 to B - 1.
    """
    ptr: Tensor = torch.ops.torch_knn.batch_to_ptr(batch, batch_size)
    return ptr
