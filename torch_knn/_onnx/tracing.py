"""What stand-ins need so that both exporters trace them with sizes that vary."""

import math
import sys
import traceback
import warnings

import torch
from torch import Tensor


def is_exporting() -> bool:
    # torch imports its exporters on first use, which takes a while.
    if "torch.onnx" not in sys.modules or not torch.onnx.is_in_onnx_export():
        return False
    # That flag holds for all threads, and another one may be the exporter.
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torch.onnx.") for name in callers)


def cannot_export(subject: str) -> NotImplementedError:
    return NotImplementedError(
        f"torch_knn cannot export {subject} to ONNX. Use torch.export or TorchScript, or call it "
        "outside the exported model."
    )


def traced_width(rows: Tensor) -> int | None:
    """The example's, or None if torch.export lets it vary. Only speed may depend on it."""
    width = rows.shape[-1]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return None if isinstance(width, torch.SymInt) else int(width)


def positions(values: Tensor, dim: int) -> Tensor:
    return torch.arange(values.shape[dim], device=values.device)


def row_numbers(rows: Tensor) -> Tensor:
    """`[..., n]`, counting through the whole batch. ONNX's Reshape misreads a size of 0."""
    numbers = positions(rows, 0)
    for dim in range(1, rows.dim() - 1):
        numbers = numbers.unsqueeze(-1) * rows.shape[dim] + positions(rows, dim)
    return numbers


def has_any(flags: Tensor) -> Tensor:
    """Over the last dimension. The exporters' own `any` is true if that is empty."""
    return flags.float().sum(-1, keepdim=True) > 0


def is_broken(rows: Tensor) -> Tensor:
    """`[..., n, 1]`: whether a row holds NaN or infinity."""
    return has_any(~(rows if rows.dtype == torch.float64 else rows.float()).isfinite())


def working_dtype(*inputs: Tensor) -> torch.dtype:
    is_double = any(values.dtype == torch.float64 for values in inputs)
    return torch.float64 if is_double else torch.float32


def constant(value: float, like: Tensor) -> Tensor:
    """`[1]`. The exporters round scalars to float32, and an exported program takes no new data."""
    if like.dtype != torch.float64 or not math.isfinite(value):
        return like.new_full([1], value)
    mantissa, exponent = math.frexp(value)
    digits = like.new_full([1], int(mantissa * 2**53), dtype=torch.int64).double()
    two = like.new_full([1], 2)
    return digits / two.pow(like.new_full([1], 52)) * two.pow(like.new_full([1], exponent - 1))
