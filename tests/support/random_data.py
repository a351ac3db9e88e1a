"""Random shapes, strides, dtypes, data and options."""

import math

import torch
from oracle import BINARY_METRICS

DTYPES = [torch.float32] * 4 + [
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.uint8,
    torch.int8,
]
KINDS = ["normal", "normal", "ties", "offset", "clusters", "spread", "sparse", "non-finite"]
LAYOUTS = ["contiguous", "transposed", "strided", "misaligned"]
BATCHES = [((), ())] * 4 + [((3,), (3,)), ((2,), ()), ((), (2,)), ((2, 1), (3,)), ((2, 2), (2, 1))]


def values_of(kind, shape):
    x = torch.randn(shape, dtype=torch.float64)
    per_row = (*shape[:-1], 1)
    if kind == "ties":
        return torch.randint(0, 3, shape).double()
    if kind == "offset":
        return 100 + x / 100
    if kind == "clusters":
        return x + 40 * torch.randint(0, 3, per_row)
    if kind == "spread":
        return x * 10 ** (6 * torch.rand(per_row) - 3)
    if kind == "sparse":
        return x * (torch.rand(shape) < 0.1)
    if kind == "non-finite":
        bad = torch.tensor([math.nan, math.inf, -math.inf])[torch.randint(0, 3, shape)]
        return x.where(torch.rand(shape) > 0.1 / max(1, shape[-1]), bad)
    return x


def laid_out(layout, x):
    if layout == "transposed":
        return x.mT.contiguous().mT
    if layout == "strided":
        return torch.stack([x, x], -1)[..., 1]
    if layout == "misaligned":
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    return x


def rows_of(kind, shape, dtype, layout, device, metric):
    values = values_of(kind, shape)
    if metric in BINARY_METRICS:
        values, dtype = values > 0.5, torch.bool
    elif not dtype.is_floating_point:
        values = (values.nan_to_num() * 8).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return laid_out(layout, values.to(device, dtype))


def random_groups(x):
    # Labels that differ only in their upper half must not be confused.
    return (torch.randint(-1, 4, x.shape[:-1]) * 2**32).to(x.device)


def random_ptr(items, x):
    return torch.randint(0, len(x) + 1, (items + 1,)).sort().values.to(x.device)
