"""Drop-in replacements for the searches and the sampling of torch_cluster.

They work under `torch.jit.script`, `torch.compile(fullgraph=True)` and `torch.export`. A row that
holds NaN or infinity gets no edges. Call :func:`~torch_knn.compat.torch_cluster.install` to make
PyTorch Geometric use them.
"""

import sys

import torch
from torch import Tensor

from torch_knn import neighbors
from torch_knn._tracing import sizes_may_vary, unless
from torch_knn.compat import _pyg, _ragged
from torch_knn.points import batch_to_ptr

__all__ = ["fps", "install", "knn", "knn_graph", "nearest", "radius", "radius_graph"]


def _checked(name: str, batch: Tensor, x: Tensor) -> Tensor:
    if batch.dim() != 1 or batch.size(0) != x.size(0):
        raise ValueError(
            f"{name} must have one entry for each of {x.size(0)} rows, got {list(batch.shape)}"
        )
    # Inductor cannot slice a tensor whose length depends on the data.
    before = (torch.arange(batch.size(0), device=batch.device) - 1).clamp_min(0)
    falls = batch < batch[before]
    return unless(batch, falls, f"{name} must be sorted, got a smaller value at position ")


def _offsets(batch: Tensor | None, x: Tensor, batch_size: int | None) -> Tensor | None:
    return None if batch is None else batch_to_ptr(_checked("batch", batch, x), batch_size)


def _alone(batch: Tensor | None, other: Tensor | None, x: Tensor) -> Tensor:
    """A vector of zeros needs no partner."""
    if batch is None:
        return torch.zeros(x.size(0), dtype=torch.int64, device=x.device)
    if other is not None:
        return batch
    message = (
        "batch_x and batch_y must be given together, got only one, which is not 0 at position "
    )
    return unless(batch, batch != 0, message)


def _offsets_through(batch: Tensor, last_item: Tensor) -> Tensor:
    """A spare row stands for the last item, since a trace would fix a `batch_size`."""
    ptr = batch_to_ptr(torch.cat([batch, last_item]))
    return ptr - (ptr == ptr.max()).long()


def _paired_offsets(
    x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, batch_size: int | None
) -> tuple[Tensor | None, Tensor | None]:
    if batch_x is None and batch_y is None:
        return None, None
    of_x = _checked("batch_x", _alone(batch_x, batch_y, x), x)
    of_y = _checked("batch_y", _alone(batch_y, batch_x, y), y)
    if batch_size is None:
        last = torch.cat([of_x, of_y, of_x.new_zeros(1)]).amax(0, keepdim=True)
        ptr_x, ptr_y = _offsets_through(of_x, last), _offsets_through(of_y, last)
    else:
        ptr_x, ptr_y = batch_to_ptr(of_x, batch_size), batch_to_ptr(of_y, batch_size)
    # One item needs no offsets, and more of the quick searches can take it then.
    if not sizes_may_vary() and ptr_x.size(0) == 2:
        return None, None
    return ptr_x, ptr_y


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
    """Finds the k nearest rows of `x` for each row of `y`.

    Args:
        x: The rows to search, `[m, d]`.
        y: The queries, `[n, d]`.
        k: The number of neighbours for each query.
        batch_x: The batch item of each row of `x`, `[m]`, in ascending order. A query is searched
            only in its own item. By default all rows are in one item.
        batch_y: The batch item of each row of `y`, `[n]`, in ascending order.
        cosine: If true, uses the cosine distance instead of the Euclidean one.
        num_workers: Has no effect. On the CPU, the search uses PyTorch's threads.
        batch_size: The number of batch items. By default it is read from the batch vectors.

    Returns:
        The edges, `[2, E]`, with indices into `y` in row 0 and indices into `x` in row 1.
    """
    ptr_x, ptr_y = _paired_offsets(x, y, batch_x, batch_y, batch_size)
    return _ragged.knn_edges(x, y, ptr_x, ptr_y, k, cosine)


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
    """Connects each row of `x` to its k nearest rows.

    Args:
        x: The rows, `[n, d]`.
        k: The number of neighbours for each row.
        batch: The batch item of each row, `[n]`, in ascending order. Edges stay within an item. By
            default all rows are in one item.
        loop: If true, a row may be its own neighbour.
        flow: With `"source_to_target"`, the neighbours are in row 0 of the result. With
            `"target_to_source"`, they are in row 1.
        cosine: If true, uses the cosine distance instead of the Euclidean one.
        num_workers: Has no effect. On the CPU, the search uses PyTorch's threads.
        batch_size: The number of batch items. By default it is read from `batch`.

    Returns:
        The edges, `[2, E]`, between the rows and their neighbours.
    """
    neighbor_first, ptr = _puts_neighbor_first(flow), _offsets(batch, x, batch_size)
    rows, metric = _ragged.as_rows(x), _ragged.metric_of(cosine)
    found = neighbors.knn_graph(rows, _ragged.capped(k, rows), metric, ptr=ptr, include_self=loop)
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
    ignore_same_index: bool = False,
) -> Tensor:
    """Finds the rows of `x` that are closer than `r` to each row of `y`.

    Args:
        x: The rows to search, `[m, d]`.
        y: The queries, `[n, d]`.
        r: The Euclidean radius. A row at exactly this distance is left out.
        batch_x: The batch item of each row of `x`, as in :func:`knn`.
        batch_y: The batch item of each row of `y`.
        max_num_neighbors: The greatest number of neighbours for each query. If more rows lie within
            `r`, those with the lowest indices are kept. Memory follows the edges that are found,
            however large this is.
        num_workers: Has no effect. On the CPU, the search uses PyTorch's threads.
        batch_size: The number of batch items. By default it is read from the batch vectors.
        ignore_same_index: If true, skips the pair of row i of `y` and row i of `x`.

    Returns:
        The edges, `[2, E]`, with indices into `y` in row 0 and indices into `x` in row 1.
    """
    ptr_x, ptr_y = _paired_offsets(x, y, batch_x, batch_y, batch_size)
    return _ragged.radius_edges(
        x, y, ptr_x, ptr_y, r, max_num_neighbors, ignore_same_index, keeps_nearest=False
    )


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
    """Connects each row of `x` to the rows that are closer than `r`.

    Args:
        x: The rows, `[n, d]`.
        r: The Euclidean radius. A row at exactly this distance is left out.
        batch: The batch item of each row, as in :func:`knn_graph`.
        loop: If true, a row may be its own neighbour.
        max_num_neighbors: The greatest number of neighbours for each row. If more rows lie within
            `r`, the nearest are kept, and the function warns once that it dropped edges. Memory
            follows the edges that are found, however large this is.
        flow: With `"source_to_target"`, the neighbours are in row 0 of the result. With
            `"target_to_source"`, they are in row 1.
        num_workers: Has no effect. On the CPU, the search uses PyTorch's threads.
        batch_size: The number of batch items. By default it is read from `batch`.

    Returns:
        The edges, `[2, E]`, between the rows and their neighbours.
    """
    neighbor_first, ptr = _puts_neighbor_first(flow), _offsets(batch, x, batch_size)
    edges = _ragged.radius_edges(x, x, ptr, ptr, r, max_num_neighbors, not loop, keeps_nearest=True)
    return edges.flip(0) if neighbor_first else edges


def nearest(
    x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None
) -> Tensor:
    """Finds the nearest row of `y` for each row of `x`, in Euclidean distance.

    Args:
        x: The queries, `[n, d]`.
        y: The rows to search, `[m, d]`.
        batch_x: The batch item of each row of `x`, `[n]`, in ascending order. By default all rows
            are in one item.
        batch_y: The batch item of each row of `y`, `[m]`, in ascending order.

    Returns:
        An index into `y` for each row of `x`, `[n]`.

    Raises:
        ValueError: If a row of `x` is not finite, or has no finite row of `y` in its batch item.
    """
    ptr_x, ptr_y = _paired_offsets(x, y, batch_x, batch_y, None)
    return _ragged.nearest(x, y, ptr_x, ptr_y)


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """Samples a share of each batch item's rows, by farthest point sampling.

    Args:
        src: The points, `[n, d]`.
        batch: The batch item of each row, `[n]`, in ascending order. By default all rows are in one
            item.
        ratio: The share of each item's rows to sample, from 0 to 1, and by default 0.5. The number
            of samples is rounded up. A tensor may hold one share for each item.
        random_start: If true, each item starts at a random row, and otherwise at its first row.
        batch_size: The number of batch items. By default it is read from `batch`.
        ptr: The offsets of the items, `[B + 1]`. If they are given, `batch` is ignored.

    Returns:
        The indices of the samples in `src`, as one vector that lists the items in order.
    """
    if ptr is None:
        offsets = _offsets(batch, src, batch_size)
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

    Call it once in each process, before you make any of PyTorch Geometric's layers. That library
    may be imported before or after the call. Neither torch_cluster nor pyg-lib has to be installed,
    and if one is, it keeps its other functions.
    """
    own = sys.modules[__name__]
    _pyg.install({name: getattr(own, name) for name in __all__ if name != "install"})
