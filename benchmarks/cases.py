"""What is timed. A case builds its data only when it is run."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from workloads import descriptors, fashion, gauss, patches, surface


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


def _cloud(change: Callable[[Tensor], Tensor]) -> Case:
    return Case(change(surface(1_000_000, "cuda")), None, 16)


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
    "train-clouds": lambda: Case(gauss(32, 2048, 3, device="cuda"), None, 20, backward=True),
    "one-query": lambda: Case(descriptors("cuda")[0][:1], descriptors("cuda")[1], 10),
    "surface-graph": lambda: Case(surface(1_000_000, "cuda"), None, 16),
    "sorted": _sorted,
    "offset": _offset,
    "outlier": _outlier,
    "cosine": lambda: Case(*descriptors("cuda"), 10, "cosine"),
    "masked": _masked,
    "identical": _identical,
    "patches": _patches,
    "cloud-uneven": lambda: _cloud(lambda x: x * (3 * gauss(len(x), 1, device="cuda")).exp()),
    "cloud-flat": lambda: _cloud(lambda x: x * x.new_tensor([1, 1, 1e-7])),
    "cloud-collinear": lambda: _cloud(lambda x: x[:, :1] * x.new_tensor([1, 2, 3])),
    "cloud-duplicates": lambda: _cloud(lambda x: x.round()),
    "cloud-map": lambda: _cloud(lambda x: 100 * x + x.new_tensor([5e5, 6e6, 0])),
}

CPU_CASES: dict[str, Callable[[], Case]] = {
    "cpu-gauss": lambda: _gauss(1000, 100_000, 128, "cpu"),
    "cpu-surface": lambda: Case(surface(200_000, "cpu"), None, 16),
}
