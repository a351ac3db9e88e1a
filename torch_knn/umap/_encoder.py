"""ParametricUMAP's default encoder, and running any encoder over rows."""

import copy
import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from torch_knn.umap._axes import principal_axes

_HIDDEN_WIDTHS = (256, 256, 256)
_SAMPLE_ROWS = 8192
_CAPPED_AXES = 16
# No axis keeps a deviation of more than this many neighbourhoods.
_MOST_SPREAD = 3.0
# Nor any row a root mean square of more than this.
_MOST_SIZE = 4.0


class Standardize(nn.Module):
    """Centres rows and divides them by one scale, which keeps the proportions of distances.

    The gaps between far islands are narrowed first, and outliers are drawn in last. Either would
    dwarf the differences between neighbours, which are what the encoder must see.
    """

    centre: Tensor
    axes: Tensor
    narrowing: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        axes = min(width, _CAPPED_AXES)
        self.register_buffer("centre", torch.zeros(width, dtype=torch.float32))
        self.register_buffer("axes", torch.zeros(width, axes, dtype=torch.float32))
        self.register_buffer("narrowing", torch.zeros(axes, dtype=torch.float32))
        self.register_buffer("scale", torch.ones((), dtype=torch.float32))
        self.most_square = _MOST_SIZE**2

    def adapt(self, rows: Tensor, neighbor_distance: float) -> None:
        sample = rows[:: math.ceil(len(rows) / _SAMPLE_ROWS)].double()
        self.centre.copy_(sample.sort(0).values[len(sample) // 2])
        sample = sample - self.centre
        axes = principal_axes(sample, len(self.narrowing), None)
        spreads = (sample @ axes).square().mean(0).sqrt()
        if neighbor_distance > 0:
            self.narrowing.copy_((1 - _MOST_SPREAD * neighbor_distance / spreads).clamp_min(0))
        self.axes.copy_(axes)
        sizes = (sample - (sample @ axes * self.narrowing) @ axes.T).square().mean(1).sqrt()
        self.scale.copy_(sizes[sizes > 0].median().nan_to_num(1).clamp_min(1e-30))

    def forward(self, x: Tensor) -> Tensor:
        x = x - self.centre
        x = (x - (x @ self.axes * self.narrowing) @ self.axes.T) / self.scale
        x = x.clamp(-1e15, 1e15)
        return x * (x.square().mean(-1, keepdim=True) / self.most_square).clamp_min(1.0).rsqrt()


def default_encoder(widths: list[int]) -> nn.Sequential:
    """An MLP through `widths`, the first being the input's, after a `Standardize`."""
    layers: list[nn.Module] = [Standardize(widths[0])]
    for inputs, outputs in pairwise(widths):
        linear = nn.Linear(inputs, outputs, dtype=torch.float32)
        # PyTorch's default would start all rows nearly at one point.
        nn.init.kaiming_normal_(linear.weight)
        layers += [linear, nn.SiLU()]
    return nn.Sequential(*layers[:-1])


def default_widths(inputs: int, outputs: int) -> list[int]:
    return [inputs, *_HIDDEN_WIDTHS, outputs]


def is_default(encoder: nn.Module, widths: list[int] | None) -> bool:
    """Whether the widths describe it, which they no longer do once a user has edited it."""
    with torch.device("meta"):
        return widths is not None and repr(encoder) == repr(default_encoder(widths))


def copy_of(encoder: nn.Module) -> nn.Module:
    # Weight and spectral norms keep results as attributes, which deepcopy refuses.
    results = (value for module in encoder.modules() for value in vars(module).values())
    memo = {
        id(value): value.detach()
        for value in results
        if isinstance(value, Tensor) and not value.is_leaf
    }
    with torch.no_grad():
        copied = copy.deepcopy(encoder, memo)
    # A scripted module's copy forgets this.
    for original, parameter in zip(encoder.parameters(), copied.parameters(), strict=True):
        parameter.requires_grad = original.requires_grad
    return copied


def encode(encoder: nn.Module, rows: Tensor) -> Tensor:
    """Float32 positions of rows, which are given the dtype of the encoder's parameters."""
    dtype = next((p.dtype for p in encoder.parameters() if p.is_floating_point()), rows.dtype)
    positions: Tensor = encoder(rows.to(dtype))
    return positions.float()


def encode_evenly(encoder: nn.Module, rows: Tensor) -> Tensor:
    """`encode` in batches of one size, since a matrix product's rounding depends on its shape."""
    size = 1024 if rows.is_cuda else 256
    parts = []
    for chunk in rows.split(size):
        filler = chunk[:1].detach().expand(size - len(chunk), *chunk.shape[1:])
        parts.append(encode(encoder, torch.cat([chunk, filler]))[: len(chunk)])
    return torch.cat(parts)
