"""The searches that are compared. Each takes a case and returns a call that gives indices."""

import importlib.util
import math
from collections.abc import Callable

import numpy as np
import torch
from cases import Case
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

import torch_knn

Call = Callable[[], Tensor]


class UnsupportedError(Exception):
    """The peer is not installed, or cannot run this case."""


def ours(case: Case) -> Call:
    query = case.query.detach().requires_grad_(case.backward)

    def call() -> Tensor:
        if case.corpus is None:
            found = torch_knn.knn_graph(query, case.k, case.metric)
        else:
            found = torch_knn.knn(
                query, case.corpus, case.k, case.metric, corpus_mask=case.corpus_mask
            )
        if case.backward:
            torch.autograd.grad(found.distances.sum(), query)
        return found.indices

    return call


def cdist_topk(case: Case) -> Call:
    if case.query.shape[-2] * case.rows.shape[-2] > (10**11 if case.query.is_cuda else 10**10):
        raise UnsupportedError
    query = case.query.detach().requires_grad_(case.backward)
    chunk = max(1, 2**30 // case.rows.shape[:-1].numel())

    def call() -> Tensor:
        q, x = query, query if case.corpus is None else case.corpus
        if case.metric == "cosine":
            q, x = normalize(q, dim=-1), normalize(x, dim=-1)
        parts = []
        for first in range(0, q.shape[-2], chunk):
            matrix = torch.cdist(q[..., first : first + chunk, :], x)
            if case.corpus_mask is not None:
                matrix.masked_fill_(~case.corpus_mask, math.inf)
            parts.append(matrix.topk(case.k + (case.corpus is None), largest=False))
        if case.backward:
            torch.autograd.grad([part.values[..., -case.k :].sum() for part in parts], query)
        return torch.cat([part.indices[..., -case.k :] for part in parts], -2)

    return call


def _cpu_arrays(case: Case, package: str) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    plain = case.metric == "euclidean" and case.corpus_mask is None and case.query.is_cpu
    if not plain or importlib.util.find_spec(package) is None:
        raise UnsupportedError
    return case.query.numpy(), case.rows.numpy()


def _others(case: Case, search: Callable[[int], NDArray[np.int64]]) -> Call:
    """For a graph, these peers find each row itself first."""
    return lambda: torch.as_tensor(search(case.k + (case.corpus is None)))[:, -case.k :]


def faiss_cpu(case: Case) -> Call:
    query, corpus = _cpu_arrays(case, "faiss")
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    return _others(case, lambda k: faiss.knn(query, corpus, k)[1])


def scikit_learn(case: Case) -> Call:
    query, corpus = _cpu_arrays(case, "sklearn")
    from sklearn.neighbors import NearestNeighbors

    model = NearestNeighbors(n_jobs=torch.get_num_threads())
    return _others(case, lambda k: model.fit(corpus).kneighbors(query, k)[1])


def scipy_tree(case: Case) -> Call:
    query, corpus = _cpu_arrays(case, "scipy")
    from scipy.spatial import KDTree

    threads = torch.get_num_threads()
    return _others(case, lambda k: KDTree(corpus).query(query, k, workers=threads)[1])


PEERS: dict[str, Callable[[Case], Call]] = {
    "torch_knn": ours,
    "cdist+topk": cdist_topk,
    "scikit-learn": scikit_learn,
    "scipy": scipy_tree,
    # Last: once loaded, its BLAS slows scikit-learn.
    "faiss-cpu": faiss_cpu,
}
