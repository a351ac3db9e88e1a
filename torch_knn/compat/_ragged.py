"""torch_cluster's searches over offsets, which is how pyg-lib takes its batches. All script."""

import torch
from torch import Tensor

from torch_knn import neighbors, points
from torch_knn._tracing import is_tracing, scalar_as_tensor, unless


def as_rows(x: Tensor) -> Tensor:
    rows = x.detach().unsqueeze(1) if x.dim() == 1 else x.detach()
    if rows.dim() != 2:
        raise ValueError(f"Points must have shape [rows, columns] or [rows], got {list(x.shape)}")
    is_wide_integer = rows.dtype in (torch.int16, torch.int32, torch.int64)
    return rows.double() if is_wide_integer else rows


def _matched(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """A side without rows may have any width."""
    x, y = as_rows(x), as_rows(y)
    if x.size(1) == y.size(1):
        return x, y
    if x.size(0) == 0:
        return x.new_empty([0, y.size(1)]), y
    if y.size(0) == 0:
        return x, y.new_empty([0, x.size(1)])
    raise ValueError(f"x and y must have the same width, got {x.size(1)} and {y.size(1)}")


def edges_of(indices: Tensor, neighbor_first: bool) -> Tensor:
    edges = points.to_edge_index(indices)
    return edges if neighbor_first else edges.flip(0)


def metric_of(cosine: bool) -> str:
    return "cosine" if cosine else "euclidean"


def capped(k: int, corpus: Tensor) -> int:
    """Spares the columns that would be padding. A trace must serve a larger corpus too."""
    return k if is_tracing() else min(k, corpus.size(0))


def _searchable(x: Tensor, other: Tensor) -> Tensor:
    """Wider integers stay as they are, and are refused."""
    if not x.is_floating_point() and x.element_size() > 1:
        return x
    is_double = x.dtype == torch.float64 or other.dtype == torch.float64
    return x.detach().to(torch.float64 if is_double else torch.float32)


def radius_edges(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None,
    ptr_y: Tensor | None,
    r: float,
    max_num_neighbors: int,
    skips_same_index: bool,
    keeps_nearest: bool,
) -> Tensor:
    """Edges from each row of `y` to the first or the nearest rows of `x` closer than `r`."""
    if not r >= 0:
        raise ValueError(f"r must be at least 0, got {r}")
    is_one = x is y
    x, y = _matched(x, y)
    corpus = _searchable(x, y)
    # One tensor on both sides lets the search go in the order of its tree.
    query = corpus if is_one else _searchable(y, x)
    # As a tensor, since torch.compile would specialise on the square of a float.
    square = scalar_as_tensor(r).square()
    edges: Tensor = torch.ops.torch_knn._radius_edges(
        query, corpus, square, max_num_neighbors, ptr_y, ptr_x, skips_same_index, keeps_nearest
    )
    return edges


def knn_edges(
    x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None, k: int, cosine: bool
) -> Tensor:
    x, y = _matched(x, y)
    found = neighbors.knn(y, x, capped(k, x), metric_of(cosine), 2.0, ptr_y, ptr_x)
    return edges_of(found.indices, False)


def nearest(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None) -> Tensor:
    x, y = _matched(x, y)
    indices = neighbors.knn(x, y, 1, "euclidean", 2.0, ptr_x, ptr_y).indices[:, 0]
    return unless(
        indices,
        indices < 0,
        "Every row of x must be finite, and have a finite row of y in its batch item, got none "
        "for row ",
    )


def fps(src: Tensor, ptr: Tensor, ratio: Tensor, random_start: bool) -> Tensor:
    is_share = (ratio >= 0) & (ratio <= 1)
    ratio = unless(ratio, ~is_share, "ratio must be within [0, 1], got another value at position ")
    # In float32, as the original rounds it.
    counts = (ptr.diff().float() * ratio.to(ptr.device, torch.float32)).ceil().long()
    rows = as_rows(src.flatten(1) if src.dim() > 2 else src)
    # As farthest_points draws its seed.
    seed = torch.randint(0x7FFFFFFFFFFFFFFF, [1], device=src.device) if random_start else None
    samples: Tensor = torch.ops.torch_knn._farthest_by_counts(rows, ptr, counts, seed)
    return samples
