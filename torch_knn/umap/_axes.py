"""Principal axes."""

import torch
from torch import Tensor

from torch_knn._sparse_rows import multiply

_SPARE_AXES = 8
_POWER_STEPS = 6


def principal_axes(centred: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """`[columns, at most count]`, widest first, by subspace iteration."""
    axes = torch.empty(
        centred.shape[1], count + _SPARE_AXES, dtype=centred.dtype, device=centred.device
    ).normal_(generator=generator)
    transposed = centred.T.coalesce() if centred.is_sparse else centred.T
    for _ in range(_POWER_STEPS):
        axes = torch.linalg.qr(multiply(transposed, multiply(centred, axes))).Q
    scores = multiply(centred, axes).double()
    turn: Tensor = torch.linalg.eigh(scores.T @ scores).eigenvectors
    return axes @ turn.flip(1)[:, :count].to(axes.dtype)
