"""What Python needs to know of the metrics."""

import math

import torch
from torch import Tensor

BINARY_METRICS = ("hamming", "jaccard")
SPARSE_METRICS = (
    *("euclidean", "l2", "sqeuclidean", "cosine", "inner_product"),
    *("manhattan", "l1", "cityblock", "jaccard", "hellinger"),
)


def greatest_distance(metric: str) -> float:
    """That of rows which have nothing in common."""
    # TorchScript cannot read a global tuple.
    if metric in ("hamming", "jaccard", "dice"):
        return 1.0
    # Rounding may leave such rows just short of it.
    if metric == "hellinger":
        return 1 - 2e-6
    return 2 - 4e-6 if metric in ("cosine", "correlation") else math.inf


def no_rows(metric: str) -> Tensor:
    """Input on which an operator checks its other arguments, and does nothing else."""
    dtype = torch.bool if metric in BINARY_METRICS else torch.float32
    return torch.empty(0, 1, dtype=dtype, device="meta")
