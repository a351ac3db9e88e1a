"""Times IVFIndex on the descriptors, with its recall, beside faiss-cpu where that is installed."""

import argparse
import importlib.util
from collections.abc import Iterator
from functools import partial

import torch
from recall_runs import Work, add_arguments, run_all
from torch import Tensor
from workloads import descriptors

import torch_knn
from torch_knn import IVFIndex, Neighbors

K = 10
LISTS = 1024
PROBES = (1, 2, 4, 8, 12, 14, 16, 32, 64)
CODES = (("float32", None), ("float16", None), ("pq", 64), ("pq", 32), ("pq", 16))


def probes(query: Tensor, corpus: Tensor) -> Iterator[Work]:
    build = partial(IVFIndex.build, corpus, LISTS)
    yield Work("IVFIndex", "build", build)
    index, exact = build(), torch_knn.knn(query, corpus, K)
    for n_probe in PROBES:
        yield Work("IVFIndex", f"{n_probe} probes", partial(index.search, query, K, n_probe), exact)
    yield Work("IVFIndex", "one query", partial(index.search, query[:1], K, 16))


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
        index.add(query[:1])
        yield Work(series, "add 1,000", partial(index.add, query[:1000]))
        yield Work(series, "default build", partial(IVFIndex.build, rows))
        yield Work(series, "default search", partial(IVFIndex.build(rows).search, query, K), exact)


CASES = {
    "probes": probes,
    "storages": storages,
    "scaling": scaling,
    # Last: once loaded, its thread pool slows ours.
    "faiss": faiss_probes,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, list(CASES))
    arguments = parser.parse_args()
    query, corpus = descriptors(arguments.device)
    run_all((work for name in arguments.cases for work in CASES[name](query, corpus)), arguments)


if __name__ == "__main__":
    main()
