"""Times IVFIndex on the descriptors, with its recall, beside faiss-cpu where that is installed."""

import argparse
import importlib.util
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from timing import describe_machine, print_kernels, timed_with_memory
from torch import Tensor
from workloads import descriptors

import torch_knn
from torch_knn import IVFIndex, Neighbors

K = 10
LISTS = 1024
PROBES = (1, 2, 4, 8, 12, 14, 16, 32, 64)
CODES = (("float32", None), ("float16", None), ("pq", 64), ("pq", 32), ("pq", 16))


@dataclass(frozen=True)
class Work:
    series: str
    setting: str
    call: Callable[[], object]
    exact: Neighbors | None = None  # For a search.


@dataclass(frozen=True)
class Figure:
    series: str
    setting: str
    milliseconds: float
    recall: float | None


def probes(query: Tensor, corpus: Tensor) -> Iterator[Work]:
    build = partial(IVFIndex.build, corpus, LISTS)
    yield Work("torch_knn", "build", build)
    index, exact = build(), torch_knn.knn(query, corpus, K)
    for n_probe in PROBES:
        yield Work(
            "torch_knn", f"{n_probe} probes", partial(index.search, query, K, n_probe), exact
        )
    yield Work("torch_knn", "one query", partial(index.search, query[:1], K, 16))


def faiss_probes(query: Tensor, corpus: Tensor) -> Iterator[Work]:
    if not corpus.is_cpu or importlib.util.find_spec("faiss") is None:
        return
    exact = torch_knn.knn(query, corpus, K)
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    index = faiss.index_factory(corpus.shape[1], f"IVF{LISTS},Flat")

    def build() -> None:
        index.reset()
        index.quantizer.reset()
        index.train(corpus.numpy())
        index.add(corpus.numpy())

    def search(rows: Tensor, n_probe: int) -> Neighbors:
        index.nprobe = n_probe
        squares, ids = index.search(rows.numpy(), K)
        return Neighbors(torch.from_numpy(squares).sqrt(), torch.from_numpy(ids))

    yield Work("faiss-cpu", "build", build)
    for n_probe in PROBES:
        yield Work("faiss-cpu", f"{n_probe} probes", partial(search, query, n_probe), exact)
    yield Work("faiss-cpu", "one query", partial(search, query[:1], 16))


def storages(query: Tensor, corpus: Tensor) -> Iterator[Work]:
    exact = torch_knn.knn(query, corpus, K)
    for storage, pq_dim in CODES:
        build = partial(IVFIndex.build, corpus, storage=storage, pq_dim=pq_dim)
        index = build()
        series = f"{storage}, {sum(part.nbytes for part in index.buffers()) / len(index):.0f} B"
        yield Work(series, "build", build)
        yield Work(series, "alone", partial(index.search, query, K), exact)
        yield Work(series, "with corpus", partial(index.search, query, K, corpus=corpus), exact)


def scaling(query: Tensor, corpus: Tensor) -> Iterator[Work]:
    """Noisy copies of the corpus stand for a larger one."""
    for copies in (1, 3, 10):
        rows = corpus.repeat(copies, 1)
        rows[len(corpus) :].add_(torch.randn_like(rows[len(corpus) :]), alpha=0.01)
        series, exact = f"{len(rows):,} rows", torch_knn.knn(query, rows, K)
        yield Work(series, "build", partial(IVFIndex.build, rows, LISTS))
        index = IVFIndex.build(rows, LISTS)
        yield Work(series, "16 probes", partial(index.search, query, K, 16), exact)
        yield Work(series, "add 1,000", partial(index.add, query[:1000]))
        yield Work(series, "default build", partial(IVFIndex.build, rows))
        yield Work(series, "default search", partial(IVFIndex.build(rows).search, query, K), exact)


def graph(_: Tensor, corpus: Tensor) -> Iterator[Work]:
    call = partial(torch_knn.knn_graph, corpus, 15)
    yield Work("knn_graph", "ivf", partial(call, method="ivf"), call())


CASES = {
    "probes": probes,
    "storages": storages,
    "scaling": scaling,
    "graph": graph,
    # Last: once loaded, its thread pool slows ours.
    "faiss": faiss_probes,
}


def measure(work: Work, arguments: argparse.Namespace) -> Figure:
    on_gpu = arguments.device != "cpu"
    milliseconds, memory, result = timed_with_memory(work.call, on_gpu, arguments.seconds)
    recall = None
    if work.exact is not None and isinstance(result, Neighbors):
        recall = torch_knn.recall(result, work.exact)
    shown = "-" if recall is None else f"{recall:.4f}"
    print(f"{work.series:<19}{work.setting:<15}{milliseconds:10.3f}{shown:>9}{memory:>9}")
    if arguments.kernels and on_gpu:
        print_kernels(work.call)
    return Figure(work.series, work.setting, milliseconds, recall)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent on each figure")
    parser.add_argument("--kernels", action="store_true", help="also list our kernels' times")
    parser.add_argument("--json", type=Path, help="a file for the figures, for plot_recall.py")
    arguments = parser.parse_args()

    print(describe_machine())
    print(f"{'index':<19}{'work':<15}{'ms':>10}{'recall':>9}{'MiB':>9}")
    query, corpus = descriptors(arguments.device)
    works = (work for name in arguments.cases for work in CASES[name](query, corpus))
    figures = [asdict(measure(work, arguments)) for work in works]
    if arguments.json:
        arguments.json.write_text(json.dumps({"device": arguments.device, "figures": figures}))


if __name__ == "__main__":
    main()
