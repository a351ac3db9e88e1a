"""Positions on the sphere. Users see two angles, and `transform` works with vectors."""

import torch
from torch import Tensor

from torch_knn._onnx.elementwise import atan2


def as_points(positions: Tensor, output_metric: str) -> Tensor:
    """In a space where a mean of nearby positions lies among them."""
    if output_metric != "haversine":
        return positions
    polar, around = positions.double().unbind(1)
    ring = polar.sin()
    return torch.stack([ring * around.cos(), ring * around.sin(), polar.cos()], 1).to(
        positions.dtype
    )


def as_positions(points: Tensor, output_metric: str) -> Tensor:
    """The inverse, also for points off the sphere."""
    if output_metric != "haversine":
        return points
    x, y, z = points.double().unbind(1)
    # The tiny terms keep the derivatives finite at the poles.
    ring = (x * x + y * y + 1e-60).sqrt()
    return torch.stack([atan2(ring, z), atan2(y, x + 1e-30)], 1).to(points.dtype)


def wrapped(plane: Tensor) -> Tensor:
    """A flat layout, wrapped around the sphere from its pole."""
    x, y = (plane - plane.mean(0)).unbind(1)
    # Equal shares of the rows get equal areas.
    shares = (x.hypot(y).argsort(stable=True).argsort() + 0.5) / max(len(plane), 1)
    return torch.stack([(1 - 2 * shares).acos().to(x.dtype), y.atan2(x)], 1)
