"""What stand-ins need so that both exporters trace them with sizes that vary."""

import sys
import warnings

import torch
from torch import Tensor


def is_exporting() -> bool:
    # torch imports its exporters on first use, which takes a while.
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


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
    """The exporters would round a plain number to float32."""
    return torch.tensor(value, dtype=like.dtype, device=like.device)
