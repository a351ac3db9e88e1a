"""torch_cluster's searches over offsets, which is how pyg-lib takes its batches. All script."""

import torch
from torch import Tensor

from torch_knn import neighbors, points
from torch_knn._tracing import scalar_as_tensor


def as_rows(x: Tensor) -> Tensor:
    rows = x.detach().unsqueeze(1) if x.dim() == 1 else x.detach()
    if rows.dim() != 2:
        raise ValueError(f"Points must have shape [rows, columns] or [rows], got {list(x.shape)}")
    is_wide_integer = rows.dtype in (torch.int16, torch.int32, torch.int64)
    return rows.double() if is_wide_integer else rows


def _matched(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """A side without rows may have any width."""
    x, y = as_rows(x), as_rows(y)
    if x.size(0) == 0:
        return x.new_empty([0, y.size(1)]), y
    if y.size(0) == 0:
        return x, y.new_empty([0, x.size(1)])
    if x.size(1) != y.size(1):
        raise ValueError(f"x and y must have the same width, got {x.size(1)} and {y.size(1)}")
    return x, y


def most_neighbors(max_num_neighbors: int, x: Tensor) -> int:
    if max_num_neighbors < 0:
        raise ValueError(f"max_num_neighbors must be at least 0, got {max_num_neighbors}")
    return min(max_num_neighbors, x.size(0))


def _lengthened(ptr: Tensor, length: int) -> Tensor:
    missing = length - ptr.numel()
    return torch.cat([ptr, ptr[-1:].expand(missing)]) if missing > 0 else ptr


def _paired(ptr_x: Tensor | None, ptr_y: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Offsets of one length. Those made from a batch vector end at its last item with rows."""
    items = max(
        1 if ptr_x is None else ptr_x.numel() - 1, 1 if ptr_y is None else ptr_y.numel() - 1
    )
    if items == 1:
        return None, None
    if ptr_x is None or ptr_y is None:
        raise ValueError(f"batch_x and batch_y must be given together, got one with {items} items")
    return _lengthened(ptr_x, items + 1), _lengthened(ptr_y, items + 1)


def edges_of(indices: Tensor, neighbor_first: bool) -> Tensor:
    edges = points.to_edge_index(indices)
    return edges if neighbor_first else edges.flip(0)


def metric_of(cosine: bool) -> str:
    return "cosine" if cosine else "euclidean"


def _searchable(x: Tensor, other: Tensor) -> Tensor:
    """Wider integers stay as they are, and are refused."""
    if not x.is_floating_point() and x.element_size() > 1:
        return x
    is_double = x.dtype == torch.float64 or other.dtype == torch.float64
    return x.detach().to(torch.float64 if is_double else torch.float32)


def closer_than(
    r: float,
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None,
    ptr_y: Tensor | None,
    k: int,
    skip_self: bool,
) -> Tensor:
    """For each row of `y`, the nearest k rows of `x` whose squared distance is below r²."""
    if not r >= 0:
        raise ValueError(f"r must be at least 0, got {r}")
    # As a tensor, since torch.compile would specialise on the square of a float.
    square = scalar_as_tensor(r).square()
    query, corpus, k = _searchable(y, x), _searchable(x, y), most_neighbors(k, x)
    distances, indices = torch.ops.torch_knn._knn_search(
        query, corpus, k, "sqeuclidean", 2.0, ptr_y, ptr_x, None, None, None, None,
        same_group=False, largest=False, exclude_self=skip_self, traced_radius=square,
    )  # fmt: skip
    # Our radius includes its boundary.
    return torch.masked_fill(indices, distances >= square.to(distances.dtype), -1)


def knn_indices(
    x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None, k: int, cosine: bool
) -> Tensor:
    x, y = _matched(x, y)
    ptr_x, ptr_y = _paired(ptr_x, ptr_y)
    return neighbors.knn(y, x, min(k, x.size(0)), metric_of(cosine), 2.0, ptr_y, ptr_x).indices


def radius_indices(
    x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None, r: float, k: int
) -> Tensor:
    x, y = _matched(x, y)
    ptr_x, ptr_y = _paired(ptr_x, ptr_y)
    return closer_than(r, x, y, ptr_x, ptr_y, k, skip_self=False)


def nearest(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None) -> Tensor:
    x, y = _matched(x, y)
    ptr_x, ptr_y = _paired(ptr_x, ptr_y)
    indices = neighbors.knn(x, y, 1, "euclidean", 2.0, ptr_x, ptr_y).indices[:, 0]
    alone = (indices < 0).nonzero()
    if alone.numel() > 0:
        raise ValueError(
            f"Row {int(alone[0])} of x has no nearest row: it is not finite, or its batch item has "
            "no finite row in y"
        )
    return indices


def fps(src: Tensor, ptr: Tensor, ratio: Tensor, random_start: bool) -> Tensor:
    if not bool(((ratio >= 0) & (ratio <= 1)).all()):
        raise ValueError(f"ratio must be within [0, 1], got {ratio}")
    # In float32, as the original rounds it.
    counts = (ptr.diff().float() * ratio.to(ptr.device, torch.float32)).ceil().long()
    most = int(counts.max()) if counts.numel() > 0 else 0
    rows = as_rows(src.flatten(1) if src.dim() > 2 else src)
    samples = points.farthest_points(rows, most, ptr, None, None, random_start)
    return samples[(torch.arange(most, device=ptr.device) < counts.unsqueeze(1)) & (samples >= 0)]
