"""Which training rows are copies of earlier ones.

In a search, a distance of 0 is proof. Among given distances it is not: two rows with missing values
may each be at 0 from a third, and far from one another.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torch_knn._sparse_rows import take_rows
from torch_knn.neighbors import Neighbors, knn_graph
from torch_knn.umap._metric import Metric

AreCopies = Callable[[Tensor, Tensor], Tensor]
"""Whether each of some rows equals the corresponding one of some others."""

# A matrix of distances that came from float32 products differs this much between copies.
_TOLERANCE = 1e-3
_CHUNK_VALUES = 2**24
# So many of a row's given distances all but identify it.
SIGNATURE_COLUMNS = 64


def _agree(first: Tensor, second: Tensor) -> Tensor:
    typical = first.nan_to_num(posinf=0).sort(1).values[:, (first.shape[1] - 1) // 2, None]
    allowed = _TOLERANCE * (first.minimum(second) + typical)
    return ((first == second) | ((first - second).abs() <= allowed)).all(1)


def _in_chunks(are_copies: AreCopies, values_per_pair: int) -> AreCopies:
    size = max(1, _CHUNK_VALUES // max(1, values_per_pair))
    return lambda rows, others: torch.cat(
        [are_copies(*pair) for pair in zip(rows.split(size), others.split(size), strict=True)]
    )


def by_matrix(distances: Tensor) -> AreCopies:
    """Copies are equally far from every row."""
    return _in_chunks(lambda i, j: _agree(distances[i], distances[j]), distances.shape[1])


def by_features(rows: Tensor, metric: Metric) -> AreCopies:
    """A user's function may put distinct rows at 0, so under one they must be equal."""
    if metric.function is not None:
        return _in_chunks(lambda i, j: (rows[i] == rows[j]).all(1), rows.shape[1])
    return _in_chunks(
        lambda i, j: metric.between(take_rows(rows, i), rows, j[:, None])[:, 0] == 0,
        1 + len(rows.values()) // len(rows) if rows.is_sparse else rows.shape[1],
    )


def by_lists(found: Neighbors) -> AreCopies:
    """Copies have the same neighbours at the same distances, but for each other and one tie."""

    def compare(rows: Tensor, others: Tensor) -> Tensor:
        is_shared = (found.indices[rows, :, None] == found.indices[others, None, :]).any(2)
        return _agree(found.distances[rows], found.distances[others]) & ((~is_shared).sum(1) <= 2)

    k = found.indices.shape[1]
    are_alike = _in_chunks(compare, k**2)
    # A list of nothing but zeros tells little, unless all the rows in it have that list too.
    is_telling = (found.distances != 0).any(1)
    if k > 0 and not is_telling.all():
        (blank,) = (~is_telling).nonzero(as_tuple=True)
        are_same = are_alike(blank.repeat_interleave(k), found.indices[blank].flatten())
        is_telling[blank] = are_same.view(-1, k).all(1)
    return lambda rows, others: are_alike(rows, others) & is_telling[rows]


def sampled_columns(matrix: Tensor, count: int) -> Tensor:
    """Infinity becomes -1, so that they can be searched."""
    sample = matrix[:, torch.arange(count, device=matrix.device) * matrix.shape[1] // count]
    return sample.masked_fill(sample.isinf(), -1)


def folded_columns(matrix: "sparse.csr_matrix", count: int) -> Tensor:
    """`count` sums over each row, to which every stored entry adds, a 0 too."""
    entries = matrix.sorted_indices().tocoo()
    terms = np.sqrt(2.0 + entries.col) * (
        1 + np.nan_to_num(entries.data.astype(np.float64), posinf=-2)
    )
    sums = np.zeros((matrix.shape[0], count))
    np.add.at(sums, (entries.row, entries.col % count), terms)
    return torch.from_numpy(sums).float()


def with_lookalikes(found: Neighbors, distances: Tensor) -> Neighbors:
    """Adds the row whose distances are most like each row's: other zeros may crowd a copy out."""
    if found.indices.shape[1] == 0 or not (found.distances[:, -1] == 0).any():
        return found
    sample = sampled_columns(distances, min(SIGNATURE_COLUMNS, len(distances)))
    likest = knn_graph(sample, 1, "chebyshev").indices
    return Neighbors(
        torch.cat([found.distances, distances.gather(1, likest)], 1),
        torch.cat([found.indices, likest], 1),
    )


def originals_of(found: Neighbors, are_copies: AreCopies | None) -> Tensor:
    """For each row, the first that it is a copy of, or itself. `are_copies` confirms each 0."""
    own = torch.arange(len(found.indices), device=found.indices.device)[:, None]
    is_copy = (found.distances == 0) & (found.indices < own)
    if are_copies is not None and is_copy.any():
        rows, columns = is_copy.nonzero(as_tuple=True)
        is_copy[rows, columns] = are_copies(rows, found.indices[rows, columns])
    originals = torch.cat([own, found.indices.where(is_copy, own)], 1).amin(1)
    while not torch.equal(further := originals[originals], originals):
        originals = further
    return originals
