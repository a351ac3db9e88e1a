"""Neighbour lists from what stands in for a search: distance matrices, and given lists."""

import math

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torch_knn._inputs import ArrayLike
from torch_knn.neighbors import Neighbors, select_k


def nearest_columns(matrix: Tensor, k: int, column_mask: Tensor | None = None) -> Neighbors:
    """Each row's k least entries, in the order of a search."""
    if column_mask is not None:
        matrix = matrix.masked_fill(~column_mask, math.inf)
    distances, indices = select_k(matrix, k)
    return Neighbors(distances, indices.masked_fill(~distances.isfinite(), -1))


def within_reach(found: Neighbors, reach: float) -> Neighbors:
    """Neighbours at `reach` or beyond then count for nothing in `transform`, unless all are."""
    return Neighbors(found.distances.clamp_max(reach), found.indices)


def nearest_entries(matrix: "Tensor | sparse.csr_matrix", k: int, column_mask: Tensor) -> Neighbors:
    """`nearest_columns` in bounded memory, and for sparse matrices too, on the mask's device."""
    if isinstance(matrix, Tensor):
        chunks = matrix.split(max(1, 2**25 // matrix.shape[1]))
        parts = [nearest_columns(chunk, k, column_mask) for chunk in chunks]
        return Neighbors(*(torch.cat(columns) for columns in zip(*parts, strict=True)))
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    order = np.lexsort((entries.col, entries.data, entries.row))
    order = order[column_mask.cpu().numpy()[entries.col[order]]]
    rows = entries.row[order]
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    order, places = order[ranks < k], (rows[ranks < k], ranks[ranks < k])
    distances = np.full((matrix.shape[0], k), np.inf, np.float32)
    indices = np.full(distances.shape, -1)
    distances[places], indices[places] = entries.data[order], entries.col[order]
    return Neighbors(*(torch.from_numpy(a).to(column_mask.device) for a in (distances, indices)))


def without_self(found: Neighbors, own_rows: Tensor, k: int) -> Neighbors:
    """The k nearest that are not the rows themselves. `found` need not be in order."""
    is_absent = (found.indices == own_rows[:, None]) | (found.indices < 0)
    distances, places = nearest_columns(found.distances.masked_fill(is_absent, math.inf), k)
    indices = found.indices.gather(1, places.clamp_min(0))
    return Neighbors(distances, indices.masked_fill(places < 0, -1))


def read_given_lists(given: ArrayLike, n: int, device: torch.device) -> Neighbors | None:
    """`precomputed_knn`: a `Neighbors`, or umap-learn's (indices, distances[, index])."""
    if given is None:
        return None
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise ValueError(
            "precomputed_knn must be (indices, distances) or a search's Neighbors, got "
            f"{type(given).__name__}"
        )
    pair = (given.indices, given.distances) if isinstance(given, Neighbors) else given[:2]
    if all(part is None for part in pair):
        return None
    try:
        indices, distances = (
            (part if isinstance(part, Tensor) else torch.from_numpy(np.array(part))).to(device)
            for part in pair
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"precomputed_knn must hold two arrays of numbers: {error}") from None
    if indices.is_floating_point():
        raise ValueError(f"precomputed_knn must start with integer indices, got {indices.dtype}")
    if (
        indices.dim() != 2
        or indices.shape != distances.shape
        or len(indices) != n
        or not indices.numel()
    ):
        raise ValueError(
            f"precomputed_knn must hold two arrays of shape [{n}, neighbours], got "
            f"{list(indices.shape)} and {list(distances.shape)}"
        )
    indices, distances = indices.long(), distances.detach().float()
    for is_bad, wanted in (
        ((indices < -1) | (indices >= n), f"indices that are -1 or below {n}"),
        ((indices >= 0) & ~(distances >= 0), "distances that are neither negative nor NaN"),
    ):
        if is_bad.any():
            row = int(is_bad.any(1).byte().argmax())
            raise ValueError(f"precomputed_knn must hold {wanted}, got others in row {row}")
    return Neighbors(distances, indices)
