"""Random shapes, strides, dtypes, data and options."""

import math

import torch
from hypothesis import strategies as st
from oracle import BINARY_METRICS, METRICS, PRODUCT_METRICS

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

row_counts = st.one_of(st.integers(0, 40), st.integers(100, 700), st.sampled_from([128, 256, 257]))
widths = st.one_of(st.integers(0, 40), st.sampled_from([64, 100, 128, 129, 250, 256, 260, 400]))
ks = st.one_of(st.integers(0, 12), st.integers(13, 150))


metrics = st.sampled_from(PRODUCT_METRICS * 2 + METRICS + BINARY_METRICS)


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


def draw_rows(draw, kind, shape, device, metric="euclidean"):
    values, dtype = values_of(kind, shape), draw(st.sampled_from(DTYPES))
    if metric in BINARY_METRICS:
        values, dtype = values > 0.5, torch.bool
    elif not dtype.is_floating_point:
        values = (values.nan_to_num() * 8).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return laid_out(draw(st.sampled_from(LAYOUTS)), values.to(device, dtype))


def draw_mask(draw, x):
    share = draw(st.sampled_from([None, None, 0.05, 0.7]))
    return None if share is None else (torch.rand(x.shape[:-1]) < share).to(x.device)


def random_groups(x):
    # Labels that differ only in their upper half must not be confused.
    return (torch.randint(-1, 4, x.shape[:-1]) * 2**32).to(x.device)


def random_ptr(items, x):
    return torch.randint(0, len(x) + 1, (items + 1,)).sort().values.to(x.device)
