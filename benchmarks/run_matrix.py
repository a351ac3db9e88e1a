"""Times pairwise_distance and select_k beside PyTorch, with their error and peak GPU memory."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from timing import describe_machine, print_kernels, timed_with_memory
from torch import Tensor
from workloads import fashion, gauss

import torch_knn

CHECKED_ROWS = 64

Peers = dict[str, Callable[[], Tensor]]
# Each gives its peers, and their first rows' exact result.
Case = Callable[[], tuple[Peers, Tensor]]


def distances(x: Tensor, y: Tensor, p: float = 2, backward: bool = False) -> tuple[Peers, Tensor]:
    inputs = x.detach().requires_grad_(backward), y.detach().requires_grad_(backward)

    def run(function: Callable[..., Tensor]) -> Tensor:
        matrix = function(*inputs, p=p)
        if backward:
            torch.autograd.grad(matrix.sum(), inputs)
        return matrix.detach()

    by_differences = partial(torch.cdist, compute_mode="donot_use_mm_for_euclid_dist")
    peers: Peers = {
        "torch_knn": lambda: run(partial(torch_knn.pairwise_distance, metric="minkowski")),
        "cdist": lambda: run(torch.cdist),
    }
    if p == 2:
        peers["cdist, exact"] = lambda: run(by_differences)
    return peers, by_differences(x[:CHECKED_ROWS].double(), y.double(), p)


def of_gauss(rows: int, device: str, p: float = 2, backward: bool = False) -> tuple[Peers, Tensor]:
    return distances(
        gauss(rows, 128, device=device), gauss(rows, 128, device=device, seed=1), p, backward
    )


def selection(rows: int, device: str) -> tuple[Peers, Tensor]:
    matrix = gauss(rows, rows, device=device)
    peers: Peers = {
        "torch_knn": lambda: torch_knn.select_k(matrix, 15).distances,
        "topk": lambda: matrix.topk(15, largest=False).values,
    }
    return peers, matrix[:CHECKED_ROWS].sort().values[:, :15].double()


CUDA_CASES: dict[str, Case] = {
    "pairwise": lambda: of_gauss(16_384, "cuda"),
    "pairwise-fashion": lambda: distances(*fashion("cuda").split(16_384)[:2]),
    "manhattan-train": lambda: of_gauss(4096, "cuda", p=1, backward=True),
    "select": lambda: selection(16_384, "cuda"),
}
CPU_CASES: dict[str, Case] = {
    "cpu-pairwise": lambda: of_gauss(4096, "cpu"),
    "cpu-select": lambda: selection(4096, "cpu"),
}


def main() -> None:
    cases = (CUDA_CASES if torch.cuda.is_available() else {}) | CPU_CASES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent on each figure")
    parser.add_argument("--kernels", action="store_true", help="also list our kernels' times")
    arguments = parser.parse_args()

    print(describe_machine())
    print(f"{'case':<19}{'peer':<13}{'ms':>10}{'error':>9}{'MiB':>9}")
    for name in arguments.cases:
        peers, exact = cases[name]()
        for peer, call in peers.items():
            milliseconds, memory, result = timed_with_memory(call, exact.is_cuda, arguments.seconds)
            error = (result[:CHECKED_ROWS] / exact - 1).abs().max()
            print(f"{name:<19}{peer:<13}{milliseconds:10.3f}{error:9.1e}{memory:>9}")
            del result
            if arguments.kernels and exact.is_cuda and peer == "torch_knn":
                print_kernels(call)


if __name__ == "__main__":
    main()
