"""UMAP, with the quality of each embedding."""

from collections.abc import Iterator
from functools import partial

import torch
from scipy import sparse
from torch import Tensor
from work import OURS, Case, Scores, Work, is_installed
from workloads import descriptors, documents, fashion, fashion_labels, gauss

from torch_knn import UMAP, ParametricUMAP, knn, knn_graph, umap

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


def umap_learn(rows: object, **options: object) -> object:
    """Without a seed, since one would keep it to one thread."""
    from umap import umap_

    return umap_.UMAP(**options).fit_transform(rows)


def of_fashion(device: str) -> Iterator[Work]:
    rows, model = fashion(device), UMAP(random_state=0, device=device)
    judge = partial(quality, rows, fashion_labels(device))
    yield Work(OURS, partial(model.fit_transform, rows), judge, "from a tensor")
    if rows.is_cuda:
        yield Work(OURS, partial(model.fit_transform, rows.cpu().numpy()), judge, "from NumPy")
    elif is_installed("umap"):
        yield Work("umap-learn", partial(umap_learn, rows.numpy()), judge)


def of_descriptors(device: str) -> Iterator[Work]:
    rows = descriptors(device)[1]
    yield Work(
        OURS, partial(UMAP(random_state=0).fit_transform, rows), partial(quality, rows, None)
    )


def parametric(device: str) -> Iterator[Work]:
    rows, model = fashion(device), ParametricUMAP(random_state=0)
    judge = partial(quality, rows, fashion_labels(device))
    yield Work(OURS, partial(model.fit_transform, rows), judge)


def differentiated(rows: Tensor, anchor: Tensor | None) -> Tensor:
    """`embed` and its backward."""
    layout = umap.embed(rows.requires_grad_(), anchor=anchor)
    torch.autograd.grad(layout.square().sum(), rows)
    return layout.detach()


def training_step(device: str) -> Iterator[Work]:
    """From the last step's layout, after an optimiser has changed each column's weight by 1%."""
    rows, labels = fashion(device)[:8192], fashion_labels(device)[:8192]
    anchor = umap.embed(rows, anchor=umap.embed(rows))
    changed = rows * (1 + 0.01 * gauss(rows.shape[1], device=device).sign())
    yield Work(OURS, partial(differentiated, changed, anchor), partial(quality, rows, labels))


def with_gradient(device: str) -> Iterator[Work]:
    rows = fashion(device)
    judge = partial(quality, rows, fashion_labels(device))
    yield Work(OURS, partial(differentiated, rows.clone(), None), judge)


def radius_correlation(rows: Tensor, points: object) -> float:
    """Between the local radii of the data and those of its embedding."""
    searches = (knn_graph(x, 14) for x in (rows, torch.as_tensor(points, device=rows.device)))
    radii = torch.stack([umap.local_radii(f.distances, *umap.fuzzy_graph(*f)) for f in searches])
    return float(radii[:, radii.isfinite().all(0)].corrcoef()[0, 1])


def densmap(device: str) -> Iterator[Work]:
    rows, model = fashion(device), UMAP(densmap=True, random_state=0)

    def judge(points: object) -> Scores:
        radii = {"radii": radius_correlation(rows, points)}
        return quality(rows, fashion_labels(device), points) | radii

    yield Work(OURS, partial(model.fit_transform, rows), judge)
    if not rows.is_cuda and is_installed("umap"):
        yield Work("umap-learn", partial(umap_learn, rows.numpy(), densmap=True), judge)


def wide_layout(device: str) -> Iterator[Work]:
    rows, model = fashion(device), UMAP(n_components=50, random_state=0)
    judge = partial(quality, rows, fashion_labels(device))
    yield Work(OURS, partial(model.fit_transform, rows), judge)


def of_documents(device: str) -> Iterator[Work]:
    rows = documents(20_000 if device == "cpu" else 100_000, device)
    topics = torch.arange(len(rows), device=device) % 50

    def judge(points: object) -> Scores:
        found = knn_graph(torch.as_tensor(points, device=device), QUALITY_NEIGHBORS).indices
        return {"labels": float((topics[found].mode(1).values == topics).double().mean())}

    yield Work(OURS, partial(UMAP(metric="cosine", random_state=0).fit_transform, rows), judge)
    if not rows.is_cuda and is_installed("umap"):
        parts = rows.values(), rows.col_indices(), rows.crow_indices()
        matrix = sparse.csr_matrix(tuple(part.numpy() for part in parts), rows.shape)
        yield Work("umap-learn", partial(umap_learn, matrix, metric="cosine"), judge)


CASES: dict[str, Case] = {
    "umap": of_fashion,
    "umap-descriptors": of_descriptors,
    "umap-parametric": parametric,
    "umap-step": training_step,
    "umap-gradient": with_gradient,
    "umap-densmap": densmap,
    "umap-50": wide_layout,
    "umap-sparse": of_documents,
}
