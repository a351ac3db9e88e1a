"""pairwise_distance."""

import math

import pytest
import torch
from oracle import BINARY_METRICS, P, assert_accurate, pair_distances

import torch_knn
from torch_knn import diagnostics


@pytest.fixture(
    params=[
        "cpu-auto",
        *(
            pytest.param(f"cuda-{path}", marks=pytest.mark.cuda)
            for path in ("auto", "direct", "filter")
        ),
    ]
)
def backend(request):
    device, path = request.param.split("-")
    with diagnostics.force_path(path):
        yield device


def check(x, y, metric):
    got = torch_knn.pairwise_distance(x, y, metric, P)
    assert_accurate(got, x, x if y is None else y, metric, allowance=10)
    return got


@pytest.mark.parametrize("kind", ["near-copies", "clusters", "offset", "outlier", "tiny", "huge"])
@pytest.mark.parametrize("width", [24, 200, 4096])
def test_pairs_that_cancel_in_a_product(backend, metric, kind, width):
    x = torch.randn(300, width, device=backend)
    if kind == "near-copies":
        x[150:] = x[:150] + x[150:] * torch.logspace(-7, 0, 150, device=backend)[:, None]
    elif kind == "clusters":
        x += 100 * x[torch.arange(300) % 5]
    elif kind == "offset":
        x += 1e4
    elif kind == "outlier":
        x[0] *= 1e12
    else:
        x = x.abs() * (1e-6 if kind == "tiny" else 1e8)
    x[7] = x[200]
    got = check(x, None, metric)
    if metric != "inner_product":
        assert got.diagonal().eq(0).all()
        assert got[7, 200] == 0


@pytest.mark.parametrize("name", ["euclidean", "cosine", "manhattan", "jaccard"])
def test_a_matrix_of_one_input_is_symmetric(backend, name):
    x = torch.randn(500, 70, device=backend)
    got = check(x > 0 if name in BINARY_METRICS else x, None, name)
    assert got.equal(got.T)


def test_very_wide_rows(device, real_metric):
    check(torch.rand(24, 300_000, device=device), None, real_metric)


@pytest.mark.parametrize("batches", [((), ()), ((2,), (2,)), ((3,), ()), ((2, 1), (3,))], ids=str)
@pytest.mark.parametrize(
    ("n", "m", "width"), [(1, 900, 3), (300, 70, 13), (70, 333, 70), (130, 2, 128)]
)
@pytest.mark.usefixtures("several_threads")
def test_gradients(device, real_metric, batches, n, m, width):
    x, y = (
        torch.randn(*batch, rows, width, device=device, requires_grad=True)
        for batch, rows in zip(batches, (n, m), strict=True)
    )
    got = torch_knn.pairwise_distance(x, y, real_metric, P)
    every = torch.arange(m, device=device).expand(n, m)
    items = (
        rows.double().expand(*got.shape[:-2], -1, -1).reshape(-1, *rows.shape[-2:])
        for rows in (x, y)
    )
    plain = torch.stack(
        [pair_distances(*pair, every, real_metric) for pair in zip(*items, strict=True)]
    ).view(got.shape)
    upstream = torch.randn_like(got)
    if real_metric == "chebyshev":
        # Where float32 cannot tell the two largest differences apart, both get the gradient.
        top = (x[..., None, :] - y[..., None, :, :]).abs().topk(2).values
        upstream *= top[..., 0] > top[..., 1]
    for ours, expected in zip(
        *(torch.autograd.grad(d, (x, y), upstream) for d in (got, plain)), strict=True
    ):
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


def test_higher_derivatives(device, real_metric):
    x, y = (
        torch.randn(*shape, 4, device=device).double().requires_grad_() for shape in ((2, 3), (2,))
    )

    def function(x, y):
        own = torch_knn.pairwise_distance(x, None, real_metric, P).triu(1)
        return torch_knn.pairwise_distance(x, y, real_metric, P), own

    assert torch.autograd.gradcheck(function, (x, y), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (x, y), check_fwd_over_rev=True, nondet_tol=1e-12)


def test_autocast_changes_nothing(backend, metric):
    x = torch.randn(200, 40, device=backend)
    expected = torch_knn.pairwise_distance(x, None, metric)
    with torch.autocast(backend, torch.bfloat16), torch.inference_mode():
        assert torch_knn.pairwise_distance(x, None, metric).equal(expected)


@pytest.mark.cuda
def test_backward_keeps_no_row_for_each_pair(real_metric):
    x = torch.randn(2000, 128, device="cuda", requires_grad=True)
    matrix = torch_knn.pairwise_distance(x, None, real_metric, P)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(matrix.sum(), x, create_graph=True)
    assert torch.cuda.max_memory_allocated() - before < 3 * matrix.nbytes


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["euclidean", "manhattan"])
def test_a_matrix_past_32_bits(name):
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB")
    x = torch.randn(47_001, 20, device="cuda", requires_grad=True)
    matrix = torch_knn.pairwise_distance(x, None, name)
    assert_accurate(matrix[-3:], x[-3:], x, name, allowance=10)
    assert torch_knn.select_k(matrix, 1).indices[:, 0].equal(torch.arange(len(x), device="cuda"))
    last = x.detach()[-1:].requires_grad_()
    (expected,) = torch.autograd.grad(torch_knn.pairwise_distance(last, x, name).sum(), last)
    torch.testing.assert_close(
        torch.autograd.grad(matrix.sum(), x)[0][-1:], 2 * expected, rtol=1e-3, atol=0.1
    )


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("path", ["auto", "filter"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [7, 100])
def test_every_kernel(real_metric, path, dtype, width):
    x, y = (torch.randn(rows, width, device="cuda", dtype=dtype) for rows in (150, 131))
    x[0], x[1], x[2], y[0] = 0, math.nan, y[5], math.inf
    x[100:], y[60:] = x[100:] + 50, y[60:] + 50
    with diagnostics.force_path(path):
        got = check(x.requires_grad_(), y.requires_grad_(), real_metric)
        check(x > 0, y > 0, "jaccard")
    assert all(part.isfinite().all() for part in torch.autograd.grad(got.sum(), (x, y)))
