"""The exact searches that are compared. Each turns a problem into a call that gives indices."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize
from work import OURS, is_installed

import torch_knn

Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Problem:
    query: Tensor
    corpus: Tensor | None  # None for the graph of `query`.
    k: int
    metric: str = "euclidean"
    corpus_mask: Tensor | None = None
    backward: bool = False
    groups: tuple[Tensor, Tensor] | None = None  # Of the queries and the rows.
    same_group: bool = False

    @property
    def rows(self) -> Tensor:
        return self.query if self.corpus is None else self.corpus

    def excluded_by_group(self, queries: Tensor | slice) -> Tensor:
        assert self.groups is not None
        return (self.groups[0][queries, None] == self.groups[1]) != self.same_group


def ours(problem: Problem) -> Call:
    query = problem.query.detach().requires_grad_(problem.backward)
    query_group, corpus_group = problem.groups or (None, None)

    def call() -> Tensor:
        if problem.corpus is None:
            found = torch_knn.knn_graph(query, problem.k, problem.metric)
        else:
            found = torch_knn.knn(
                query,
                problem.corpus,
                problem.k,
                problem.metric,
                corpus_mask=problem.corpus_mask,
                query_group=query_group,
                corpus_group=corpus_group,
                same_group=problem.same_group,
            )
        if problem.backward:
            torch.autograd.grad(found.distances.sum(), query)
        return found.indices

    return call


def distance_matrix(query: Tensor, rows: Tensor, metric: str) -> Tensor:
    """By a product. Under cosine the rows must be unit vectors, and bits must be floats."""
    if metric == "inner_product" or (metric == "cosine" and query.dtype == torch.bfloat16):
        return -query @ rows.mT
    if metric not in ("hamming", "jaccard"):
        return torch.cdist(query, rows)
    shared, total = query @ rows.mT, query.sum(-1, keepdim=True) + rows.sum(-1)
    return total - 2 * shared if metric == "hamming" else 1 - shared / (total - shared)


def cdist_topk(problem: Problem) -> Call:
    query = problem.query.detach().requires_grad_(problem.backward)
    chunk = max(1, 2**30 // problem.rows.shape[:-1].numel())

    def call() -> Tensor:
        q, x = query, query if problem.corpus is None else problem.corpus
        if problem.metric == "cosine":
            q, x = normalize(q, dim=-1), normalize(x, dim=-1)
        if q.dtype == torch.bool:
            q, x = q.half(), x.half()
        parts = []
        for first in range(0, q.shape[-2], chunk):
            matrix = distance_matrix(q[..., first : first + chunk, :], x, problem.metric)
            if problem.groups is not None:
                matrix.masked_fill_(
                    problem.excluded_by_group(slice(first, first + chunk)), math.inf
                )
            if problem.corpus_mask is not None:
                matrix.masked_fill_(~problem.corpus_mask, math.inf)
            parts.append(matrix.topk(problem.k + (problem.corpus is None), largest=False))
        if problem.backward:
            torch.autograd.grad([part.values[..., -problem.k :].sum() for part in parts], query)
        return torch.cat([part.indices[..., -problem.k :] for part in parts], -2)

    return call


def flashlib(problem: Problem) -> Call:
    """It has no backward, so the neighbours are gathered for that."""
    from flashlib import flash_knn

    query = problem.query.detach().requires_grad_(problem.backward)

    def call() -> Tensor:
        k = problem.k + (problem.corpus is None)
        indices: Tensor = flash_knn(problem.query, problem.rows, k)[1][..., -problem.k :].long()
        if problem.backward:
            batch = torch.arange(len(query), device=query.device).view(-1, 1, 1)
            rows = query[indices] if query.dim() == 2 else query[batch, indices]
            torch.autograd.grad((query.unsqueeze(-2) - rows).norm(dim=-1).sum(), query)
        return indices

    return call


def _others(problem: Problem, search: Callable[[int], NDArray[np.int64]]) -> Call:
    """For a graph, these peers find each row itself first."""
    return lambda: torch.as_tensor(search(problem.k + (problem.corpus is None)))[:, -problem.k :]


def faiss_cpu(problem: Problem) -> Call:
    query, corpus = problem.query.numpy(), problem.rows.numpy()
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    return _others(problem, lambda k: faiss.knn(query, corpus, k)[1])


def scikit_learn(problem: Problem) -> Call:
    query, corpus = problem.query.numpy(), problem.rows.numpy()
    from sklearn.neighbors import NearestNeighbors

    model = NearestNeighbors(n_jobs=torch.get_num_threads())
    return _others(problem, lambda k: model.fit(corpus).kneighbors(query, k)[1])


def scipy_tree(problem: Problem) -> Call:
    query, corpus = problem.query.numpy(), problem.rows.numpy()
    from scipy.spatial import KDTree

    threads = torch.get_num_threads()
    return _others(problem, lambda k: KDTree(corpus).query(query, k, workers=threads)[1])


def peers_for(problem: Problem) -> Iterator[tuple[str, Callable[[Problem], Call]]]:
    yield OURS, ours
    on_gpu = problem.query.is_cuda
    if problem.query.shape[-2] * problem.rows.shape[-2] <= (10**11 if on_gpu else 10**10):
        yield "PyTorch", cdist_topk
    has_labels = problem.corpus_mask is not None or problem.groups is not None
    if problem.metric != "euclidean" or has_labels or problem.query.dtype != torch.float32:
        return
    if on_gpu and is_installed("flashlib"):
        yield "FlashLib", flashlib
    if not on_gpu and not problem.backward:
        yield from (("scikit-learn", scikit_learn), ("SciPy", scipy_tree))
        # Last: once loaded, its BLAS slows scikit-learn.
        if is_installed("faiss"):
            yield "faiss-cpu", faiss_cpu
