"""UMAP, with the quality of each embedding."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from work import OURS, Case, Scores, Work, is_installed
from workloads import descriptors, fashion, fashion_labels

from torch_knn import UMAP, ParametricUMAP, knn

QUALITY_ROWS = 2000
QUALITY_NEIGHBORS = 15


def quality(rows: Tensor, labels: Tensor | None, points: object) -> Scores:
    """Trustworthiness, neighbour recall and label accuracy, of the first rows against all."""
    n, k, count = len(rows), QUALITY_NEIGHBORS, min(len(rows), QUALITY_ROWS)
    embedding = torch.as_tensor(points, device=rows.device)
    ids = torch.arange(n, device=rows.device)
    found = knn(embedding[:count], embedding, k, query_group=ids[:count], corpus_group=ids).indices
    ranks = []
    for own in ids[:count].split(100):
        matrix = torch.cdist(rows[own].double(), rows.double()).scatter(1, own[:, None], torch.inf)
        # From 1, for the nearest other row.
        ranks.append(1 + (matrix[:, None] < matrix.gather(1, found[own])[..., None]).sum(2))
    rank = torch.cat(ranks).double()
    trust = 1 - 2 * (rank - k).relu().sum() / (count * k * (2 * n - 3 * k - 1))
    scores = {"trust": float(trust), "recall": float((rank <= k).double().mean())}
    if labels is not None:
        scores["labels"] = float((labels[found].mode(1).values == labels[:count]).double().mean())
    return scores


def umap_learn(rows: Tensor) -> object:
    """Without a seed, since one would keep it to one thread."""
    from umap import umap_

    return umap_.UMAP().fit_transform(rows.numpy())


def of_fashion(device: str) -> Iterator[Work]:
    rows, model = fashion(device), UMAP(random_state=0, device=device)
    judge = partial(quality, rows, fashion_labels(device))
    yield Work(OURS, partial(model.fit_transform, rows), judge, "from a tensor")
    if rows.is_cuda:
        yield Work(OURS, partial(model.fit_transform, rows.cpu().numpy()), judge, "from NumPy")
    elif is_installed("umap"):
        yield Work("umap-learn", partial(umap_learn, rows), judge)


def of_descriptors(device: str) -> Iterator[Work]:
    rows = descriptors(device)[1]
    yield Work(
        OURS, partial(UMAP(random_state=0).fit_transform, rows), partial(quality, rows, None)
    )


def parametric(device: str) -> Iterator[Work]:
    rows, model = fashion(device), ParametricUMAP(random_state=0)
    judge = partial(quality, rows, fashion_labels(device))
    yield Work(OURS, partial(model.fit_transform, rows), judge)


CASES: dict[str, Case] = {
    "umap": of_fashion,
    "umap-descriptors": of_descriptors,
    "umap-parametric": parametric,
}
