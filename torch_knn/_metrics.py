"""What Python needs to know of the metrics."""

import torch
from torch import Tensor

BINARY_METRICS = ("hamming", "jaccard")


def no_rows(metric: str) -> Tensor:
    """Input on which an operator checks its other arguments, and does nothing else."""
    dtype = torch.bool if metric in BINARY_METRICS else torch.float32
    return torch.empty(0, 1, dtype=dtype, device="meta")
