"""UMAP's losses, and the sampling of edges."""

import math

import pytest
import torch
from umap_data import CURVE, graph_of

import torch_knn
from torch_knn import umap


def similarity(first, second):
    a, b = CURVE
    return 1 / (1 + a * (first - second).norm(dim=-1) ** (2 * b))


def test_attraction_is_the_weighted_mean(device):
    embedding = torch.randn(60, 3, device=device)
    edge_index, weights = graph_of(torch.randn(60, 5, device=device), 6)
    expected = -(weights * similarity(*embedding[edge_index]).log()).sum() / weights.sum()
    torch.testing.assert_close(umap.loss(embedding, edge_index, weights, *CURVE, 0), expected)
    head, tail = embedding.split(30)
    expected = -similarity(head, tail).log().mean()
    torch.testing.assert_close(umap.edge_loss(head, tail, *CURVE, 0), expected)


def test_repulsion_averages_over_all_other_rows(device):
    embedding = torch.arange(10.0, device=device).view(5, 2) ** 0.7
    edge_index, weights = torch.tensor([[0], [3]], device=device), torch.ones(1, device=device)
    odds = 1 / similarity(embedding[:, None], embedding) - 1 + 0.1
    terms = (1 + 1 / odds).log().fill_diagonal_(0)
    expected = -similarity(embedding[0], embedding[3]).log() + 2 * 7 * terms[[0, 3]].sum() / 8
    many = edge_index.repeat(1, 50_000), weights.repeat(50_000)
    got = umap.loss(embedding, *many, *CURVE, 7, 2.0, seed=0)
    torch.testing.assert_close(got, expected, rtol=0.01, atol=0)


@pytest.mark.usefixtures("deterministic")
def test_losses_pass_gradcheck(device):
    embedding = torch.randn(8, 2, device=device, dtype=torch.float64, requires_grad=True)
    edge_index, weights = graph_of(embedding.detach().cos(), 3)
    for function, inputs in [
        (
            lambda y, w: umap.loss(y, edge_index, w, *CURVE, 3, 0.7, seed=1),
            (embedding, weights + 0.1),
        ),
        (lambda head, tail: umap.edge_loss(head, tail, *CURVE, seed=1), embedding.split(4)),
    ]:
        inputs = [part.detach().requires_grad_() for part in inputs]
        assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)


@pytest.mark.usefixtures("deterministic")
def test_the_module_is_differentiable_in_both_inputs(device):
    inputs = [torch.randn(10, width, device=device).double().requires_grad_() for width in (4, 2)]
    module = torch_knn.nn.UMAPLoss(6, seed=0)
    assert torch.autograd.gradcheck(module, inputs)
    assert all(part.abs().sum() > 0 for part in torch.autograd.grad(module(*inputs), inputs))


@pytest.mark.torch_version
def test_func_transforms_agree_with_autograd(device):
    module = torch_knn.nn.UMAPLoss(4, seed=0)

    def loss(x):
        return module(x, x[:, :2].sin())

    batch = torch.randn(2, 7, 3, device=device, dtype=torch.float64)
    for ours, plain in [
        (torch.func.grad, torch.autograd.functional.jacobian),
        (torch.func.hessian, torch.autograd.functional.hessian),
    ]:
        expected = torch.stack([plain(loss, x) for x in batch])
        torch.testing.assert_close(torch.vmap(ours(loss))(batch), expected)


@pytest.mark.parametrize("rows", [0, 1, 2, 30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_coincident_points_are_finite(device, rows, dtype):
    x = torch.ones(rows, 2, device=device, dtype=dtype, requires_grad=True)
    for loss in (torch_knn.nn.UMAPLoss()(x, x), umap.edge_loss(x, x, *CURVE)):
        assert loss.isfinite()
        assert torch.autograd.grad(loss, x, retain_graph=True)[0].eq(0).all()
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        assert torch.autograd.grad(gradient.sum(), x)[0].isfinite().all()


def test_nan_in_the_embedding_shows_in_loss_and_gradient(device):
    head = torch.tensor([[math.nan], [1.0]], device=device, requires_grad=True)
    loss = umap.edge_loss(head, torch.zeros_like(head), *CURVE)
    assert loss.isnan()
    assert torch.autograd.grad(loss, head)[0][0].isnan()


def loss_and_gradient(embedding, graph, seed):
    loss = umap.loss(embedding, *graph, *CURVE, seed=seed)
    return torch.cat([loss[None], torch.autograd.grad(loss, embedding)[0].flatten()])


def test_seeds(device):
    embedding = torch.randn(3000, 2, device=device, requires_grad=True)
    graph = graph_of(embedding.detach())
    for draw in (
        lambda seed: loss_and_gradient(embedding, graph, seed),
        lambda seed: umap.sample_edges(*graph, 100, seed),
    ):
        torch.manual_seed(5)
        first = draw(None)
        assert not first.equal(draw(None))
        torch.manual_seed(5)
        assert draw(1).equal(draw(1))
        assert not draw(1).equal(draw(2))
        assert first.equal(draw(None))


@pytest.mark.torch_version
def test_compiled_code_draws_anew(device):
    x = torch.randn(50, 2, device=device)
    compiled = torch.compile(torch_knn.nn.UMAPLoss(), fullgraph=True)
    assert compiled(x, x) != compiled(x, x)


@pytest.mark.torchscript
def test_every_function_scripts(device):
    def embed(x: torch.Tensor, labels: torch.Tensor):
        distances, indices = torch_knn.knn_graph(x, 5)
        edges, weights = umap.fuzzy_graph(distances, indices)
        weights = umap.supervise(edges, weights, labels)
        a, b = umap.curve_parameters()
        y = umap.optimize_layout(umap.spectral_init(edges, weights, len(x)), edges, weights, a, b)
        ends = y[umap.sample_edges(edges, weights, 9, 0)]
        return y, umap.edge_loss(ends[0], ends[1], a, b, 5, 1.0, 0)

    inputs = torch.randn(40, 3, device=device), torch.arange(40, device=device) % 3
    torch.testing.assert_close(torch.jit.script(embed)(*inputs), embed(*inputs), rtol=0, atol=0)
    assert torch.jit.script(torch_knn.nn.UMAPLoss())(inputs[0], inputs[0]) > 0


def test_edges_are_drawn_by_weight_in_both_directions(device):
    edge_index = torch.tensor([[0, -1, 2, 4], [1, -1, 3, 5]], device=device)
    heads, tails = umap.sample_edges(
        edge_index, torch.tensor([1.0, 9, 3, 0], device=device), 80_000
    )
    assert tails.equal(heads ^ 1)
    expected = torch.tensor([1, 1, 3, 3, 0, 0], device=device) / 8
    torch.testing.assert_close(heads.bincount(minlength=6) / 80_000, expected, atol=0.01, rtol=0)
    assert umap.sample_edges(edge_index, torch.zeros(4, device=device), 3).eq(-1).all()


@pytest.mark.cuda
def test_a_cuda_graph_replays_with_new_negatives():
    x = torch.randn(500, 8, device="cuda", requires_grad=True)

    def step(seed):
        graph = graph_of(x)
        head, tail = torch_knn.gather_neighbors(x, umap.sample_edges(*graph, 64, seed))
        loss = umap.loss(x, *graph, *CURVE, seed=seed) + umap.edge_loss(
            head, tail, *CURVE, seed=seed
        )
        return torch.autograd.grad(loss, x)[0]

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        seeded, drawn = step(3), step(None)
    graph.replay()
    first = drawn.clone()
    x.detach().normal_()
    graph.replay()
    torch.testing.assert_close(seeded, step(3))
    second = drawn.clone()
    graph.replay()
    assert not torch.allclose(first, second)
    assert not torch.allclose(second, drawn)


@pytest.mark.cuda
def test_nothing_waits_for_the_device():
    x = torch.randn(500, 8, device="cuda", requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = torch_knn.knn_graph(x, 5)
        placed = umap.transform(*found, x, *CURVE, x)
        loss = torch_knn.nn.UMAPLoss()(x, placed)
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        (second,) = torch.autograd.grad(gradient.square().sum(), x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert second.isfinite().all()
