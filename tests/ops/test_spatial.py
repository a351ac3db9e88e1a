"""The search in few dimensions, and radius search."""

import math

import pytest
import torch
from oracle import SPATIAL_METRICS, P, all_pairs, assert_same, check_graph, check_knn, full_sort

import torch_knn
from torch_knn import diagnostics


@pytest.fixture
def in_tree(device):
    with diagnostics.force_path("spatial"):
        yield device


def hard_cloud(kind, n, device):
    x = torch.randn(n, 3, device=device)
    if kind == "uneven":
        x *= 10 ** (12 * torch.rand(n, 1, device=device) - 6)
    elif kind == "flat":
        x[:, 1] *= 1e-7
    elif kind == "collinear":
        x = x[:, :1] * torch.tensor([1, -2, 0], device=device)
    elif kind == "duplicates":
        x[: n // 2] = x[n // 2 :].round()
    elif kind == "map":
        x = 300 * x + torch.tensor([5e5, 6e6, 0], device=device)
    elif kind == "extremes":
        x *= 10 ** (78 * torch.rand(n, 1, device=device) - 41)
    return x


@pytest.mark.parametrize("kind", ["uneven", "flat", "collinear", "duplicates", "map", "extremes"])
@pytest.mark.parametrize("k", [5, 70])
def test_hard_clouds_take_the_tree_and_stay_exact(device, kind, k):
    x = hard_cloud(kind, 10_000 if device == "cpu" else 40_000, device)
    with diagnostics.force_path("auto"):
        found = torch_knn.knn_graph(x, k, include_self=True)
        assert diagnostics.last_search().path == "spatial"
    with diagnostics.force_path("direct"):
        assert_same([part[::97] for part in found], torch_knn.knn(x[::97], x, k))


@pytest.mark.usefixtures("several_threads")
def test_one_large_item_among_many_takes_the_tree(device):
    x = torch.randn(140_000, 2, device=device)
    with diagnostics.force_path("auto"):
        found = torch_knn.knn_graph(x, 2, ptr=torch.tensor([0] + [len(x)] * 2000, device=device))
        assert diagnostics.last_search().path == "spatial"
    assert_same(found, torch_knn.knn_graph(x, 2))


@pytest.mark.parametrize("name", SPATIAL_METRICS)
def test_duplicates_away_from_the_query(in_tree, name):
    corpus = torch.randint(0, 2, (3000, 2), device=in_tree).float()
    check_knn(torch.randn(30, 2, device=in_tree), corpus, 5, name)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("width", "k"), [(2, 5), (3, 40), (8, 32), (4, 128), (5, 600)])
def test_ragged_items_across_boxes(in_tree, dtype, width, k):
    x = torch.randn(1300, width, device=in_tree, dtype=dtype)
    check_graph(x, k, ptr=torch.tensor([3, 3, 1020, 1030, 1031, 1290], device=in_tree))
    assert diagnostics.last_search().path == "spatial"


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["uneven", "duplicates", "extremes"])
@pytest.mark.parametrize(("copies", "k"), [(1, 31), (2, 3)])
def test_small_clouds_are_swept(dtype, kind, copies, k):
    x = hard_cloud(kind, 2500, "cuda").repeat(1, copies).to(dtype)
    ptr = torch.tensor([3, 3, 2100, 2110, 2490], device="cuda")
    results = []
    for path in ("direct", "auto"):
        with diagnostics.force_path(path):
            results.append(torch_knn.knn_graph(x, k, ptr=ptr))
    assert diagnostics.last_search().path == "sweep"
    assert_same(*results)


@pytest.mark.parametrize("path", ["auto", "direct", "filter", "spatial"])
@pytest.mark.parametrize("k", [4, 50])
def test_radius_keeps_the_nearest_within_reach(device, real_metric, path, k):
    x = torch.randint(0, 6, (300, 3), device=device) / 10
    mask, ptr = torch.rand(300, device=device) < 0.9, torch.tensor([0, 100, 300], device=device)
    matrix = all_pairs(x, x, real_metric)
    rules = {"query_ptr": ptr, "corpus_ptr": ptr, "query_mask": mask, "corpus_mask": mask}
    for r in (-1, 0, 0.1, float(matrix[0].kthvalue(20).values), math.inf):
        within = matrix.where(matrix <= r, math.nan)
        with diagnostics.force_path(path):
            found = torch_knn.radius(x, x, r, k, real_metric, P, **rules)
            graph = torch_knn.radius_graph(x, r, k, real_metric, P, ptr, mask)
        assert_same(found, full_sort(within, k, **rules))
        assert_same(graph, full_sort(within, k, exclude_self=True, **rules))


def test_neighbours_beyond_the_radius_get_no_gradient(device):
    x = torch.tensor([[0.0], [1], [5]], device=device, requires_grad=True)
    found = torch_knn.radius(x[:1], x[1:], 2, 2)
    assert torch.autograd.grad(found.distances.sum(), x)[0].tolist() == [[-1], [1], [0]]
