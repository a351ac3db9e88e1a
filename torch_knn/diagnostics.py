"""For tests, benchmarks and bug reports. Nothing here changes an exact result."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from torch_knn import _C
from torch_knn._library import BUILD

__all__ = ["SearchRecord", "can_use_cuda", "force_path", "last_search", "planned_path", "pose_as"]


def can_use_cuda() -> bool:
    """Whether there is a GPU, and this build has CUDA kernels."""
    return bool(BUILD.cuda) and torch.cuda.is_available()


class SearchRecord(NamedTuple):
    path: str
    redone_queries: int
    """Those that the CUDA filter left to the direct search, or an index's scan left in doubt."""
    skipped_share: float
    """Of all pairs, those that the CUDA filter never scanned."""


@contextmanager
def force_path(path: str) -> Iterator[None]:
    """Sends this thread's searches down one path, and records them for `last_search`.

    `path` is `direct`, `filter` (the device's best), `mma` or `wgmma` (the two CUDA filters),
    `spatial`, on CUDA `sweep`, `stream`, `matrix`, `int8`, `fused`, `nearest`, `pruned` or
    `skip`, or `auto` to record the usual choice. Input that the path does not take goes another
    way, which `last_search` tells. A recorded CUDA search synchronises.
    """
    previous = _C.force_path(path)
    try:
        yield
    finally:
        _C.force_path(previous)


def last_search() -> SearchRecord:
    """This thread's latest search under `force_path`."""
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
    """The path that `knn` would take on a card. It needs no GPU.

    `card` is `T4`, `A100`, `RTX 4090`, `H100`, `B200` or `RTX 5090`.
    """
    return _C.planned_path(card, queries, rows, width, k, metric, dtype == torch.float64)


def pose_as(card: str | None) -> None:
    """Makes every GPU plan as that card, and do without what it lacks. None ends the pose."""
    _C.pose_as(card or "")
