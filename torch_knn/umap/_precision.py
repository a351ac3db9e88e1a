"""Whether rows that float32 cannot hold may still be searched in it, which is far quicker."""

import torch
from torch import Tensor

from torch_knn.umap._metric import Metric

# Rounding may move a row's distances by this share of the greatest among its neighbours.
_TOLERANCE = 1e-3
# This share of float32's rounding is float64's own, and tells no rows apart.
_NOISE = 2**-26


def rounding_blurs(rows: Tensor, rounded: Tensor, indices: Tensor, metric: Metric) -> bool:
    """Whether `rounded` joins any row to one of its neighbours, or shifts their distances much."""
    if indices.shape[1] == 0:
        return False
    exact, rough = (metric.between(x, x, indices).where(indices >= 0, 0) for x in (rows, rounded))
    own = torch.arange(len(rows), device=rows.device)[:, None]
    parts = zip(rows.split(2**16), rounded.split(2**16), own.split(2**16), strict=True)
    noise = _NOISE * torch.cat([metric.between(a, b, i - i[0]) for a, b, i in parts])
    is_joined = (rough == 0) & (exact > noise)
    is_shifted = (rough - exact).abs() > _TOLERANCE * exact.amax(1, keepdim=True) + noise
    return bool((is_joined | is_shifted).any())
