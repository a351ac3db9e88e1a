"""Looks for cliffs between the search paths: times `knn` beside `cdist` + `topk` on many shapes."""

import argparse
import itertools
import statistics
from collections.abc import Callable
from functools import partial

import torch
from search_peers import Problem, cdist_topk
from timing import describe_machine, timed
from torch import Tensor
from workloads import bits, blobs, gauss, half_zero, manifold

import torch_knn
from torch_knn import diagnostics

SIZES = {
    "n": (1, 7, 100, 1001, 10_000, 100_003),
    "m": (33, 1000, 2500, 10_007, 100_000, 1_000_003),
    "d": (2, 3, 8, 17, 64, 129, 768, 4096),
    "k": (1, 10, 33, 129, 500, 2048),
}


# Each takes the rows, the width, the device and a seed.
KINDS: dict[str, Callable[[int, int, str, int], Tensor]] = {
    "gauss": lambda n, d, device, seed: gauss(n, d, device=device, seed=seed),
    "float64": lambda n, d, device, seed: gauss(n, d, device=device, seed=seed).double(),
    "blobs": lambda n, d, device, seed: blobs(n, d, 0.001, device, seed),
    "manifold": manifold,
    "zeros-and-ones": lambda n, d, device, seed: bits(n, d, 0.03, device, seed).float(),
    "half-zero": half_zero,
}


def is_affordable(n: int, m: int, d: int, k: int) -> bool:
    return k <= m and n * m * (d + 500) <= 10**12 and max(n, m) * d <= 2**30


def compare(kind: str, n: int, m: int, d: int, k: int, arguments: argparse.Namespace) -> float:
    """Our time over PyTorch's."""
    query, corpus = (KINDS[kind](rows, d, arguments.device, rows) for rows in (n, m))
    search = partial(torch_knn.knn, query, corpus, k)
    with diagnostics.force_path("auto"):
        search()
    path = diagnostics.last_search().path
    ours, theirs = (
        timed(call, query.is_cuda, arguments.seconds)[0].median
        for call in (search, cdist_topk(Problem(query, corpus, k)))
    )
    if ours / theirs > arguments.above:
        shape = f"{kind:<16}{n:8}{m:9}{d:6}{k:6}"
        print(f"{shape}  {path:<8}{ours:10.3f}{theirs:10.3f}{ours / theirs:7.2f}")
    return ours / theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, sizes in SIZES.items():
        parser.add_argument(f"-{name}", type=int, nargs="+", default=sizes)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["gauss"], help="of data")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=0.003, help="time spent on each figure")
    parser.add_argument("--above", type=float, default=1, help="list shapes with a higher ratio")
    arguments = parser.parse_args()

    print(describe_machine())
    shape = f"{'data':<16}{'n':>8}{'m':>9}{'d':>6}{'k':>6}"
    print(f"{shape}  {'path':<8}{'ms':>10}{'PyTorch':>10}{'ratio':>7}")
    shapes = itertools.product(arguments.n, arguments.m, arguments.d, arguments.k)
    ratios = [
        compare(kind, *sizes, arguments)
        for sizes in shapes
        if is_affordable(*sizes)
        for kind in arguments.kinds
    ]
    print(
        f"{sum(ratio > 1 for ratio in ratios)} of {len(ratios)} shapes are slower than PyTorch. "
        f"The median ratio is {statistics.median(ratios):.2f}, and the worst {max(ratios):.2f}."
    )


if __name__ == "__main__":
    main()
