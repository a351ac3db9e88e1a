"""Functions that report and steer how a search runs, for tests, benchmarks and bug reports.

A *path* is one of the algorithms by which an exact search can run. All paths find the same
neighbours, so nothing here changes an exact result.

The command `python -m torch_knn` prints the versions, the GPU architectures that were built and the
devices that are present.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from torch_knn import _C
from torch_knn._library import BUILD

__all__ = ["SearchRecord", "can_use_cuda", "force_path", "last_search", "planned_path", "pose_as"]


def can_use_cuda() -> bool:
    """Returns whether a GPU is present and this build of torch_knn has CUDA kernels."""
    return bool(BUILD.cuda) and torch.cuda.is_available()


class SearchRecord(NamedTuple):
    """How a search ran, as :func:`last_search` reports it.

    Attributes:
        path: The name of the path that the search took, as in :func:`force_path`. For an
            approximate graph it may also be `"ivf"` or `"nndescent"`, and for an index `"index"`.
        redone_queries: The number of queries that the CUDA filter left to the slower direct search,
            or for which an index's scan left whole sets of rows in doubt.
        skipped_share: The share of all pairs that the CUDA filter never scanned.
    """

    path: str
    redone_queries: int
    skipped_share: float


@contextmanager
def force_path(path: str) -> Iterator[None]:
    """Returns a context manager that sends this thread's searches down one path.

    Within the context, each search is also recorded for :func:`last_search`, which makes CUDA
    searches synchronise with the host. If the path cannot take an input, the search goes another
    way, and the record shows which.

    The setting reaches a few other functions too. On CUDA, `"direct"` and `"filter"` steer the
    forward pass of :func:`~torch_knn.pairwise_distance`. `"spatial"` makes
    :func:`~torch_knn.farthest_points` use buckets, and `"direct"` gives each atom of a
    :func:`~torch_knn.neighbor_list` one GPU thread.

    Args:
        path: The name of the path.

            - `"auto"` leaves the choice to each search, and only records it.
            - `"direct"` measures every eligible pair.
            - `"filter"` scores all pairs cheaply, and measures only those that may be neighbours.
              It uses the device's best filter, whereas `"mma"` and `"wgmma"` name the two CUDA
              filters.
            - `"spatial"` searches a spatial tree.
            - `"sweep"`, `"stream"`, `"matrix"`, `"int8"`, `"fused"`, `"nearest"`, `"pruned"` and
              `"skip"` are further paths on CUDA.
    """
    previous = _C.force_path(path)
    try:
        yield
    finally:
        _C.force_path(previous)


def last_search() -> SearchRecord:
    """Reports how this thread's latest search under :func:`force_path` ran.

    Returns:
        A :class:`SearchRecord`. Its path is empty if no search has been recorded.
    """
    return SearchRecord(*_C.last_search())


def planned_path(
    card: str,
    queries: int,
    rows: int,
    width: int,
    k: int,
    metric: str = "euclidean",
    dtype: torch.dtype = torch.float32,
) -> str:
    """Tells which path :func:`~torch_knn.knn` would take on a given GPU, without needing one.

    Args:
        card: The GPU, which is `"T4"`, `"A100"`, `"RTX 4090"`, `"H100"`, `"B200"` or `"RTX 5090"`.
        queries: The number of queries.
        rows: The number of corpus rows.
        width: The number of columns.
        k: The number of neighbours for each query.
        metric: The name of the distance, as in :func:`~torch_knn.knn`.
        dtype: The dtype of the rows. Only whether it is float64 matters.

    Returns:
        The name of the path, as in :func:`force_path`.
    """
    return _C.planned_path(card, queries, rows, width, k, metric, dtype == torch.float64)


def pose_as(card: str | None) -> None:
    """Makes every GPU plan its work as another model of GPU would.

    The GPUs then also do without the features that the named card lacks. The setting holds for the
    whole process, until the next call.

    Args:
        card: One of the cards that :func:`planned_path` takes, or `None` to end the pose.
    """
    _C.pose_as(card or "")
