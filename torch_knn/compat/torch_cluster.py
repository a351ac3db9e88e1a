"""torch_cluster's searches. `num_workers` has no effect: the CPU uses PyTorch's threads."""

import sys

import torch
from torch import Tensor

from torch_knn import neighbors
from torch_knn.compat import _pyg, _ragged
from torch_knn.points import batch_to_ptr

__all__ = ["fps", "install", "knn", "knn_graph", "nearest", "radius", "radius_graph"]


def _offsets(name: str, batch: Tensor | None, x: Tensor, batch_size: int | None) -> Tensor | None:
    if batch is None:
        return None
    if batch.numel() != x.size(0):
        raise ValueError(
            f"{name} must have one entry for each of {x.size(0)} rows, got {batch.numel()}"
        )
    if batch.dim() != 1 or bool((batch[1:] < batch[:-1]).any()):
        raise ValueError(f"{name} must be sorted, and have one dimension, got {batch}")
    return batch_to_ptr(batch, batch_size)


def _puts_neighbor_first(flow: str) -> bool:
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f"flow must be 'source_to_target' or 'target_to_source', got '{flow}'")
    return flow == "source_to_target"


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Edges `[2, E]` from each row of `y` to its k nearest in `x`."""
    ptr_x = _offsets("batch_x", batch_x, x, batch_size)
    ptr_y = _offsets("batch_y", batch_y, y, batch_size)
    return _ragged.edges_of(_ragged.knn_indices(x, y, ptr_x, ptr_y, k, cosine), False)


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Edges `[2, E]` of each row's k nearest, which by default are in row 0."""
    neighbor_first, ptr = _puts_neighbor_first(flow), _offsets("batch", batch, x, batch_size)
    found = neighbors.knn_graph(
        _ragged.as_rows(x), min(k, x.size(0)), _ragged.metric_of(cosine), ptr=ptr, include_self=loop
    )
    return _ragged.edges_of(found.indices, neighbor_first)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Edges `[2, E]` from each row of `y` to the nearest rows of `x` that are closer than `r`."""
    ptr_x = _offsets("batch_x", batch_x, x, batch_size)
    ptr_y = _offsets("batch_y", batch_y, y, batch_size)
    return _ragged.edges_of(_ragged.radius_indices(x, y, ptr_x, ptr_y, r, max_num_neighbors), False)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Edges `[2, E]` of the nearest rows closer than `r`, which by default are in row 0."""
    neighbor_first, ptr = _puts_neighbor_first(flow), _offsets("batch", batch, x, batch_size)
    rows = _ragged.as_rows(x)
    indices = _ragged.closer_than(r, rows, rows, ptr, ptr, max_num_neighbors, skip_self=not loop)
    return _ragged.edges_of(indices, neighbor_first)


def nearest(
    x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None
) -> Tensor:
    """For each row of `x`, the nearest row of `y`."""
    ptr_x, ptr_y = _offsets("batch_x", batch_x, x, None), _offsets("batch_y", batch_y, y, None)
    return _ragged.nearest(x, y, ptr_x, ptr_y)


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """The farthest points: the share `ratio` of each item's rows (by default half), rounded up."""
    if ptr is None:
        offsets = _offsets("batch", batch, src, batch_size)
    elif isinstance(ptr, Tensor):
        offsets = ptr
    else:
        offsets = torch.tensor(ptr, device=src.device)
    if offsets is None:
        offsets = torch.tensor([0, src.size(0)], device=src.device)
    if ratio is None:
        share = torch.tensor(0.5)
    elif isinstance(ratio, Tensor):
        share = ratio
    else:
        share = torch.tensor(ratio)
    return _ragged.fps(src, offsets, share, random_start)


def install() -> None:
    """Makes PyTorch Geometric, and later imports from `torch_cluster`, use these functions.

    Call it once in each process, before or after importing PyG, and before making its layers.
    """
    own = sys.modules[__name__]
    _pyg.install({name: getattr(own, name) for name in __all__ if name != "install"})
