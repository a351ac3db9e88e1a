"""Looks for cliffs between the search paths: times `knn` beside `cdist` + `topk` on many shapes."""

import argparse
import itertools
import statistics
from functools import partial

import torch
from search_peers import Problem, cdist_topk
from timing import describe_machine, timed
from workloads import gauss

import torch_knn
from torch_knn import diagnostics

SIZES = {
    "n": (1, 7, 100, 1001, 10_000, 100_003),
    "m": (33, 1000, 2500, 10_007, 100_000, 1_000_003),
    "d": (2, 3, 8, 17, 64, 129, 768, 4096),
    "k": (1, 10, 33, 129, 500, 2048),
}


def is_affordable(n: int, m: int, d: int, k: int) -> bool:
    return k <= m and n * m * (d + 500) <= 10**12 and max(n, m) * d <= 2**30


def compare(n: int, m: int, d: int, k: int, arguments: argparse.Namespace) -> float:
    """Our time over PyTorch's."""
    query, corpus = (gauss(rows, d, device=arguments.device, seed=rows) for rows in (n, m))
    search = partial(torch_knn.knn, query, corpus, k)
    with diagnostics.force_path("auto"):
        search()
    path = diagnostics.last_search().path
    ours, theirs = (
        timed(call, query.is_cuda, arguments.seconds)[0].median
        for call in (search, cdist_topk(Problem(query, corpus, k)))
    )
    if ours / theirs > arguments.above:
        print(f"{n:8}{m:9}{d:6}{k:6}  {path:<8}{ours:10.3f}{theirs:10.3f}{ours / theirs:7.2f}")
    return ours / theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, sizes in SIZES.items():
        parser.add_argument(f"-{name}", type=int, nargs="+", default=sizes)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=0.003, help="time spent on each figure")
    parser.add_argument("--above", type=float, default=1, help="list shapes with a higher ratio")
    arguments = parser.parse_args()

    print(describe_machine())
    print(f"{'n':>8}{'m':>9}{'d':>6}{'k':>6}  {'path':<8}{'ms':>10}{'PyTorch':>10}{'ratio':>7}")
    shapes = itertools.product(arguments.n, arguments.m, arguments.d, arguments.k)
    ratios = [compare(*shape, arguments) for shape in shapes if is_affordable(*shape)]
    print(
        f"{sum(ratio > 1 for ratio in ratios)} of {len(ratios)} shapes are slower than PyTorch. "
        f"The median ratio is {statistics.median(ratios):.2f}, and the worst {max(ratios):.2f}."
    )


if __name__ == "__main__":
    main()
