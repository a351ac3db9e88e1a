"""pairwise_distance and select_k, with their largest relative error in the first rows."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from work import OURS, Case, Judge, Work
from workloads import fashion, gauss

import torch_knn

CHECKED_ROWS = 64


def error_against(exact: Tensor) -> Judge:
    return lambda result: {"error": float((result[:CHECKED_ROWS] / exact - 1).abs().max())}


def distances(x: Tensor, y: Tensor, p: float = 2, backward: bool = False) -> Iterator[Work]:
    inputs = x.detach().requires_grad_(backward), y.detach().requires_grad_(backward)

    def run(function: Callable[..., Tensor]) -> Tensor:
        matrix = function(*inputs, p=p)
        if backward:
            torch.autograd.grad(matrix.sum(), inputs)
        return matrix.detach()

    by_differences = partial(torch.cdist, compute_mode="donot_use_mm_for_euclid_dist")
    judge = error_against(by_differences(x[:CHECKED_ROWS].double(), y.double(), p))
    yield Work(OURS, lambda: run(partial(torch_knn.pairwise_distance, metric="minkowski")), judge)
    yield Work("PyTorch", lambda: run(torch.cdist), judge)
    if p == 2 and not backward:
        yield Work("PyTorch", lambda: run(by_differences), judge, "by differences")


def of_gauss(
    rows: int, device: str, p: float = 2, backward: bool = False, width: int = 128
) -> Iterator[Work]:
    x, y = (gauss(rows, width, device=device, seed=seed) for seed in range(2))
    return distances(x, y, p, backward)


def selection(rows: int, k: int, device: str) -> Iterator[Work]:
    matrix = gauss(rows, rows, device=device)
    judge = error_against(matrix[:CHECKED_ROWS].sort().values[:, :k].double())
    yield Work(OURS, lambda: torch_knn.select_k(matrix, k).distances, judge)
    yield Work("PyTorch", lambda: matrix.topk(k, largest=False).values, judge)


CASES: dict[str, Case] = {
    "pairwise": partial(of_gauss, 16_384),
    "pairwise-fashion": lambda device: distances(*fashion(device).split(16_384)[:2]),
    "pairwise-train": partial(of_gauss, 16_384, backward=True),
    "pairwise-train-wide": partial(of_gauss, 4096, backward=True, width=1024),
    "manhattan-train": partial(of_gauss, 4096, p=1, backward=True),
    "select": partial(selection, 16_384, 15),
    "select-k1000": partial(selection, 16_384, 1000),
    "small-pairwise": partial(of_gauss, 4096),
    "small-pairwise-train": partial(of_gauss, 4096, backward=True),
    "small-select": partial(selection, 4096, 15),
}
