"""Approximate graphs, with the recall of their first rows."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from work import OURS, Case, Work, is_installed, recall_against
from workloads import descriptors, fashion, gauss

import torch_knn
from torch_knn import Neighbors

K = 15
JUDGED_ROWS = 5000
DATA: dict[str, Callable[[str], Tensor]] = {
    "graphs-descriptors": lambda device: descriptors(device)[1],
    "graphs-small": lambda device: descriptors(device)[1][:200_000],
    "graphs-fashion": fashion,
    "graphs-gauss-16": lambda device: gauss(1_000_000, 16, device=device),
    "graphs-gauss-128": lambda device: gauss(1_000_000, 128, device=device),
}


def exact_start(rows: Tensor) -> Neighbors:
    """The first rows of the exact graph."""
    own = torch.arange(len(rows), device=rows.device)
    return torch_knn.knn(
        rows[:JUDGED_ROWS], rows, K, query_group=own[:JUDGED_ROWS], corpus_group=own
    )


def pynndescent(rows: Tensor, length: int) -> Neighbors:
    from pynndescent import NNDescent

    model = NNDescent(rows.numpy(), n_neighbors=length, n_jobs=torch.get_num_threads())
    indices, distances = (torch.from_numpy(part[:, 1 : K + 1]) for part in model.neighbor_graph)
    return Neighbors(distances, indices)


def methods(make: Callable[[str], Tensor], device: str) -> Iterator[Work]:
    rows = make(device)
    judge = recall_against(exact_start(rows))
    yield Work(OURS, partial(torch_knn.forest_graph, rows, K), judge, "forest")
    for method in ("nndescent", "ivf", "auto", "exact"):
        if method != "exact" or rows.is_cuda or len(rows) <= 200_000:
            yield Work(OURS, partial(torch_knn.knn_graph, rows, K, method=method), judge, method)
    if rows.is_cpu and is_installed("pynndescent"):
        # Longer lists are how it gains recall.
        for length in (K + 1, K + 5, K + 9):
            yield Work(
                "pynndescent", partial(pynndescent, rows, length), judge, f"lists of {length}"
            )


CASES: dict[str, Case] = {name: partial(methods, make) for name, make in DATA.items()}
