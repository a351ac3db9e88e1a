"""knn_graph's approximate methods, and its choice among them."""

import math

import pytest
import torch
from index_oracle import clustered
from oracle import assert_same
from umap_data import digits

import torch_knn
from torch_knn import diagnostics, knn_graph, recall


@pytest.fixture(params=["ivf", "nndescent", "auto"])
def method(request):
    return request.param


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "correlation"])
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
    if "group" in rule and method == "nndescent":
        with pytest.raises(RuntimeError, match="group needs the method 'exact', 'ivf' or 'auto'"):
            knn_graph(x, 2, method=method, group=x[..., 0].long())
        return
    if "group" in rule:
        options["group"] = torch.randint(-1, 3, x.shape[-2:-1], device=device)
    if rule in ("same_group", "include_self"):
        options[rule] = True
    with torch_knn.diagnostics.force_path(path):
        for k in (0, 4, 40):
            assert_same(knn_graph(x, k, method=method, **options), knn_graph(x, k, **options))


def test_bad_input(device, method):
    x = clustered(30, 3, device)
    if method == "auto":
        assert_same(knn_graph(x, 2, "manhattan", method=method), knn_graph(x, 2, "manhattan"))
    else:
        with pytest.raises(RuntimeError, match="for an approximate graph, got 'manhattan'"):
            knn_graph(x, 2, "manhattan", method=method)
    x[11, 2] = math.nan
    with pytest.raises(RuntimeError, match=r"x must be finite.* in row 11"):
        knn_graph(x, 2, method=method)


def test_rows_in_no_item_may_hold_anything(device, method):
    x, ptr = clustered(30, 3, device), torch.tensor([1, 9, 29], device=device)
    x[0] = x[29] = math.nan
    assert_same(knn_graph(x, 3, ptr=ptr, method=method), knn_graph(x, 3, ptr=ptr))


def test_float64_far_from_the_origin(device, method):
    x = torch.rand(3000, 2, dtype=torch.float64, device=device) * 1e-3 + 4e6
    assert recall(knn_graph(x, 5, method=method), knn_graph(x, 5)) > 0.99


def test_rows_whose_lists_hold_too_few_are_searched_exactly(device):
    x = torch.randn(5000, 8, device=device)
    options = {"group": torch.arange(5000, device=device) % 200, "same_group": True}
    found = knn_graph(x, 10, method="ivf", **options)
    assert found.indices.ge(0).all()
    assert recall(found, knn_graph(x, 10, **options)) > 0.99


def sampled_recall(found, x):
    own = torch.arange(len(x), device=x.device)
    k = found.indices.shape[1]
    exact = torch_knn.knn(x[:3000], x, k, query_group=own[:3000], corpus_group=own)
    return recall([part[:3000] for part in found], exact)


@pytest.mark.parametrize(
    ("rows", "width", "directions", "expected"),
    [
        (2000, 24, 6, "exact"),
        (40_000, 3, 3, "exact"),
        (40_000, 24, 6, "ivf"),
        (40_000, 32, 11, "any"),
        (30_000, 128, 128, "exact"),
    ],
)
def test_auto_reaches_its_recall(device, rows, width, directions, expected):
    rows *= 1 if device == "cpu" else 12
    x = torch.randn(rows, directions, device=device)
    x = x if directions == width else x @ torch.randn(directions, width, device=device)
    with diagnostics.force_path("auto"):
        found = knn_graph(x, 10, method="auto")
        path = diagnostics.last_search().path
    assert expected in ("any", path if path in ("ivf", "nndescent") else "exact")
    assert sampled_recall(found, x) >= 0.98


@pytest.mark.parametrize("kind", ["cosine", "mask", "group", "float64", "beyond float32"])
def test_auto_checks_what_was_asked_for(device, kind):
    count = 36_000 if device == "cpu" else 600_000
    x = torch.randn(count, 5, device=device) @ torch.randn(5, 12, device=device)
    own, metric = torch.arange(count, device=device), "cosine" if kind == "cosine" else "euclidean"
    group, mask = own % 3 if kind == "group" else own, own % 20 > 0 if kind == "mask" else None
    if "float" in kind:
        x = x.double() * 1e-3 + 1e5 * (own % 2 + 1 if "beyond" in kind else own * 0 + 1)[:, None]
    with diagnostics.force_path("auto"):
        found = knn_graph(
            x, 5, metric, mask=mask, group=group if kind == "group" else None, method="auto"
        )
        assert (diagnostics.last_search().path == "ivf") == ("beyond" not in kind)
    rules = {"query_group": group[:2000], "corpus_group": group, "corpus_mask": mask}
    exact = torch_knn.knn(
        x[:2000], x, 5, metric, query_mask=None if mask is None else mask[:2000], **rules
    )
    assert recall([part[:2000] for part in found], exact) >= 0.98


@pytest.mark.cuda
def test_auto_descends_where_lists_serve_badly():
    x = torch.randn(4_000_000, 16, device="cuda")
    with diagnostics.force_path("auto"):
        found = knn_graph(x, 10, method="auto")
        assert diagnostics.last_search().path == "nndescent"
    assert sampled_recall(found, x) >= 0.98
