"""The CPU threads of an estimator's call: the `n_jobs` parameter."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torch_knn._library import LOADING_PROCESS


def _may_be_forked() -> bool:
    return os.getpid() != LOADING_PROCESS or torch.utils.data.get_worker_info() is not None


@contextmanager
def threads_for(n_jobs: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if _may_be_forked():
        # A fork leaves OpenMP's threads behind, and a loop would wait for them for ever.
        count = 1
    elif n_jobs is None:
        count = before
    else:
        count = int(n_jobs if n_jobs > 0 else max(1, before + 1 + n_jobs))
    if count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
