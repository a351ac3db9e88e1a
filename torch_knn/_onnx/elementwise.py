"""Scriptable float64 functions that ONNX or onnxruntime lacks. Outside an export, torch's run."""

import torch
from torch import Tensor

from torch_knn._onnx.tracing import is_exporting
from torch_knn._tracing import is_scripting


def _frexp_by_logarithm(values: Tensor) -> tuple[Tensor, Tensor]:
    sizes = values.abs().masked_fill(values == 0, 0.5)
    # The logarithm is within one of the exponent. Two halves of it keep each power finite.
    guess = sizes.log2().floor()
    half, two = (guess / 2).floor(), torch.full_like(values, 2)
    scaled = sizes / two.pow(half) / two.pow(guess - half)
    excess = (scaled >= 1).double() + (scaled >= 2).double() - (scaled < 0.5).double()
    return values.sign() * scaled / two.pow(excess), guess + excess


def frexp(values: Tensor) -> tuple[Tensor, Tensor]:
    """Of finite values."""
    if not is_scripting():  # noqa: SIM102 - TorchScript skips only a lone condition.
        if is_exporting():
            return _frexp_by_logarithm(values)
    return torch.frexp(values)


def atan2(y: Tensor, x: Tensor) -> Tensor:
    """Exported, it has float32's precision."""
    if not is_scripting():  # noqa: SIM102
        if is_exporting():
            return y.float().atan2(x.float()).to(y.dtype)
    return y.atan2(x)


def asin(values: Tensor) -> Tensor:
    """Exported, it has float32's precision."""
    if not is_scripting():  # noqa: SIM102
        if is_exporting():
            return atan2(values, (1 - values * values).clamp_min(0).sqrt())
    return values.asin()
