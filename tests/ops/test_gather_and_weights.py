import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from torch_knn import gather_neighbors, neighbor_weights

INF = math.inf


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float16,
        torch.bfloat16,
        torch.float64,
        torch.complex64,
        torch.int64,
        torch.uint8,
        torch.uint16,
        torch.bool,
        torch.float8_e4m3fn,
    ],
)
def test_gather_keeps_the_dtype(device, dtype):
    values = torch.tensor([[0, 2], [3, 0], [5, 6]], device=device).to(dtype)
    got = gather_neighbors(values, torch.tensor([[2, -1], [0, 1]], device=device), 1)
    assert got.dtype == dtype
    assert got.tolist() == torch.tensor([[[5, 6], [1, 1]], [[0, 2], [3, 0]]]).to(dtype).tolist()


def test_gather_of_labels_keeps_large_integers(device):
    labels, fill = torch.tensor([7, 2**60 + 1], device=device), -(2**60) - 1
    got = gather_neighbors(labels, torch.tensor([[[1, -1, 0]]], device=device), fill)
    assert got.tolist() == [[[2**60 + 1, fill, 7]]]


@pytest.mark.torch_version
def test_gather_of_wide_unsigned_integers_under_vmap(device):
    values = torch.tensor([[65535, 3]], device=device, dtype=torch.uint16)
    indices = torch.tensor([[0, -1, 1]], device=device)
    got = torch.vmap(lambda row: gather_neighbors(row, indices, 40_000))(values)
    assert got.tolist() == [[[65535, 40_000, 3]]]


@pytest.mark.torchscript
@pytest.mark.parametrize("fill", [True, 1, 1.0])
def test_scripted_gather_takes_any_kind_of_number(fill):
    got = torch.jit.script(gather_neighbors)(torch.tensor([False]), torch.tensor([[0, -1]]), fill)
    assert got.tolist() == [[False, True]]


def test_gather_broadcasts_batches(device):
    values, indices = (
        torch.randn(2, 1, 6, 4, device=device),
        torch.randint(0, 6, (3, 5, 2), device=device),
    )
    assert torch.equal(gather_neighbors(values, indices), values[:, 0][:, indices])


def test_gather_from_no_rows(device):
    values = torch.empty(2, 0, 3, device=device, requires_grad=True)
    got = gather_neighbors(values, torch.full((4, 2), -1, device=device), 0.5)
    assert torch.equal(got, torch.full((2, 4, 2, 3), 0.5, device=device))
    assert torch.autograd.grad(got.sum(), values)[0].shape == values.shape


def test_gather_gradients(device):
    values = torch.randn(2, 4, 3, device=device, dtype=torch.float64, requires_grad=True)
    indices = torch.tensor([[1, 1, -1], [3, -1, -1]], device=device)
    assert gradcheck(gather_neighbors, (values, indices), check_forward_ad=True, nondet_tol=1e-12)
    got = gather_neighbors(values, indices)
    got.backward(torch.ones_like(got).where(indices[..., None] >= 0, math.nan))
    assert values.grad[..., 0].tolist() == [[0, 2, 0, 1]] * 2


def test_weights_are_a_softmax_that_skips_padding(device):
    rows = [[1, 1 + 2 * math.log(3), INF], [INF, INF, INF], [4, -INF, INF]]
    got = neighbor_weights(torch.tensor(rows, device=device), torch.tensor(2.0))
    torch.testing.assert_close(got.cpu(), torch.tensor([[0.75, 0.25, 0], [0, 0, 0], [1, 0, 0]]))


@pytest.mark.parametrize("temperature", [0.01, -0.01, 1e-38])
def test_weights_stay_accurate_when_distances_dwarf_the_temperature(device, temperature):
    distances = 5000 + 0.01 * torch.rand(8, 5, device=device)
    temperature = torch.tensor(temperature, device=device)
    expected = (-distances.double() / temperature.double()).softmax(-1)
    torch.testing.assert_close(neighbor_weights(distances, temperature), expected.float())


@pytest.mark.parametrize("shape", [(), (3, 1)])
def test_weight_gradients(device, shape):
    distances = torch.rand(3, 3, device=device, dtype=torch.float64)
    distances[0, 2] = distances[1] = INF
    temperature = 0.5 + torch.rand(shape, device=device, dtype=torch.float64)
    inputs = distances.requires_grad_(), temperature.requires_grad_()
    assert gradcheck(neighbor_weights, inputs, check_forward_ad=True)
    assert gradgradcheck(neighbor_weights, inputs)
    upstream = distances.detach().where(distances.isfinite(), math.nan)
    got = torch.autograd.grad(neighbor_weights(*inputs), inputs, upstream)
    expected = torch.autograd.grad(neighbor_weights(*inputs), inputs, upstream.nan_to_num())
    torch.testing.assert_close(got, expected)


def test_weights_of_half_and_empty_input(device):
    one = torch.tensor(1.0)
    assert neighbor_weights(torch.ones(2, 4, device=device).half(), one).dtype == torch.float32
    assert neighbor_weights(torch.ones(2, 0, device=device), one).shape == (2, 0)
