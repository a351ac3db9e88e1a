"""For tests, benchmarks and bug reports. Nothing here changes a result."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from torch_knn import _C
from torch_knn._library import BUILD

__all__ = ["SearchRecord", "can_use_cuda", "force_path", "last_search"]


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
    `spatial`, on CUDA `sweep`, `stream`, `matrix` or `skip`, or `auto` to record the usual choice.
    Input that the path does not take goes another way, which `last_search` tells. A recorded CUDA
    search synchronises.
    """
    previous = _C.force_path(path)
    try:
        yield
    finally:
        _C.force_path(previous)


def last_search() -> SearchRecord:
    """This thread's latest search under `force_path`."""
    return SearchRecord(*_C.last_search())
