"""Exact searches, with their recall against float64."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from search_peers import Problem, distance_matrix, ours, peers_for
from torch import Tensor
from torch.nn.functional import normalize
from work import OURS, Case, Scores, Work
from workloads import (
    bits,
    blobs,
    descriptors,
    embeddings,
    fashion,
    gauss,
    half_zero,
    manifold,
    patches,
    surface,
)

from torch_knn import diagnostics, knn_streamed

RECALL_QUERIES = 1000
BLOB_SPREADS = (0.1, 0.01, 0.001, 0.0001)
FEW_QUERIES = (1, 8, 32, 128)


def recall(problem: Problem, indices: Tensor) -> Scores:
    """The share of neighbours within the k-th float64 distance, over a sample of the first item."""
    query, corpus, indices = (
        t if t.dim() == 2 else t[0] for t in (problem.query, problem.rows, indices)
    )
    query, corpus = query.double(), corpus.double()
    if problem.metric == "cosine":
        query, corpus = normalize(query), normalize(corpus)
    if problem.metric in ("euclidean", "cosine"):
        centre = corpus.median(0).values
        query, corpus = query - centre, corpus - centre
    count = min(len(query), RECALL_QUERIES)
    sample = torch.linspace(0, len(query) - 1, count, device=query.device).long()
    hits = []
    for rows in sample.split(100):
        # A product would lose the digits that tell near points of a cloud apart.
        is_cloud = corpus.shape[1] <= 8
        matrix = (
            (query[rows, None] - corpus).norm(dim=2)
            if is_cloud
            else distance_matrix(query[rows], corpus, problem.metric)
        )
        if problem.corpus is None:
            matrix.scatter_(1, rows[:, None], math.inf)
        if problem.corpus_mask is not None:
            matrix.masked_fill_(~problem.corpus_mask, math.inf)
        if problem.groups is not None:
            matrix.masked_fill_(problem.excluded_by_group(rows), math.inf)
        kth = matrix.topk(problem.k, largest=False).values[:, -1:]
        # Pairs that float32 cannot tell apart count as ties.
        hits.append(matrix.gather(1, indices[rows]) <= kth + 1e-6 * kth.abs())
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


def _masked(share: float, device: str) -> Problem:
    query, corpus = descriptors(device)
    return Problem(query, corpus, 10, corpus_mask=bits(len(corpus), 1, share, device)[:, 0])


def _groups(device: str) -> Problem:
    query, corpus = descriptors(device)
    own, others = (torch.arange(len(rows), device=device) % 1000 for rows in (query, corpus))
    return Problem(query, corpus, 10, groups=(own, others))


def _float64(device: str) -> Problem:
    query, corpus = descriptors(device)
    return Problem(query[:2000].double(), corpus.double(), 10)


def _drawn(draw: Callable[[int, int], Tensor], metric: str = "euclidean") -> Problem:
    """`draw` takes a number of rows and a seed."""
    return Problem(draw(10_000, 1), draw(1_000_000, 0), 10, metric)


def _blobs(spread: float, count: int, device: str) -> Problem:
    return _drawn(lambda rows, seed: blobs(rows, 128, spread, device, seed, count))


def _bits(metric: str, device: str) -> Problem:
    return _drawn(lambda rows, seed: bits(rows, 1024, 0.5, device, seed), metric)


def _identical(device: str) -> Problem:
    query, corpus = (rows.clone() for rows in descriptors(device))
    query[::10] = corpus[::10] = corpus[1].clone()
    return Problem(query, corpus, 10)


def _patches(device: str) -> Problem:
    corpus = patches(device)
    return Problem(corpus[gauss(len(corpus), device=device).argsort()[:10_000]], corpus, 10)


def _cloud(device: str, change: Callable[[Tensor], Tensor]) -> Problem:
    return Problem(change(surface(1_000_000, device)), None, 16)


def _gauss(queries: int, rows: int, width: int, device: str, k: int = 10) -> Problem:
    return Problem(
        gauss(queries, width, device=device, seed=1), gauss(rows, width, device=device), k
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
    "masked": partial(_masked, 0.5),
    "strict-mask": partial(_masked, 0.01),
    "groups": _groups,
    "own-group": lambda device: replace(_groups(device), same_group=True),
    "float64": _float64,
    "hamming": partial(_bits, "hamming"),
    "jaccard": partial(_bits, "jaccard"),
    "embeddings": lambda device: Problem(*embeddings(device), 10),
    **{f"blobs-{spread}": partial(_blobs, spread, 10) for spread in BLOB_SPREADS},
    "many-blobs": partial(_blobs, 0.001, 200),
    "train-blobs": lambda device: Problem(blobs(8192, 128, 0.01, device), None, 16, backward=True),
    "manifold": lambda device: _drawn(lambda rows, seed: manifold(rows, 128, device, seed)),
    "zeros-and-ones": lambda device: _drawn(
        lambda rows, seed: bits(rows, 128, 0.03, device, seed).float()
    ),
    "zero-rows": lambda device: Problem(
        gauss(10_000, 128, device=device, seed=1), half_zero(1_000_000, 128, device), 10
    ),
    "nearest-of-many": lambda device: _gauss(256, 65_536, 256, device, k=1),
    "nearest-of-few": lambda device: _gauss(16_384, 512, 64, device, k=1),
    "new-codebook": lambda device: Problem(
        gauss(65_536, 256, device=device, seed=1),
        gauss(8192, 256, device=device).div(2**0.5).erf() / 8192,
        1,
    ),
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


def few_queries(metric: str, device: str) -> Iterator[Work]:
    rows = gauss(1_000_000, 768, device=device).bfloat16()
    for count in FEW_QUERIES:
        problem = Problem(gauss(count, 768, device=device, seed=1).bfloat16(), rows, 10, metric)
        for name, peer in peers_for(problem):
            yield Work(name, peer(problem), partial(recall, problem), f"{count:3} queries")


def without_wgmma(device: str) -> Iterator[Work]:
    """`descriptors` on the kernels that every GPU but Hopper takes."""
    problem = PROBLEMS["descriptors"](device)
    search = ours(problem)

    def call() -> Tensor:
        diagnostics.pose_as("A100")
        try:
            return search()
        finally:
            diagnostics.pose_as(None)

    yield Work(OURS, call, partial(recall, problem))


def streamed(device: str) -> Iterator[Work]:
    """4 GB in eight parts, with the copies and the searches also on their own."""
    query, rows = gauss(10_000, 128, device=device, seed=1), gauss(8_000_000, 128, device=device)
    parts = rows.split(1_000_000)
    yield Work(OURS, partial(knn_streamed, query, parts, 10), setting="parts on the device")
    for place, host in (("pageable", rows.cpu()), ("pinned", rows.cpu().pin_memory())):
        yield Work("PyTorch", partial(host.to, device), setting=f"copy from {place}")
        yield Work(OURS, partial(knn_streamed, query, host.split(1_000_000), 10), setting=place)


CASES: dict[str, Case] = {name: partial(compare, make) for name, make in PROBLEMS.items()}
CASES["few-queries"] = partial(few_queries, "inner_product")
CASES["few-queries-cosine"] = partial(few_queries, "cosine")
CASES["descriptors-mma"] = without_wgmma
CASES["streamed"] = streamed
