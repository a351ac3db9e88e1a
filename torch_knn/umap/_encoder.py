"""ParametricUMAP's default encoder, and running any encoder over rows."""

import copy
import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from torch_knn._sparse_rows import take_rows
from torch_knn.neighbors import neighbor_distance
from torch_knn.umap._axes import principal_axes
from torch_knn.umap._edits import affine_map

_HIDDEN_WIDTHS = (256, 256, 256)
_SAMPLE_ROWS = 8192
_SAMPLE_VALUES = 2**24
_CAPPED_AXES = 16
# No axis keeps a deviation of more than this many neighbourhoods.
_MOST_SPREAD = 3.0
# Nor any row a root mean square of more than this.
_MOST_SIZE = 4.0
# More far rows than this are an island, with a shape of its own.
_MOST_OUTLIERS = 8
# Of the embedding's reach. Rounding it is no edit.
_MOST_MISFIT = 0.01

# What `Standardize` first does to a row, so that it ignores what the metric ignores: nothing (0),
# scale it to unit length (1), centre it and then do so (2), or keep only what is not zero (3).
_ROW_FORMS = {"cosine": 1, "hellinger": 1, "correlation": 2, "jaccard": 3, "dice": 3}


def _without_outliers(centred: Tensor) -> Tensor:
    """Narrowing an axis for the sake of a few far rows would flatten all the others along it."""
    sizes = centred.norm(dim=1, keepdim=True)
    limit = sizes[:, 0].topk(1 + min(_MOST_OUTLIERS, len(sizes) // 10)).values[-1]
    return centred.where(sizes <= limit, centred * (limit / sizes))


class Standardize(nn.Module):
    """Centres rows and divides them by one scale, which keeps the proportions of distances.

    The gaps between far islands are narrowed first, and outliers are drawn in last. Either would
    dwarf the differences between neighbours, which are what the encoder must see.
    """

    centre: Tensor
    axes: Tensor
    narrowing: Tensor
    scale: Tensor
    row_form: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        axes = min(width, _CAPPED_AXES)
        self.register_buffer("centre", torch.zeros(width, dtype=torch.float32))
        self.register_buffer("axes", torch.zeros(width, axes, dtype=torch.float32))
        self.register_buffer("narrowing", torch.zeros(axes, dtype=torch.float32))
        self.register_buffer("scale", torch.ones((), dtype=torch.float32))
        self.register_buffer("row_form", torch.zeros((), dtype=torch.int64))
        # The same number, which tracers can branch on.
        self.form = 0
        self.most_square = _MOST_SIZE**2

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Format 1 took every row as it was given.
        if "form" not in state:
            self.form = 0
            self.register_buffer("row_form", self.scale.new_zeros((), dtype=torch.int64))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # noqa: ANN401
        if prefix + "centre" in state_dict:
            state_dict = {prefix + "row_form": torch.tensor(0)} | state_dict
            self.form = int(state_dict[prefix + "row_form"])
            if state_dict[prefix + "centre"].dtype == torch.float64:
                self.centre = self.centre.double()
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def adapt(self, rows: Tensor, farthest_neighbors: Tensor, metric: str) -> None:
        """The centre takes the dtype of the rows, so that it keeps what tells them apart."""
        self.form = _ROW_FORMS.get(metric, 0)
        self.row_form.fill_(self.form)
        if len(rows) == 0:
            return
        rows = self._formed(rows)
        reaches = neighbor_distance(rows, rows, farthest_neighbors)
        reach = float(reaches[reaches.isfinite()].median().nan_to_num(0))
        sample = rows[:: math.ceil(len(rows) / _SAMPLE_ROWS)].double()
        self.centre = sample.sort(0).values[len(sample) // 2].to(rows.dtype, copy=True)
        sample = sample - self.centre
        bulk = _without_outliers(sample)
        axes = principal_axes(bulk, len(self.narrowing), None)
        spreads = (bulk @ axes).square().mean(0).sqrt()
        if reach > 0:
            self.narrowing.copy_((1 - _MOST_SPREAD * reach / spreads).clamp_min(0))
        self.axes.copy_(axes)
        sizes = (sample - (sample @ axes * self.narrowing) @ axes.T).square().mean(1).sqrt()
        self.scale.copy_(sizes[sizes > 0].median().nan_to_num(1).clamp_min(1e-30))

    def _formed(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            x = x.to(self.centre.dtype)
        if self.form == 0:
            return x
        if self.form == 3:
            return (x != 0).to(x.dtype)
        if self.form == 2:
            # Measuring from the first value makes a constant row exactly zero.
            x = x - x[..., :1]
            x = x - x.mean(-1, keepdim=True)
        # Dividing by the largest value first keeps the squares in range.
        size = x.detach().abs().amax(-1, keepdim=True)
        x = x / size.masked_fill(size == 0, 1)
        return x * x.square().sum(-1, keepdim=True).masked_fill(size == 0, 1).rsqrt()

    def forward(self, x: Tensor) -> Tensor:
        x = (self._formed(x) - self.centre).to(self.scale.dtype)
        x = (x - (x @ self.axes * self.narrowing) @ self.axes.T) / self.scale
        x = x.clamp(-1e15, 1e15)
        return x * (x.square().mean(-1, keepdim=True) / self.most_square).clamp_min(1.0).rsqrt()


def dense_sample(rows: Tensor, farthest_neighbors: Tensor) -> tuple[Tensor, Tensor]:
    """For `Standardize.adapt`: some sparse rows, followed by their farthest neighbours."""
    count = max(1, min(_SAMPLE_ROWS // 2, _SAMPLE_VALUES // rows.shape[1]))
    chosen = torch.arange(0, len(rows), 1 + len(rows) // count, device=rows.device)
    both = torch.cat([chosen, farthest_neighbors[chosen].clamp_min(0).flatten()])
    places = torch.arange(len(both), device=rows.device) + len(chosen)
    return take_rows(rows, both).to_dense(), places.where(places < len(both), -1)[:, None]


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


def moved(encoder: nn.Module, fitted: Tensor, edited: Tensor) -> nn.Module:
    """The encoder, and then the affine map that takes `fitted` to `edited`."""
    matrix, shift = affine_map(fitted, edited)
    misfit = (fitted.double() @ matrix + shift - edited).abs().max()
    if misfit > _MOST_MISFIT * (edited - edited.mean(0)).abs().max():
        raise ValueError(
            "embedding_ was changed by more than shifting, turning or scaling it, which an encoder "
            "cannot follow. Make such changes to a copy."
        )
    like = next((p for p in encoder.parameters() if p.is_floating_point()), fitted)
    # Made without weights, so that the global generator stays as it is.
    last = nn.Linear(matrix.shape[0], matrix.shape[1], device="meta")
    last.load_state_dict({"weight": matrix.T.to(like), "bias": shift.to(like)}, assign=True)
    return nn.Sequential(encoder, last)


def input_dtype(encoder: nn.Module) -> torch.dtype:
    """That of its parameters, unless it begins by taking away a centre."""
    first = encoder
    while isinstance(first, nn.Sequential) and len(first) > 0:
        first = first[0]
    if isinstance(first, Standardize):
        return first.centre.dtype
    return next((p.dtype for p in encoder.parameters() if p.is_floating_point()), torch.float32)


def encode(encoder: nn.Module, rows: Tensor) -> Tensor:
    """Float32 positions of rows."""
    positions: Tensor = encoder(rows.to_dense().to(input_dtype(encoder)))
    return positions.float()


def encode_evenly(encoder: nn.Module, rows: Tensor) -> Tensor:
    """`encode` in batches of one size, since a matrix product's rounding depends on its shape."""
    size = 1024 if rows.is_cuda else 256
    parts = []
    for numbers in torch.arange(len(rows), device=rows.device).split(size):
        chunk = take_rows(rows, numbers).to_dense()
        filler = chunk[:1].detach().expand(size - len(chunk), *chunk.shape[1:])
        parts.append(encode(encoder, torch.cat([chunk, filler]))[: len(chunk)])
    return torch.cat(parts)
