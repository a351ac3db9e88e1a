"""ParametricUMAP's default encoder, and running any encoder over rows."""

from itertools import pairwise

import torch
from torch import Tensor, nn

_HIDDEN_WIDTHS = (256, 256, 256)


class Standardize(nn.Module):
    """Centres each column and divides all by one scale, which keeps the distances' proportions."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width, dtype=torch.float32))
        self.register_buffer("scale", torch.ones((), dtype=torch.float32))

    def adapt(self, rows: Tensor) -> None:
        chunks = rows.split(max(1, 2**24 // rows.shape[1]))
        mean = torch.stack([chunk.double().sum(0) for chunk in chunks]).sum(0) / len(rows)
        squares = torch.stack([(chunk - mean).square().sum() for chunk in chunks]).sum()
        self.mean.copy_(mean)
        self.scale.copy_((squares / rows.numel()).sqrt())
        self.scale.masked_fill_(self.scale == 0, 1)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.scale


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
