"""Rows that defeat one round of the filter or another, and a check against the direct search."""

import torch
from oracle import assert_same

import torch_knn
from torch_knn import diagnostics


def clusters(rows, width, spread, count=5, dtype=torch.float32):
    """The same centres for every call."""
    centres = torch.randn(count, width, generator=torch.Generator().manual_seed(99))
    return centres[torch.arange(rows) % count].to(dtype) + spread * torch.randn(
        rows, width, dtype=dtype
    )


def with_outliers(x):
    x[0] *= 1e6
    x[1, 0], x[2, 1], x[3], x[4] = torch.nan, torch.inf, 0, 1e30
    x[5] *= 1e-30
    x[6:12] *= 3
    return x


def mostly_zero(x):
    """The zeros have both signs."""
    return x * (torch.rand(len(x), 1) > 0.6)


def off_the_lattice(x):
    """A few rows a hair away from whole numbers, and a few far outside the others' range."""
    x[1::97] += 1e-7 * torch.randn_like(x[1::97])
    x[2::401] += 0.3
    x[3::503] *= 300
    return x


KINDS = {
    "plain": torch.randn,
    "offset": lambda *shape: torch.randn(shape) + 100,
    "outliers": lambda *shape: with_outliers(torch.randn(shape)),
    "heavy tails": lambda *shape: torch.randn(shape) / torch.rand(shape).sqrt(),
    "uneven norms": lambda rows, width: torch.randn(rows, width) * torch.randn(rows, 1).exp(),
    "zeros and ones": lambda *shape: (torch.rand(shape) < 0.03).float(),
    "counts": lambda *shape: torch.poisson(torch.full(shape, 0.2)) / 4 + 7,
    "near a lattice": lambda *shape: off_the_lattice((torch.rand(shape) < 0.03).float()),
    "clusters": lambda *shape: clusters(*shape, 1e-3),
    "zero rows": lambda *shape: mostly_zero(torch.randn(shape)),
}


def check_path(path, search, *arguments, **options):
    """Returns the record of the search, once its whole result has equalled the direct one."""
    with diagnostics.force_path("direct"):
        expected = search(*arguments, **options)
    with diagnostics.force_path(path):
        assert_same(search(*arguments, **options), expected)
    return diagnostics.last_search()


def check_knn_path(path, *arguments, **options):
    return check_path(path, torch_knn.knn, *arguments, **options)
