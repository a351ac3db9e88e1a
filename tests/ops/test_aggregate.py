"""aggregate_neighbors."""

import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from torch_knn import aggregate_neighbors, gather_neighbors, neighbor_weights, radius

REDUCTIONS = ["sum", "mean", "max", "min"]


@pytest.fixture(params=REDUCTIONS)
def reduce(request):
    return request.param


def plain(values, indices, weights, reduce):
    batch = torch.broadcast_shapes(values.shape[:-2], indices.shape[:-2], weights.shape[:-2])
    indices = indices.expand(*batch, -1, -1)
    rows = indices.clamp_min(0).flatten(-2)[..., None].expand(*batch, -1, values.shape[-1])
    gathered = values.expand(*batch, -1, -1).gather(-2, rows).unflatten(-2, indices.shape[-2:])
    present = indices[..., None] >= 0
    products = weights[..., None].where(present, 0) * gathered.where(present, 0)
    if reduce in ("sum", "mean"):
        return products.sum(-2) / (present.sum(-2).clamp_min(1) if reduce == "mean" else 1)
    sign = 1 if reduce == "max" else -1
    chosen = (sign * products).where(present, -math.inf).argmax(-2, keepdim=True)
    return products.gather(-2, chosen).squeeze(-2)


def check(values, indices, weights, reduce):
    leaves = [part.detach().requires_grad_() for part in (values, weights) if part is not None]
    got = aggregate_neighbors(leaves[0], indices, *leaves[1:], reduce=reduce)
    wide = [part.detach().double().requires_grad_() for part in leaves]
    expected = plain(wide[0], indices, (*wide, torch.ones_like(indices))[1], reduce)
    upstream = torch.randn_like(got)
    ours = got, *torch.autograd.grad(got, leaves, upstream)
    theirs = expected, *torch.autograd.grad(expected, wide, upstream.double())
    for own, other, source in zip(ours, theirs, (values, *leaves), strict=True):
        assert own.dtype == source.dtype
        # One rounding to the dtype, beside the error of a sum in float32 or float64.
        slack = (1e-14 if values.dtype == torch.float64 else 3e-6) * other.abs().max().item()
        last_place = torch.finfo(own.dtype)
        torch.testing.assert_close(
            own.double(), other, rtol=last_place.eps / 2, atol=slack + last_place.tiny
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("k", "columns"), [(1, 1), (7, 3), (20, 8), (5, 70), (33, 264), (2, 515)])
@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.usefixtures("several_threads")
def test_values_and_gradients(device, reduce, dtype, k, columns, has_weights):
    values = torch.randn(90, columns, device=device).to(dtype)
    indices = torch.randint(-20, 90, (150, k), device=device).clamp_min(-1)
    indices[3] = -1
    weights = torch.randn(150, k, device=device).to(dtype).where(indices >= 0, math.nan)
    weights[(indices < 0).all(1)] = math.inf
    check(values, indices, weights if has_weights else None, reduce)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("columns", [5, 24])
def test_rows_that_many_choose(device, reduce, dtype, columns):
    counts = torch.tensor([127, 128, 129, 0, 256, 1, 3000, 255, 104], device=device)
    indices = (torch.arange(9, device=device) - 1).repeat_interleave(counts)
    indices = indices[torch.randperm(4000, device=device)].view(-1, 8)
    values = torch.randn(12, columns, device=device).to(dtype)
    check(values, indices, torch.randn(500, 8, device=device), reduce)


@pytest.mark.parametrize(
    "batches",
    [
        ((2,), (2,), (2,)),
        ((), (2, 3), (2, 3)),
        ((2, 1), (2, 3), (1, 3)),
        ((3,), (2, 1), ()),
        ((2, 1, 4), (3, 1), (3, 4)),
        ((), (), (2,)),
    ],
    ids=str,
)
def test_batches_broadcast(device, reduce, batches):
    values = torch.randn(*batches[0], 6, 4, device=device)
    indices = torch.randint(-1, 6, (*batches[1], 5, 3), device=device, dtype=torch.int32)
    check(values, indices.long(), torch.randn(*batches[2], 5, 3, device=device), reduce)
    got = aggregate_neighbors(values, indices, reduce=reduce)
    assert got.is_contiguous()
    assert got.equal(aggregate_neighbors(values, indices.long(), reduce=reduce))


def test_any_strides(device, reduce):
    values = torch.randn(8 * 30 + 1, device=device)[1:].view(30, 8)
    indices = torch.randint(0, 30, (4, 20), device=device).T
    check(values, indices, torch.randn(4, device=device).expand(20, 4), reduce)
    check(values.T.contiguous().T, indices, None, reduce)


def test_a_vector_of_values(device):
    values = torch.tensor([1.0, 2.0, 6.0], device=device)
    indices = torch.tensor([[[0, 2, -1], [-1, -1, -1]]], device=device)
    got = [aggregate_neighbors(values, indices, reduce=name).tolist() for name in REDUCTIONS]
    assert got == [[[7, 0]], [[3.5, 0]], [[6, 0]], [[1, 0]]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_summed_in_float32_and_rounded_once(device, dtype):
    every = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    indices = torch.arange(2**16, device=device)[:, None].expand(-1, 2)
    for weight in (0.25, 0.3, 0.5 + 2**-12, 0.5 + 2**-9, 1.0):
        weights = torch.full((2**16, 2), weight, device=device)
        weights[:, 1] = 0.5
        exact = every.double() * weights.double().sum(1)
        is_exact = (exact.float() == exact) | exact.isnan()
        got = aggregate_neighbors(every, indices, weights)
        expected = exact.float().to(dtype)
        torch.testing.assert_close(
            got[is_exact], expected[is_exact], rtol=0, atol=0, equal_nan=True
        )
    ones = torch.ones(1, dtype=dtype, device=device)
    assert aggregate_neighbors(ones, indices.new_zeros(1, 4096)) == 4096


@pytest.mark.parametrize("k", [3, 10, 10_000, 3_000_000])
def test_a_mean_of_equal_values_is_that_value(device, k):
    values = torch.tensor([[3, 0.1]], device=device)
    got = aggregate_neighbors(
        values, torch.zeros(1, k, dtype=torch.int64, device=device), None, "mean"
    )
    assert got[0, 0] == 3
    assert got[0, 1].item() == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize("name", ["max", "min"])
def test_the_first_of_equal_extremes_gets_the_gradient(device, name):
    values = torch.tensor([[2.0], [2.0], [2.0]], device=device, requires_grad=True)
    weights = torch.ones(1, 4, device=device, requires_grad=True)
    indices = torch.tensor([[-1, 1, 0, 1]], device=device)
    aggregate_neighbors(values, indices, weights, name).backward()
    assert values.grad.tolist() == [[0], [1], [0]]
    assert weights.grad.tolist() == [[0, 2, 0, 0]]


def test_values_that_are_not_finite(device, reduce):
    values = torch.tensor([math.nan, 1, math.inf, -math.inf], device=device)
    indices = torch.tensor([[1, 0, 1], [-1, 1, -1], [2, 2, -1], [-1, 3, 3]], device=device)
    expected = torch.tensor([math.nan, 1, math.inf, -math.inf], device=device)
    got = aggregate_neighbors(values, indices, reduce=reduce)
    torch.testing.assert_close(got, expected, equal_nan=True)


@pytest.mark.parametrize("columns", [1, 8])
def test_a_query_with_nan_gets_nan_and_one_without_neighbours_0(device, reduce, columns):
    query = torch.tensor([[0.0], [math.nan], [9]], device=device)
    distances, indices = radius(query, query[:1], 1.0, 3)
    weights = neighbor_weights(distances, torch.tensor(1.0))
    got = aggregate_neighbors(torch.ones(1, columns, device=device), indices, weights, reduce)
    expected = torch.tensor([[1], [math.nan], [0]], device=device).expand(3, columns)
    torch.testing.assert_close(got, expected, equal_nan=True)


def test_padding_gets_no_gradient_whatever_arrives(device, reduce):
    values = torch.ones(2, 3, device=device, requires_grad=True)
    weights = torch.ones(2, 2, device=device, requires_grad=True)
    got = aggregate_neighbors(
        values, torch.tensor([[-1, -1], [1, -1]], device=device), weights, reduce
    )
    got.backward(torch.tensor([[math.nan], [1]], device=device).expand(2, 3))
    assert values.grad.tolist() == [[0] * 3, [1] * 3]
    assert weights.grad.tolist() == [[0, 0], [3, 0]]


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)], ids=str)
@pytest.mark.parametrize("batch", [(), (0,)], ids=str)
def test_empty_input(device, reduce, batch, sizes):
    m, n, k, columns = sizes
    values = torch.randn(*batch, m, columns, device=device, requires_grad=True)
    weights = torch.randn(n, k, device=device, requires_grad=True)
    got = aggregate_neighbors(values, torch.full((n, k), -1, device=device), weights, reduce)
    assert got.equal(torch.zeros(*batch, n, columns, device=device))
    assert not any(part.any() for part in torch.autograd.grad(got.sum(), (values, weights)))


def test_higher_derivatives(device, reduce):
    inputs = [
        torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True)
        for shape in ((2, 4, 3), (3, 3))
    ]
    indices = torch.tensor([[1, 1, -1], [3, 0, 2], [-1, -1, -1]], device=device)

    def function(values, weights):
        return (
            aggregate_neighbors(values, indices, weights, reduce).sin(),
            aggregate_neighbors(values, indices, weights.detach().new_ones(3, 3), reduce).sin(),
        )

    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


@pytest.mark.torch_version
@pytest.mark.parametrize("mapped", [{0}, {1}, {2}, {0, 1, 2}], ids=str)
@pytest.mark.parametrize(
    "transform",
    [torch.func.grad, torch.func.jacfwd, torch.func.hessian],
    ids=lambda transform: transform.__name__,
)
def test_func_derivatives_under_vmap(device, reduce, mapped, transform):
    arguments = (
        torch.randn(3, 2, 5, 2, device=device, dtype=torch.float64),
        torch.randint(-1, 5, (3, 4, 2), device=device),
        torch.randn(3, 2, 4, 2, device=device, dtype=torch.float64),
    )

    def derivatives(function):
        return transform(lambda *given: function(*given, reduce).sin().sum(), (0, 2))

    dims = tuple(0 if i in mapped else None for i in range(3))
    given = [a if i in mapped else a[0] for i, a in enumerate(arguments)]
    torch.testing.assert_close(
        *(
            torch.vmap(derivatives(function), dims)(*given)
            for function in (aggregate_neighbors, plain)
        )
    )


def test_a_memory_bank_may_change_unless_the_weights_need_it(device, reduce):
    start = torch.randn(6, 4, device=device, requires_grad=True)
    with torch.inference_mode():
        indices = torch.randint(0, 6, (5, 3), device=device)
    weights = torch.rand(5, 3, device=device)
    (expected,) = torch.autograd.grad(
        aggregate_neighbors(start, indices, weights, reduce).sum(), start
    )
    bank = start.clone()
    total = aggregate_neighbors(bank, indices, weights, reduce).sum()
    bank.detach().zero_()
    assert torch.autograd.grad(total, start)[0].equal(expected)


@pytest.mark.parametrize("function", [aggregate_neighbors, gather_neighbors])
@pytest.mark.usefixtures("several_threads")
def test_gradients_repeat_on_lopsided_data(device, function):
    values = torch.randn(3000, 40, device=device, requires_grad=True)
    indices = (3000 ** torch.rand(5000, 9, device=device)).long() - 2
    got = function(values, indices)
    upstream = torch.randn_like(got)
    first, *others = (
        torch.autograd.grad(got, values, upstream, retain_graph=True)[0] for _ in range(10)
    )
    assert all(other.equal(first) for other in others)
    terms = upstream.view(5000, -1, 40).expand(-1, 9, -1)[indices >= 0].double()
    expected = values.new_zeros(3000, 40).double().index_add(0, indices[indices >= 0], terms)
    torch.testing.assert_close(first.double(), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.cuda
def test_an_index_out_of_range_shows_as_nan(reduce):
    values = torch.ones(2, 3, 8, device="cuda", requires_grad=True)
    indices = torch.tensor([[0, 3], [1, -1], [-2, 2]], device="cuda")
    got = aggregate_neighbors(values, indices, reduce=reduce)
    assert got[..., 0].isnan().tolist() == [[True, False, True]] * 2
    assert torch.autograd.grad(got.sum(), values)[0].isfinite().all()


@pytest.mark.cuda
def test_no_row_is_kept_for_each_pair(reduce):
    values = torch.randn(4096, 256, device="cuda", requires_grad=True)
    indices = torch.randint(0, 4096, (4096, 64), device="cuda")
    weights = torch.rand(4096, 64, device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    total = aggregate_neighbors(values, indices, weights, reduce).square().sum()
    gradients = torch.autograd.grad(total, (values, weights), create_graph=True)
    torch.autograd.grad(sum(part.square().sum() for part in gradients), (values, weights))
    assert torch.cuda.max_memory_allocated() - before < 64 * values.nbytes / 3


@pytest.mark.cuda
def test_a_cuda_graph_replays_a_training_step(reduce):
    values, weights = torch.randn(2, 900, 16, device="cuda"), torch.rand(2, 700, 9, device="cuda")
    indices = torch.randint(-1, 900, (2, 700, 9), device="cuda")

    def step():
        leaves = values.detach().requires_grad_(), weights.detach().requires_grad_()
        got = aggregate_neighbors(leaves[0], indices, leaves[1], reduce)
        total = got.square().sum() + gather_neighbors(leaves[0], indices).square().sum()
        return got.detach(), *torch.autograd.grad(total, leaves)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    indices.random_(0, 3)
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.gpu_memory(20)
def test_values_past_32_bits():
    values = torch.zeros(2**23 + 5, 256, device="cuda", dtype=torch.bfloat16)
    values[-1] = 3
    indices = torch.tensor([[0, len(values) - 1]], device="cuda")
    got = aggregate_neighbors(values.requires_grad_(), indices)
    (gradient,) = torch.autograd.grad(got.sum(), values)
    assert got.eq(3).all()
    assert gradient[:, -1].nonzero().T.equal(indices)
