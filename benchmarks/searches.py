"""Exact searches, with their recall against float64."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from search_peers import Problem, peers_for
from torch import Tensor
from torch.nn.functional import normalize
from work import OURS, Case, Scores, Work
from workloads import descriptors, fashion, gauss, patches, surface

from torch_knn import knn_streamed

RECALL_QUERIES = 1000


def recall(problem: Problem, indices: Tensor) -> Scores:
    """The share of neighbours within the k-th float64 distance, over a sample of the first item."""
    query, corpus, indices = (
        t if t.dim() == 2 else t[0] for t in (problem.query, problem.rows, indices)
    )
    query, corpus = query.double(), corpus.double()
    if problem.metric == "cosine":
        query, corpus = normalize(query), normalize(corpus)
    centre = corpus.median(0).values
    query, corpus = query - centre, corpus - centre
    sample = torch.linspace(0, len(query) - 1, RECALL_QUERIES, device=query.device).long()
    hits = []
    for rows in sample.split(100):
        # A product would lose the digits that tell near points of a cloud apart.
        is_cloud = corpus.shape[1] <= 8
        matrix = (
            (query[rows, None] - corpus).norm(dim=2)
            if is_cloud
            else torch.cdist(query[rows], corpus)
        )
        if problem.corpus is None:
            matrix.scatter_(1, rows[:, None], math.inf)
        if problem.corpus_mask is not None:
            matrix.masked_fill_(~problem.corpus_mask, math.inf)
        kth = matrix.topk(problem.k, largest=False).values[:, -1:]
        # Pairs that float32 cannot tell apart count as ties.
        hits.append(matrix.gather(1, indices[rows]) <= kth * (1 + 1e-6))
    return {"recall": torch.cat(hits).double().mean().item()}


def _sorted(device: str) -> Problem:
    query, corpus = descriptors(device)
    axis = torch.linalg.eigh(corpus.T.cov()).eigenvectors[:, -1]
    return Problem(query, corpus[(corpus @ axis).argsort()], 10)


def _offset(device: str) -> Problem:
    query, corpus = descriptors(device)
    return Problem(query + 1000, corpus + 1000, 10)


def _outlier(device: str) -> Problem:
    query, corpus = descriptors(device)
    return Problem(query, torch.cat([corpus[:1] * 1e6, corpus[1:]]), 10)


def _masked(device: str) -> Problem:
    query, corpus = descriptors(device)
    return Problem(query, corpus, 10, corpus_mask=gauss(len(corpus), device=device) > 0)


def _identical(device: str) -> Problem:
    query, corpus = (rows.clone() for rows in descriptors(device))
    query[::10] = corpus[::10] = corpus[1].clone()
    return Problem(query, corpus, 10)


def _patches(device: str) -> Problem:
    corpus = patches(device)
    return Problem(corpus[gauss(len(corpus), device=device).argsort()[:10_000]], corpus, 10)


def _cloud(device: str, change: Callable[[Tensor], Tensor]) -> Problem:
    return Problem(change(surface(1_000_000, device)), None, 16)


def _gauss(queries: int, rows: int, width: int, device: str) -> Problem:
    return Problem(
        gauss(queries, width, device=device, seed=1), gauss(rows, width, device=device), 10
    )


PROBLEMS: dict[str, Callable[[str], Problem]] = {
    "descriptors": lambda device: Problem(*descriptors(device), 10),
    "descriptors-k100": lambda device: Problem(*descriptors(device), 100),
    "fashion-graph": lambda device: Problem(fashion(device), None, 15),
    "descriptors-graph": lambda device: Problem(descriptors(device)[1], None, 15),
    "gauss-768": lambda device: _gauss(10_000, 1_000_000, 768, device),
    "train": lambda device: Problem(gauss(8192, 128, device=device), None, 16, backward=True),
    "train-batched": lambda device: Problem(
        gauss(32, 1024, 64, device=device), None, 20, backward=True
    ),
    "train-clouds": lambda device: Problem(
        gauss(32, 2048, 3, device=device), None, 20, backward=True
    ),
    "one-query": lambda device: Problem(descriptors(device)[0][:1], descriptors(device)[1], 10),
    "surface-graph": lambda device: Problem(surface(1_000_000, device), None, 16),
    "sorted": _sorted,
    "offset": _offset,
    "outlier": _outlier,
    "cosine": lambda device: Problem(*descriptors(device), 10, "cosine"),
    "masked": _masked,
    "identical": _identical,
    "patches": _patches,
    "cloud-uneven": lambda device: _cloud(
        device, lambda x: x * (3 * gauss(len(x), 1, device=device)).exp()
    ),
    "cloud-flat": lambda device: _cloud(device, lambda x: x * x.new_tensor([1, 1, 1e-7])),
    "cloud-collinear": lambda device: _cloud(device, lambda x: x[:, :1] * x.new_tensor([1, 2, 3])),
    "cloud-duplicates": lambda device: _cloud(device, lambda x: x.round()),
    "cloud-map": lambda device: _cloud(device, lambda x: 100 * x + x.new_tensor([5e5, 6e6, 0])),
    "gauss-graph": lambda device: Problem(gauss(1_000_000, 128, device=device), None, 15),
    "patches-graph": lambda device: Problem(patches(device), None, 15),
    "small-gauss": lambda device: _gauss(1000, 100_000, 128, device),
    "small-surface": lambda device: Problem(surface(200_000, device), None, 16),
}


def compare(make: Callable[[str], Problem], device: str) -> Iterator[Work]:
    problem = make(device)
    for name, peer in peers_for(problem):
        yield Work(name, peer(problem), partial(recall, problem))


def streamed(device: str) -> Iterator[Work]:
    """4 GB in eight parts, with the copies and the searches also on their own."""
    query, rows = gauss(10_000, 128, device=device, seed=1), gauss(8_000_000, 128, device=device)
    parts = rows.split(1_000_000)
    yield Work(OURS, partial(knn_streamed, query, parts, 10), setting="parts on the device")
    for place, host in (("pageable", rows.cpu()), ("pinned", rows.cpu().pin_memory())):
        yield Work("PyTorch", partial(host.to, device), setting=f"copy from {place}")
        yield Work(OURS, partial(knn_streamed, query, host.split(1_000_000), 10), setting=place)


CASES: dict[str, Case] = {name: partial(compare, make) for name, make in PROBLEMS.items()}
CASES["streamed"] = streamed
