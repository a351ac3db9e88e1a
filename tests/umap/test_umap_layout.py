"""The spectral start, the layout, and the placement of new rows."""

import numpy as np
import pytest
import scipy.linalg
import torch
from umap_data import CURVE, agreement, assert_compact, digits, graph_of, islands, trustworthiness

import torch_knn
from torch_knn import umap


def embed(graph, n, width=2, seed=0, **options):
    start = umap.spectral_init(*graph, n, width, seed)
    return umap.optimize_layout(start, *graph, *CURVE, seed=seed, **options)


def path(n, device):
    vertices = torch.arange(n, device=device)
    return torch.stack([vertices[:-1], vertices[1:]]), torch.ones(n - 1, device=device)


@pytest.mark.parametrize("width", [1, 2, 5])
def test_the_start_has_the_laplacian_s_eigenvectors(device, width):
    graph = graph_of(torch.rand(600, 2, device=device) * torch.tensor([2.6, 1], device=device))
    matrix = umap.to_scipy(graph, 600).toarray().astype(float)
    degrees = np.diag(matrix.sum(1))
    vectors = scipy.linalg.eigh(degrees - matrix, degrees)[1][:, 1 : width + 1]
    start = umap.spectral_init(*graph, 600, width).cpu().numpy()
    for ours, exact in zip(start.T, vectors.T, strict=True):
        assert abs(np.corrcoef(ours, exact)[0, 1]) > 0.99


def test_a_start_wider_than_a_warp_has_the_least_eigenvalues(device):
    graph = graph_of(torch.rand(600, 2, device=device))
    matrix = umap.to_scipy(graph, 600).toarray().astype(float)
    degrees = matrix.sum(1)
    laplacian = np.diag(degrees) - matrix
    start = umap.spectral_init(*graph, 600, 50).cpu().double().numpy()
    start -= np.average(start, 0, degrees)
    quotients = (start * (laplacian @ start)).sum(0) / (degrees @ start**2)
    exact = scipy.linalg.eigvalsh(laplacian, np.diag(degrees))[1:51]
    np.testing.assert_allclose(quotients, exact, rtol=1e-2)


@pytest.mark.parametrize("width", [1, 2, 3])
def test_components_start_apart(device, width):
    rows, labels = islands([200, 50, 50, *[8] * 20], device)
    start = umap.spectral_init(*graph_of(rows, 5), len(rows), width)
    boxes = torch.stack([torch.stack(start[labels == i].aminmax(dim=0)) for i in range(23)])
    low, high = boxes.unbind(1)
    overlap = ((low[:, None] <= high) & (high[:, None] >= low)).all(-1)
    assert overlap.equal(torch.eye(23, dtype=torch.bool, device=device))


def test_a_start_that_does_not_converge_warns(device):
    with pytest.warns(UserWarning, match="falls back"):
        start = umap.spectral_init(*path(50_000, device), 50_000)
    assert_compact(start)


@pytest.mark.parametrize("width", [2, 3, 7, 12, 20])
def test_the_layout_keeps_neighbours(device, width):
    rows, labels = digits(device)
    embedding = embed(graph_of(rows), len(rows), width)
    assert_compact(embedding)
    assert trustworthiness(rows, embedding) > 0.98
    assert agreement(embedding, labels) > 0.97


def test_a_seed_gives_one_result_whatever_the_threads(device):
    graph, threads = graph_of(torch.randn(5000, 6, device=device)), torch.get_num_threads()
    results = []
    try:
        for count, seed in ((1, 0), (3, 0), (3, 1)):
            torch.set_num_threads(count)
            results.append(embed(graph, 5000, seed=seed, n_epochs=20))
    finally:
        torch.set_num_threads(threads)
    assert results[0].equal(results[1])
    assert not results[0].equal(results[2])


def test_a_collapsed_start_opens(device):
    rows, labels = islands([100] * 3, device)
    start = torch.zeros(300, 2, device=device)
    embedding = umap.optimize_layout(start, *graph_of(rows), *CURVE)
    assert start.eq(0).all()
    assert_compact(embedding)
    assert agreement(embedding, labels) > 0.95


def test_a_hub_and_lone_vertices_stay_near(device):
    leaves = torch.arange(1, 5000, device=device)
    star = torch.stack([torch.zeros_like(leaves), leaves]), torch.ones(4999, device=device)
    assert_compact(embed(star, 5050))


@pytest.mark.parametrize("options", [{"n_epochs": 0}, {"learning_rate": 0}])
def test_no_descent_moves_nothing(device, options):
    start = torch.randn(20, 3, device=device)
    assert umap.optimize_layout(start, *path(20, device), *CURVE, **options).equal(start)


def test_extreme_settings_stay_finite(device):
    start = torch.randn(20, 2, device=device)
    for scale, curve, rate in [(1e30, CURVE, 1), (1, (1e30, 50), 1), (1e-30, (1, 0.01), 1e30)]:
        arguments = start * scale, *path(20, device), *curve, 20, rate, 5, rate
        assert umap.optimize_layout(*arguments).isfinite().all()


def test_a_new_row_joins_one_cluster_not_the_void(device):
    """A fifth of its neighbours lie far off, so their plain mean would be 4.4."""
    embedding = torch.linspace(0, 1, 15, device=device)[:, None]
    embedding[2::5] += 20
    distances = torch.linspace(1, 1.5, 15, device=device)[None]
    indices = torch.arange(15, device=device)[None]
    assert 0 < umap.transform(distances, indices, embedding, *CURVE).item() < 1


def test_transform_is_smooth_at_fitted_rows(device):
    rows, embedding = (torch.randn(12, width, device=device).double() for width in (4, 2))
    residuals = embedding - umap.transform(*torch_knn.knn(rows, rows, 5), embedding, *CURVE)

    def place(x):
        return umap.transform(*torch_knn.knn(x, rows, 5), embedding, *CURVE, residuals)

    assert place(rows).equal(embedding)
    x = torch.cat([rows[:3], rows[:3] + 0.1]).requires_grad_()
    assert torch.autograd.gradcheck(place, x, check_forward_ad=True)
    assert torch.autograd.grad(place(x).sum(), x)[0].ne(0).all()


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_kernel_agrees_with_the_cpu(dtype):
    rows = islands([150, 40, 6])[0].to(dtype)
    found, start = torch_knn.knn_graph(rows, 5), torch.randn(200, 70, dtype=dtype)

    def results(device):
        distances, y = (part.detach().to(device).requires_grad_() for part in (found[0], start))
        edge_index, weights = umap.fuzzy_graph(distances, found.indices.to(device))
        loss = umap.loss(y, edge_index, weights, *CURVE, seed=0)
        gradients = torch.autograd.grad(loss, (distances, y), retain_graph=True)
        again = torch.autograd.grad(loss, y, create_graph=True)
        graph = edge_index, weights.detach().round(decimals=2)
        layouts = [umap.optimize_layout(y[:, :c], *graph, *CURVE, 1) for c in (2, 3, 8, 16, 20, 70)]
        for width in (2, 40):
            assert_compact(umap.spectral_init(*graph, 200, width))
        samples = umap.sample_edges(*graph, 50, 0)
        return [part.cpu() for part in (loss, *gradients, *again, *layouts, samples)]

    torch.testing.assert_close(results("cuda"), results("cpu"), rtol=1e-3, atol=1e-4)


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("wild", [9, 2**40, -5])
def test_ends_out_of_range_are_not_taken_for_padding(wild):
    start, graph = torch.randn(9, 2, device="cuda", requires_grad=True), path(9, "cuda")
    graph[0][1, 3] = wild
    loss = umap.loss(start, *graph, *CURVE, seed=0)
    assert loss.isnan()
    assert torch.autograd.grad(loss, start)[0].isnan().any()
    with pytest.raises(RuntimeError, match=f"edge_index must be .* got {wild}"):
        umap.spectral_init(*graph, 9)
    with pytest.raises(RuntimeError, match=f"edge_index must be .* got {wild}"):
        umap.optimize_layout(start, *graph, *CURVE, 3)
