"""What is timed. A case builds its data only when it is run."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from workloads import descriptors, fashion, gauss, patches


@dataclass(frozen=True)
class Case:
    query: Tensor
    corpus: Tensor | None  # None for the graph of `query`.
    k: int
    metric: str = "euclidean"
    corpus_mask: Tensor | None = None
    backward: bool = False

    @property
    def rows(self) -> Tensor:
        return self.query if self.corpus is None else self.corpus


def _sorted() -> Case:
    query, corpus = descriptors("cuda")
    axis = torch.linalg.eigh(corpus.T.cov()).eigenvectors[:, -1]
    return Case(query, corpus[(corpus @ axis).argsort()], 10)


def _offset() -> Case:
    query, corpus = descriptors("cuda")
    return Case(query + 1000, corpus + 1000, 10)


def _outlier() -> Case:
    query, corpus = descriptors("cuda")
    return Case(query, torch.cat([corpus[:1] * 1e6, corpus[1:]]), 10)


def _masked() -> Case:
    query, corpus = descriptors("cuda")
    return Case(query, corpus, 10, corpus_mask=gauss(len(corpus), device="cuda") > 0)


def _identical() -> Case:
    query, corpus = (rows.clone() for rows in descriptors("cuda"))
    query[::10] = corpus[::10] = corpus[1].clone()
    return Case(query, corpus, 10)


def _patches() -> Case:
    corpus = patches("cuda")
    return Case(corpus[gauss(len(corpus), device="cuda").argsort()[:10_000]], corpus, 10)


def _gauss(queries: int, rows: int, width: int, device: str) -> Case:
    return Case(gauss(queries, width, device=device, seed=1), gauss(rows, width, device=device), 10)


CUDA_CASES: dict[str, Callable[[], Case]] = {
    "descriptors": lambda: Case(*descriptors("cuda"), 10),
    "descriptors-k100": lambda: Case(*descriptors("cuda"), 100),
    "fashion-graph": lambda: Case(fashion("cuda"), None, 15),
    "descriptors-graph": lambda: Case(descriptors("cuda")[1], None, 15),
    "gauss-768": lambda: _gauss(10_000, 1_000_000, 768, "cuda"),
    "train": lambda: Case(gauss(8192, 128, device="cuda"), None, 16, backward=True),
    "train-batched": lambda: Case(gauss(32, 1024, 64, device="cuda"), None, 20, backward=True),
    "sorted": _sorted,
    "offset": _offset,
    "outlier": _outlier,
    "cosine": lambda: Case(*descriptors("cuda"), 10, "cosine"),
    "masked": _masked,
    "identical": _identical,
    "patches": _patches,
}

CPU_CASES: dict[str, Callable[[], Case]] = {
    "cpu-gauss": lambda: _gauss(1000, 100_000, 128, "cpu"),
}
