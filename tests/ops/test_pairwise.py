"""pairwise_distance."""

import math

import pytest
import torch
from devices import posing_as
from oracle import BINARY_METRICS, P, assert_accurate, pair_distances
from soft_oracle import assert_rows_close, distance_gradients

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


def check_gradients(x, y, metric, upstream=None):
    """Row by row. Without `y`, one tensor has both roles."""
    leaves = [rows.detach().requires_grad_() for rows in (x, y) if rows is not None]
    matrix = torch_knn.pairwise_distance(*leaves, metric=metric)
    upstream = torch.randn_like(matrix) if upstream is None else upstream.expand_as(matrix)
    got = torch.autograd.grad(matrix, leaves, upstream)
    expected = distance_gradients(leaves[0], leaves[-1], metric, upstream)
    if y is None:
        expected = [[first + second for first, second in zip(*expected, strict=True)]]
    for ours, (total, size) in zip(got, expected, strict=True):
        assert_rows_close(ours, total, size, 5e-5 if x.dtype == torch.float32 else 1e-13)
    return got


@pytest.fixture(
    params=["cpu", *(pytest.param(card, marks=pytest.mark.cuda) for card in ("", "A100"))]
)
def products(request):
    """A device, and a number of rows whose gradients go by products there."""
    if request.param == "cpu":
        yield "cpu", 400
        return
    with posing_as(request.param):
        yield "cuda", 2100


@pytest.mark.parametrize(
    "kind", ["near-copies", "clusters", "offset", "outlier", "tiny", "huge", "not-finite"]
)
@pytest.mark.parametrize("upstream", ["dense", "uniform", "one-pair-a-row"])
def test_gradients_of_pairs_that_cancel_in_a_product(products, metric, kind, upstream):
    device, rows = products
    x, y = torch.randn(2, rows, 37, device=device)
    if kind == "near-copies":
        y = x + y * torch.logspace(-6, 0, rows, device=device)[:, None]
    elif kind == "clusters":
        centres = 100 * x[torch.arange(rows) % 5]
        x, y = x + centres, y + centres
    elif kind == "offset":
        x, y = x + 1e4, y + 1e4
    elif kind == "outlier":
        x[0], y[9] = x[0] * 1e12, y[9] * 1e-15
    elif kind == "not-finite":
        x[0], x[1, 2], y[3, 0], y[4] = 0, math.nan, math.inf, 0
    else:
        x, y = (part.abs() * (1e-6 if kind == "tiny" else 1e8) for part in (x, y))
    x[7] = y[200]
    given = {
        "dense": None,
        "uniform": torch.ones((), device=device),
        "one-pair-a-row": torch.logspace(-20, 20, rows, device=device).diag(),
    }[upstream]
    check_gradients(x, y, metric, given)
    if upstream == "dense":
        check_gradients(y, None, metric)


@pytest.mark.parametrize("width", [1, 17, 260])
def test_float64_keeps_its_digits_in_products(metric, width):
    x = torch.randn(250, width, dtype=torch.float64)
    x[125:] = x[:125] + x[125:] * torch.logspace(-12, 0, 125)[:, None]
    check(x, None, metric)
    check_gradients(x[:200], x[50:], metric)


@pytest.mark.cuda
@pytest.mark.parametrize("pose", [None, "A100"])
@pytest.mark.parametrize(
    ("first", "second", "width"),
    [
        ((4500,), (9001,), 24),
        ((70,), (150_000,), 20),
        ((150_000,), (70,), 20),
        ((2500,), (1300,), 4096),
        ((300, 130), (300, 300), 20),
        ((2, 1, 1100), (3, 1000), 130),
    ],
    ids=str,
)
def test_gradients_over_several_windows(pose, first, second, width):
    x, y = (torch.randn(*shape, width, device="cuda") for shape in (first, second))
    x[..., -30:, :] = y.flatten(0, -2)[-30:] + 0.01 * x[..., -30:, :]
    with posing_as(pose):
        torch.manual_seed(1)
        got = check_gradients(x, y, "euclidean")
        leaves = x.requires_grad_(), y.requires_grad_()
        matrix = torch_knn.pairwise_distance(*leaves)
        torch.manual_seed(1)
        upstream = torch.randn_like(matrix)
        for _ in range(10):
            for leaf, expected in zip(leaves, got, strict=True):
                assert torch.autograd.grad(matrix, leaf, upstream, True)[0].equal(expected)


def test_results_do_not_depend_on_the_threads(metric):
    x, upstream = torch.randn(2, 450, 40), torch.randn(2, 450, 450)
    x[0, 100:] = x[0, 0] + 1e-3 * x[0, 100:]
    results = []
    for threads in (1, 5):
        torch.set_num_threads(threads)
        leaf = x.clone().requires_grad_()
        matrix = torch_knn.pairwise_distance(leaf, leaf[0], metric)
        results.append((matrix, *torch.autograd.grad(matrix, leaf, upstream)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_higher_derivatives(device, real_metric):
    x, y = (
        torch.randn(*shape, 4, device=device).double().requires_grad_() for shape in ((2, 3), (2,))
    )

    def function(x, y):
        own = torch_knn.pairwise_distance(x, None, real_metric, P).triu(1)
        return torch_knn.pairwise_distance(x, y, real_metric, P), own

    assert torch.autograd.gradcheck(function, (x, y), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (x, y), check_fwd_over_rev=True, nondet_tol=1e-12)


@pytest.mark.torch_version
@pytest.mark.parametrize("kind", ["plain", "near-copies", "offset", "singular"])
def test_higher_derivatives_by_products(device, metric, kind):
    """float32 goes by products, and float64 by the rows of each pair."""
    x, y = torch.randn(2, 1, 9, 4, device=device), torch.randn(3, 9, 4, device=device)
    if kind == "near-copies":
        y[0] = x[0, 0] + y[0] * torch.logspace(-5, 0, 9, device=device)[:, None]
    elif kind == "offset":
        x, y = x + 1e4, y + 1e4
    elif kind == "singular":
        x[0, 0, 0], x[1, 0, 1], y[0, 2], y[1, 3] = math.nan, 0, math.inf, x[0, 0, 5]
    steps, upstream = (torch.randn_like(x), torch.randn_like(y)), torch.randn(2, 3, 9, 9).to(x)

    def derivatives(dtype):
        def along(function):
            return lambda *rows: torch.func.jvp(function, rows, tuple(s.to(dtype) for s in steps))[
                1
            ]

        def matrix(x, y):
            return torch_knn.pairwise_distance(x, y, metric)

        def gradients(*rows):
            return torch.func.vjp(matrix, *rows)[1](upstream.to(dtype))

        rows = x.to(dtype), y.to(dtype)
        return along(matrix)(*rows), *along(gradients)(*rows), *along(along(gradients))(*rows)

    for got, expected in zip(derivatives(torch.float32), derivatives(torch.float64), strict=True):
        assert got.dtype == torch.float32
        assert (got - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.cuda
def test_a_second_derivative_keeps_no_row_for_each_pair(metric):
    x = torch.randn(1000, 512, device="cuda", requires_grad=True)
    matrix = torch_knn.pairwise_distance(x, None, metric)
    (gradient,) = torch.autograd.grad(matrix.square().sum(), x, create_graph=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(gradient.square().sum(), x)
    assert torch.cuda.max_memory_allocated() - before < 100 * matrix.nbytes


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
@pytest.mark.gpu_memory(30)
@pytest.mark.parametrize("name", ["euclidean", "manhattan"])
def test_a_matrix_past_32_bits(name):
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


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("pose", [None, "A100"])
def test_every_kernel_of_a_gradient_by_windows(metric, pose):
    x, y = (torch.randn(rows, 1101, device="cuda") for rows in (350, 371))
    x[1], x[2], x[300:], y[300:] = math.nan, y[5], x[300:] + 50, y[300:] + 50
    with posing_as(pose):
        check_gradients(x, y, metric)
