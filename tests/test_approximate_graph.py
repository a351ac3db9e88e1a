"""knn_graph's approximate methods, and the measure of their recall."""

import math

import pytest
import torch
from index_oracle import clustered
from oracle import assert_same
from umap_data import digits

import torch_knn
from torch_knn import Neighbors, knn_graph, recall


@pytest.fixture(params=["ivf"])
def method(request):
    return request.param


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_recall_and_true_distances_on_digits(device, method, metric, dtype):
    x = digits(device)[0].to(dtype).requires_grad_()
    found = knn_graph(x, 15, metric, method=method)
    assert recall(found, knn_graph(x, 15, metric)) > 0.98
    assert (found.indices != torch.arange(len(x), device=device)[:, None]).all()
    measured = torch_knn.neighbor_distance(x, x, found.indices, metric)
    assert_same(found, torch_knn.merge_neighbors([measured], [found.indices], 15))
    gradients = [torch.autograd.grad(part.sum(), x) for part in (found.distances, measured)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert_same(knn_graph(x, 15, metric, method=method), found)


@pytest.mark.sanitizer
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("rule", ["plain", "mask", "group", "same_group", "include_self"])
@pytest.mark.parametrize("path", ["auto", "filter"])
def test_small_items_are_exact_under_every_rule(device, method, ragged, rule, path):
    x = clustered(60, 5, device).round()
    x = x if ragged else x.view(3, 20, 5)
    options = {"ptr": torch.tensor([2, 2, 3, 30, 58], device=device)} if ragged else {}
    if rule == "mask":
        options["mask"] = x[..., 0] > -1
        x = x.where(options["mask"][..., None], math.nan)
    if "group" in rule:
        options["group"] = torch.randint(-1, 3, x.shape[-2:-1], device=device)
    if rule in ("same_group", "include_self"):
        options[rule] = True
    with torch_knn.diagnostics.force_path(path):
        for k in (0, 4, 40):
            assert_same(knn_graph(x, k, method=method, **options), knn_graph(x, k, **options))


def test_bad_input(device, method):
    x = clustered(30, 3, device)
    with pytest.raises(RuntimeError, match="for an approximate graph, got 'manhattan'"):
        knn_graph(x, 2, "manhattan", method=method)
    x[11, 2] = math.nan
    with pytest.raises(RuntimeError, match=r"x must be finite.* in row 11"):
        knn_graph(x, 2, method=method)


def row(distances, indices):
    return Neighbors(torch.tensor([distances], dtype=torch.float32), torch.tensor([indices]))


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (row([1, 2, 3, 3], [7, 5, 1, 2]), 1),
        (row([1, 2, 3, 3], [7, 5, 8, 9]), 1),
        (row([1, 3, 3, 3], [7, 1, 8, 9]), 0.75),
        (row([1, 1, 1, 4], [7, 7, 7, 9]), 0.25),
        (row([0.5, 0.6, 2.5, 9], [8, 9, 7, 1]), 0.5),
        (row([2, math.inf, math.inf, math.inf], [5, -1, -1, -1]), 0.25),
    ],
    ids=["same", "other ties", "too many ties", "repeats", "rough distances", "padding"],
)
def test_recall(found, expected):
    assert recall(found, row([1, 2, 3, 3], [7, 5, 1, 2])) == expected


def test_recall_counts_only_neighbours_that_exist():
    none, one = row([math.inf] * 2, [-1, -1]), row([1, math.inf], [3, -1])
    assert (recall(none, none), recall(one, one), recall(none, one)) == (1, 1, 0)
    with pytest.raises(ValueError, match="one shape"):
        recall(one, row([1], [3]))
