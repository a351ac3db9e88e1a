"""Data and measures that the UMAP tests share."""

from functools import cache

import torch
from sklearn import datasets, manifold

import torch_knn
from torch_knn import umap

CURVE = umap.curve_parameters()


@cache
def _digits():
    return datasets.load_digits(return_X_y=True)


def digits(device="cpu", count=None):
    pixels, labels = (torch.tensor(part[:count], device=device) for part in _digits())
    return pixels.float(), labels


def islands(sizes, device="cpu"):
    """Clusters so far apart that no neighbour list needs to leave its own."""
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    rows = 1000 * torch.randn(len(sizes), 8)[labels] + torch.randn(len(labels), 8)
    return rows.to(device), labels.to(device)


def graph_of(rows, k=14):
    return umap.fuzzy_graph(*torch_knn.knn_graph(rows, k))


def agreement(embedding, labels, k=10):
    """The share of embedded neighbours that have their row's label."""
    embedding, labels = torch.as_tensor(embedding), torch.as_tensor(labels)
    neighbors = torch_knn.knn_graph(embedding, k).indices
    return (labels[neighbors] == labels[:, None]).double().mean().item()


def trustworthiness(rows, embedding):
    rows, embedding = (torch.as_tensor(part).cpu() for part in (rows, embedding))
    return manifold.trustworthiness(rows, embedding, n_neighbors=15)


def assert_compact(embedding):
    """Finite, and without strays: umap-learn's layouts are 10 to 40 wide."""
    embedding = torch.as_tensor(embedding)
    assert embedding.isfinite().all()
    assert (embedding - embedding.median(0).values).abs().max() < 40
