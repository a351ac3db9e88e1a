import math

import pytest
import torch
from oracle import pair_distances
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import torch_knn

pytestmark = pytest.mark.torch_version

# Atomic additions on CUDA do not repeat to the last bit.
CHECKS = {"nondet_tol": 1e-12, "check_batched_grad": True}


def leaf(*shape, device, dtype=torch.float64):
    return torch.randn(*shape, device=device, dtype=dtype, requires_grad=True)


def finite_part(distances):
    return distances.where(distances.isfinite(), 0)


@pytest.mark.parametrize(
    ("query_batch", "corpus_batch"), [((), ()), ((2,), (2,)), ((2,), ()), ((1,), (2,))]
)
def test_knn_to_second_order(device, metric, query_batch, corpus_batch):
    inputs = leaf(*query_batch, 3, 3, device=device), leaf(*corpus_batch, 4, 3, device=device)

    def search(query, corpus):
        return finite_part(torch_knn.knn(query, corpus, 5, metric).distances)

    assert gradcheck(search, inputs, check_forward_ad=True, **CHECKS)
    assert gradgradcheck(search, inputs, check_fwd_over_rev=True, **CHECKS)


def test_ragged_masked_graph_to_third_order(device, metric):
    x = leaf(7, 2, device=device)
    ptr, mask = torch.tensor([0, 3, 3, 7], device=device), torch.arange(7, device=device) != 4

    def graph(x):
        return finite_part(torch_knn.knn_graph(x, 3, metric, ptr=ptr, mask=mask).distances)

    def gradient(x):
        return torch.autograd.grad(graph(x).sin().sum(), x, create_graph=True)

    assert gradgradcheck(graph, x, check_fwd_over_rev=True, **CHECKS)
    assert gradgradcheck(gradient, x, **CHECKS)


@pytest.mark.parametrize("side", [0, 1])
def test_one_side_alone(device, metric, side):
    inputs = [leaf(3, 2, device=device), leaf(5, 2, device=device)]
    inputs[1 - side].requires_grad_(False)
    indices = torch.tensor([[0, 0], [4, 1], [2, 0]], device=device)

    def measure(query, corpus):
        return torch_knn.neighbor_distance(query, corpus, indices, metric)

    assert gradcheck(measure, inputs, check_forward_ad=True, **CHECKS)
    assert gradgradcheck(measure, inputs, check_fwd_over_rev=True, **CHECKS)


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize(("width", "k"), [(3, 4), (64, 70), (131, 9)])
def test_float32_gradients_match_float64(device, metric, width, k, in_order, request):
    if in_order:
        request.getfixturevalue("deterministic")
    offset = 3000 if "euclidean" in metric else 0
    inputs = [
        (offset + torch.randn(rows, width, device=device)).requires_grad_() for rows in (150, 90)
    ]
    found = torch_knn.knn(*inputs, k, metric)
    upstream = torch.randn_like(found.distances)
    got = torch.autograd.grad(found.distances, inputs, upstream)
    wide = [x.detach().double().requires_grad_() for x in inputs]
    expected = torch.autograd.grad(
        pair_distances(*wide, found.indices, metric), wide, upstream.double()
    )
    for a, b in zip(got, expected, strict=True):
        torch.testing.assert_close(a.double(), b, rtol=0, atol=1e-5 * b.abs().max().item())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gradients_have_their_inputs_dtypes(device, dtype):
    query = torch.tensor([[0.0, 0.0]], device=device, dtype=dtype, requires_grad=True)
    corpus = torch.tensor([[0.0, 400.0]], device=device, dtype=torch.float64, requires_grad=True)
    torch_knn.knn(query, corpus, 1).distances.sum().backward()
    assert (query.grad.dtype, query.grad.tolist()) == (dtype, [[0, -1]])
    assert (corpus.grad.dtype, corpus.grad.tolist()) == (torch.float64, [[0, 1]])


def derivatives(function, x, upstream):
    """Of the first three orders in reverse mode, and the first in forward mode."""
    results = list(torch.autograd.grad(function(x), x, upstream, create_graph=True))
    for _ in range(2):
        results += torch.autograd.grad(results[-1].sin().sum(), x, create_graph=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), x.detach().square())
        return [*results, forward_ad.unpack_dual(function(dual)).tangent]


def test_padding_and_bad_rows_leave_no_trace(device, metric):
    clean = leaf(5, 3, device=device)
    bad = torch.tensor([[math.nan, 0, 0], [1, math.inf, 1]], device=device)
    dirty = torch.cat([bad, clean.detach()]).requires_grad_()
    upstream = torch.full((7, 6), math.nan, device=device, dtype=torch.float64)
    upstream[2:, :4] = torch.randn(5, 4)

    def graph(k):
        return lambda x: torch_knn.knn_graph(x, k, metric).distances

    got = derivatives(graph(6), dirty, upstream)
    expected = derivatives(graph(4), clean, upstream[2:, :4])
    for a, b in zip(got, expected, strict=True):
        wanted = torch.zeros_like(a)
        wanted[2:, : b.shape[1]] = b
        torch.testing.assert_close(a, wanted)


def test_given_pairs_with_a_non_finite_row_are_nan_without_gradient(device, metric):
    x = torch.tensor(
        [[1.0, 2.0], [math.inf, 0.0], [math.nan, 1.0]], device=device, requires_grad=True
    )
    indices = torch.tensor([[1, 2, -1], [0, 1, -1], [0, 2, -1]], device=device)
    found = torch_knn.neighbor_distance(x, x, indices, metric)
    assert found.isnan().tolist() == [[True, True, False], [True] * 3, [True] * 3]
    found.backward(torch.ones_like(found))
    assert not x.grad.any()


@pytest.mark.parametrize(
    ("name", "rows"),
    [("euclidean", [[1.0, 2.0], [1.0, 2.0]]), ("cosine", [[0.0, 0.0], [1.0, 2.0]])],
)
def test_singular_derivatives_are_zero(device, name, rows):
    x = torch.tensor(rows, device=device, requires_grad=True)
    upstream = torch.ones(2, 1, device=device)
    for result in derivatives(lambda x: torch_knn.knn_graph(x, 1, name).distances, x, upstream):
        assert torch.equal(result, torch.zeros_like(result))


@pytest.mark.usefixtures("deterministic")
def test_deterministic_backward_repeats(device, metric):
    query = leaf(1, 3000, 24, device=device, dtype=torch.float32)
    corpus = leaf(3, 12, 24, device=device, dtype=torch.float32)
    found = torch_knn.knn(query, corpus, 8, metric).distances
    upstream = torch.randn_like(found)
    first, *later = (
        torch.autograd.grad(found, (query, corpus), upstream, retain_graph=True) for _ in range(4)
    )
    assert all(torch.equal(a, b) for again in later for a, b in zip(first, again, strict=True))


def test_only_backward_from_distances_needs_the_corpus_unmodified(device):
    query, values = leaf(4, 3, device=device), leaf(9, 2, device=device)
    bank = torch.randn(9, 3, device=device, dtype=torch.float64)
    found = torch_knn.knn(query, bank, 2)
    bank.zero_()
    torch_knn.gather_neighbors(values, found.indices).sum().backward()
    assert values.grad.sum() == 4 * 2 * 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        found.distances.sum().backward()


def test_backward_frees_what_it_saved(device):
    found = torch_knn.knn_graph(leaf(4, 3, device=device), 2).distances
    found.backward(torch.ones_like(found))
    with pytest.raises(RuntimeError, match="a second time"):
        found.backward(torch.ones_like(found))
