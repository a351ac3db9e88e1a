"""Times approximate graphs and GraphIndex, with their recall, beside pynndescent on the CPU."""

import argparse
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

import torch
from recall_runs import Work, add_arguments, run_all
from torch import Tensor
from workloads import descriptors, fashion, gauss

import torch_knn
from torch_knn import GraphIndex, Neighbors

K = 15
JUDGED_ROWS = 5000
BEAM_WIDTHS = (10, 16, 20, 24, 28, 32, 48, 64, 128)
DATA: dict[str, Callable[[str], Tensor]] = {
    "descriptors": lambda device: descriptors(device)[1],
    "fashion": fashion,
    "gauss-16": lambda device: gauss(1_000_000, 16, device=device),
    "gauss-128": lambda device: gauss(1_000_000, 128, device=device),
}


def exact_start(rows: Tensor) -> Neighbors:
    """The first rows of the exact graph."""
    own = torch.arange(len(rows), device=rows.device)
    return torch_knn.knn(
        rows[:JUDGED_ROWS], rows, K, query_group=own[:JUDGED_ROWS], corpus_group=own
    )


def methods(name: str, rows: Tensor) -> Iterator[Work]:
    exact = exact_start(rows)
    yield Work(name, "forest", partial(torch_knn.forest_graph, rows, K), exact)
    for method in ("nndescent", "ivf", "auto", "exact"):
        if method != "exact" or rows.is_cuda or len(rows) <= 200_000:
            yield Work(name, method, partial(torch_knn.knn_graph, rows, K, method=method), exact)


def pynndescent(name: str, rows: Tensor) -> Iterator[Work]:
    if not rows.is_cpu or importlib.util.find_spec("pynndescent") is None:
        return
    exact = exact_start(rows)
    from pynndescent import NNDescent

    def graph(length: int) -> Neighbors:
        model = NNDescent(rows.numpy(), n_neighbors=length, n_jobs=torch.get_num_threads())
        indices, distances = (torch.from_numpy(part[:, 1 : K + 1]) for part in model.neighbor_graph)
        return Neighbors(distances, indices)

    # Longer lists are how it gains recall.
    for length in (K + 1, K + 5, K + 9):
        yield Work(name, f"pynndescent {length}", partial(graph, length), exact)


def index(device: str) -> Iterator[Work]:
    query, corpus = descriptors(device)
    yield Work("GraphIndex", "build", partial(GraphIndex.build, corpus))
    built, exact = GraphIndex.build(corpus), torch_knn.knn(query, corpus, 10)
    for width in BEAM_WIDTHS:
        yield Work("GraphIndex", f"beam {width}", partial(built.search, query, 10, width), exact)
    yield Work("GraphIndex", "default", partial(built.search, query, 10), exact)
    yield Work("GraphIndex", "one query", partial(built.search, query[:1], 10))


def works(arguments: argparse.Namespace) -> Iterator[Work]:
    for name in arguments.cases:
        if name == "index":
            yield from index(arguments.device)
            continue
        rows = DATA[name](arguments.device)[: arguments.rows]
        yield from methods(name, rows)
        yield from pynndescent(name, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, [*DATA, "index"])
    parser.add_argument("--rows", type=int, help="build the graphs of only so many rows")
    arguments = parser.parse_args()
    run_all(works(arguments), arguments)


if __name__ == "__main__":
    main()
