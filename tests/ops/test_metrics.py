"""Every metric against SciPy, and its derivatives."""

import math

import numpy as np
import pytest
import torch
from oracle import BINARY_METRICS, METRICS, P, check_knn, distances, pair_distances
from scipy.spatial.distance import cdist

import torch_knn


def every_pair(query, corpus, name, p=P):
    every = torch.arange(len(corpus), device=query.device).expand(len(query), -1)
    return torch_knn.neighbor_distance(query, corpus, every, name, p)


@pytest.mark.parametrize("name", [*sorted({*METRICS, *BINARY_METRICS} - {"inner_product"})])
@pytest.mark.parametrize("width", [3, 33, 700])
def test_the_oracle_and_the_operators_agree_with_scipy(device, name, width):
    query, corpus = (torch.randn(rows, width, device=device) for rows in (30, 40))
    if name in BINARY_METRICS:
        query, corpus = query > 0.5, corpus > 0
        query[0] = corpus[0] = False
    options = {"p": P} if name == "minkowski" else {}
    expected = cdist(query.cpu(), corpus.cpu(), name.replace("manhattan", "cityblock"), **options)
    np.testing.assert_allclose(distances(query, corpus, name).cpu(), expected, atol=1e-12)
    for got in every_pair(query, corpus, name), torch_knn.pairwise_distance(query, corpus, name, P):
        np.testing.assert_allclose(got.cpu(), expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "p", "same"),
    [
        ("l1", 2, "manhattan"),
        ("cityblock", 2, "manhattan"),
        ("minkowski", 1, "manhattan"),
        ("minkowski", 2, "euclidean"),
        ("minkowski", math.inf, "chebyshev"),
    ],
)
def test_other_names(device, name, p, same):
    x = torch.randn(9, 20, device=device)
    assert every_pair(x, x, name, p).equal(every_pair(x, x, same))


@pytest.mark.parametrize("p", [1.0001, 7, 300, 1e12])
@pytest.mark.parametrize("scale", [1e-6, 1e8])
def test_minkowski_neither_overflows_nor_underflows(device, p, scale):
    x = (scale * torch.randn(30, 3000, device=device)).requires_grad_()
    size = (x.detach().double()[:, None] - x.detach()).abs()
    largest = size.amax(-1)
    expected = (largest * (size / largest[..., None]).pow(p).sum(-1).pow(1 / p)).nan_to_num()
    for got in (
        every_pair(x, x, "minkowski", p),
        torch_knn.pairwise_distance(x, None, "minkowski", p),
    ):
        torch.testing.assert_close(got.double(), expected, rtol=1e-5, atol=0)
        assert torch.autograd.grad(got.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_correlation_far_from_zero_and_of_constant_rows(backend, dtype):
    x = 1e5 + torch.randn(200, 50, device=backend, dtype=dtype)
    x[3] = 0.1
    found = check_knn(x.requires_grad_(), x, 199, "correlation")
    assert found.distances[3].eq(1).all()
    assert torch.autograd.grad(found.distances.sum(), x)[0][3].eq(0).all()


@pytest.mark.parametrize("name", ["manhattan", "chebyshev", "minkowski"])
def test_overflow_is_infinite_and_a_non_finite_row_is_absent(backend, name):
    corpus = torch.tensor([[math.inf, 0], [-3e38, 0], [0, math.nan], [3e38, 1]], device=backend)
    found = torch_knn.knn(corpus[3:], corpus, 3, name, P)
    assert found.indices.tolist() == [[3, 1, -1]]
    assert found.distances.tolist() == [[0, math.inf, math.inf]]


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("p", [1.5, 3])
def test_derivatives(device, real_metric, p):
    inputs = [torch.randn(rows, 4, device=device).double().requires_grad_() for rows in (3, 5)]

    def search(query, corpus):
        return torch_knn.radius(query, corpus, math.inf, 3, real_metric, p).distances

    assert torch.autograd.gradcheck(search, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(search, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("width", [6, 140])
def test_float32_gradients(device, real_metric, width):
    x = torch.randn(70, width, device=device, requires_grad=True)
    found = torch_knn.knn_graph(x, 9, real_metric, P)
    upstream = torch.randn_like(found.distances)
    plain = pair_distances(x.double(), x.double(), found.indices, real_metric)
    gradients = (torch.autograd.grad(d, x, upstream)[0] for d in (found.distances, plain))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("p", [1.5, 3])
def test_singular_derivatives_are_zero_at_every_order(device, real_metric, p):
    rows = [[1, 2, 3], [1, 2, 3], [1, 2, 5], [0, 0, 0], [math.nan, 0, 0]]
    x = torch.tensor(rows, device=device, requires_grad=True)
    for result in (
        torch_knn.knn_graph(x, 5, real_metric, p).distances,
        torch_knn.pairwise_distance(x, None, real_metric, p),
    ):
        for _ in range(3):
            upstream = (x[2, 2] + torch.rand_like(result)).where(result.isfinite(), math.nan)
            (result,) = torch.autograd.grad(result, x, upstream, create_graph=True)
            assert result.isfinite().all()
            assert result[4].eq(0).all()
