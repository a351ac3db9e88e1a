"""The fuzzy graph, its supervision, the curve, and conversion to SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy import sparse
from umap_data import digits, graph_of

import torch_knn
from torch_knn import umap


@pytest.fixture(scope="module")
def reference():
    return pytest.importorskip("umap.umap_")


def reference_graph(reference, distances, indices, **options):
    n, k = indices.shape
    return reference.fuzzy_simplicial_set(
        np.zeros((n, 1)),
        k + 1,
        np.random.RandomState(0),
        "euclidean",
        knn_indices=np.hstack([np.arange(n)[:, None], indices.cpu()]),
        knn_dists=np.hstack([np.zeros((n, 1)), distances.cpu()]).astype(np.float32),
        **options,
    )[0]


@pytest.mark.parametrize("kind", ["digits", "gauss", "duplicates", "equal"])
@pytest.mark.parametrize(
    ("k", "connectivity", "mix"),
    [
        (14, 1.0, 1.0),
        (1, 1.0, 1.0),
        (3, 2.0, 0.5),
        (40, 1.5, 0.0),
        (14, 0.4, 0.8),
        (5, 0.0, 1.0),
        (90, 1.0, 1.0),
    ],
)
def test_the_graph_is_umap_learn_s(reference, device, kind, k, connectivity, mix):
    rows = digits(device, 400)[0] if kind == "digits" else torch.randn(400, 5, device=device)
    if kind == "duplicates":
        rows = rows[torch.rand(400).pow(3).mul(400).long()]
    elif kind == "equal":
        rows.fill_(3)
    found = torch_knn.knn_graph(rows, k)
    graph = umap.fuzzy_graph(*found, connectivity, mix)
    expected = reference_graph(
        reference, *found, local_connectivity=connectivity, set_op_mix_ratio=mix
    )
    assert abs(umap.to_scipy(graph, 400) - expected).max() < 1e-3


@pytest.mark.sanitizer
@pytest.mark.parametrize("k", [60, 100])
def test_each_edge_is_listed_once_among_padding(device, k):
    rows = torch.randn(50, 3, device=device)
    found = torch_knn.knn_graph(rows, k, mask=rows[:, 0] > 0)
    edge_index, weights = umap.fuzzy_graph(*found)
    assert (edge_index.shape, weights.shape) == ((2, 50 * k), (50 * k,))
    is_padding = edge_index[0] < 0
    assert edge_index[:, is_padding].eq(-1).all()
    assert weights[is_padding].eq(0).all()
    pairs = sorted(edge_index[:, ~is_padding].sort(0).values.T.tolist())
    assert pairs == torch.combinations((rows[:, 0] > 0).nonzero()[:, 0].cpu()).tolist()


@pytest.mark.parametrize(("connectivity", "mix"), [(1.0, 1.0), (1.5, 0.3), (0.0, 1.0), (4.0, 1.0)])
def test_weights_pass_gradcheck(device, connectivity, mix):
    distances, indices = torch_knn.knn_graph(torch.randn(9, 3, device=device).double(), 5)
    indices[0, 3:] = -1

    def weights(distances):
        return umap.fuzzy_graph(distances, indices, connectivity, mix).weights

    distances.requires_grad_()
    assert torch.autograd.gradcheck(
        weights, distances, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(weights, distances, check_fwd_over_rev=True)


@pytest.mark.parametrize("create_graph", [False, True])
def test_rows_at_distance_zero_are_held_fully(device, create_graph):
    distances, indices = torch_knn.knn_graph(torch.ones(6, 2, device=device), 8)
    edge_index, weights = umap.fuzzy_graph(distances.requires_grad_(), indices)
    assert weights.equal((edge_index[0] >= 0).float())
    upstream = torch.ones_like(weights).masked_fill(edge_index[0] < 0, math.nan)
    (gradient,) = torch.autograd.grad(weights, distances, upstream, create_graph=create_graph)
    assert gradient.eq(0).all()


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_graph_ignores_the_scale(device, scale):
    distances, indices = torch_knn.knn_graph(torch.randn(80, 4, device=device), 9)
    scaled = umap.fuzzy_graph(distances * scale, indices)
    torch.testing.assert_close(scaled, umap.fuzzy_graph(distances, indices), atol=1e-4, rtol=0)


@pytest.mark.parametrize("target_weight", [0.0, 0.5, 0.9])
def test_supervision_is_umap_learn_s(reference, device, target_weight):
    rows, labels = digits(device, 300)
    labels = (labels % 3).masked_fill(torch.rand(300, device=device) < 0.3, -1)
    edge_index, weights = graph = graph_of(rows)
    expected = reference.discrete_metric_simplicial_set_intersection(
        umap.to_scipy(graph, 300), labels.cpu().numpy(), far_dist=2.5 / (1 - target_weight)
    )
    supervised = umap.supervise(edge_index, weights, labels, target_weight)
    assert abs(umap.to_scipy((edge_index, supervised), 300) - expected).max() < 1e-3


@pytest.mark.parametrize(("min_dist", "spread"), [(0.1, 1), (0, 1), (0.5, 1), (1, 1), (0.3, 4)])
def test_the_curve_is_umap_learn_s(reference, min_dist, spread):
    expected = reference.find_ab_params(spread, min_dist)
    assert umap.curve_parameters(min_dist, spread) == pytest.approx(expected, rel=1e-3)


def test_scipy_round_trip(device):
    matrix = umap.to_scipy(graph_of(torch.randn(40, 3, device=device), 5), 45)
    assert (matrix.format, matrix.shape, matrix.dtype) == ("csr", (45, 45), np.float32)
    assert (matrix != matrix.T).nnz == 0
    assert matrix.data.min() > 0
    graph = umap.from_scipy(sparse.coo_array(matrix))
    assert len(graph.weights) == matrix.nnz // 2
    assert (umap.to_scipy(graph, 45) != matrix).nnz == 0


def test_scipy_conversion_refuses_what_is_no_graph():
    with pytest.raises(ValueError, match="below n = 3"):
        umap.to_scipy(graph_of(torch.randn(9, 2), 2), 3)
    with pytest.raises(TypeError, match="sparse"):
        umap.from_scipy(np.eye(2))
    for values, fault in [
        ([[0, 1], [0, 0]], "symmetric"),
        ([[0, 1]], "square"),
        ([[0, -1], [-1, 0]], "negative"),
    ]:
        with pytest.raises(ValueError, match=fault):
            umap.from_scipy(sparse.csr_matrix(values))
