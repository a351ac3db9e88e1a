"""The layout that has a gradient: `equilibrium`, and `embed` around it."""

import math
import warnings

import pytest
import torch
from umap_data import CURVE, agreement, assert_compact, digits, graph_of, islands, trustworthiness

import torch_knn
from torch_knn import umap

pytestmark = pytest.mark.filterwarnings("error:.*did not converge")


def problem(n, width, device, dtype=torch.float64):
    rows = torch.randn(n, 4, device=device, dtype=dtype)
    edge_index, weights = graph_of(rows, 5)
    start = umap.spectral_init(edge_index, weights, n, width)
    anchor = umap.optimize_layout(start, edge_index, weights, *CURVE, 50).to(dtype)
    # Finite differences must not make a weight negative.
    return anchor, edge_index, weights + 0.01


def energy(layout, anchor, edge_index, weights, a, b, spring):
    """Of a graph so small that all pairs repel."""
    n, is_edge = len(layout), edge_index[0] >= 0
    ends, weights = edge_index[:, is_edge], weights[is_edge]
    odds = a * ((layout[:, None] - layout).square().sum(2) + 0.05) ** b
    totals = weights.new_zeros(n).index_add(0, ends.flatten(), weights.repeat(2))
    pull = 2 * weights @ odds[ends[0], ends[1]].log1p()
    push = 5 / (2 * (n - 1)) * totals @ odds.reciprocal().log1p().sum(1)
    return pull + push + spring / 2 * (layout - anchor).square().sum()


@pytest.mark.parametrize(("n", "width"), [(2, 1), (3, 2), (40, 2), (129, 5)])
@pytest.mark.parametrize("curve", [CURVE, umap.curve_parameters(0.9)])
def test_it_is_a_minimum_of_the_stated_energy(device, n, width, curve):
    anchor, *graph = problem(n, width, device)
    layout = umap.equilibrium(anchor, *graph, *curve, 0.5)

    def at(points):
        return energy(points, anchor, *graph, *curve, 0.5)

    assert torch.func.grad(at)(layout).abs().max() < 1e-9
    hessian = torch.autograd.functional.hessian(at, layout).view(layout.numel(), -1)
    assert torch.linalg.eigvalsh(hessian)[0] > 0


@pytest.mark.torch_version
@pytest.mark.parametrize(("n", "width"), [(2, 2), (30, 3), (400, 2)])
@pytest.mark.parametrize("spring", [1.0, 0.1])
def test_derivatives_agree_with_finite_differences(device, n, width, spring):
    anchor, edge_index, weights = problem(n, width, device)
    assert torch.autograd.gradcheck(
        lambda y, w: umap.equilibrium(y, edge_index, w, *CURVE, spring),
        (anchor.requires_grad_(), weights.requires_grad_()),
        atol=1e-6,
        rtol=1e-4,
        fast_mode=True,
        check_forward_ad=True,
    )


def test_the_gradient_reaches_the_rows(device):
    x = digits(device, 300)[0].double() + torch.rand(300, 64, device=device)
    anchor, step = umap.embed(x), torch.randn_like(x)
    upstream = torch.randn_like(anchor)

    def loss(rows):
        return (umap.embed(rows, anchor=anchor) * upstream).sum()

    moved = (loss(x + 1e-6 * step) - loss(x - 1e-6 * step)) / 2e-6
    assert (torch.func.grad(loss)(x) * step).sum().item() == pytest.approx(moved.item(), rel=1e-4)


def test_float32_has_the_gradient_of_float64(device):
    anchor, edge_index, weights = problem(1000, 2, device)
    upstream, gradients = torch.randn_like(anchor), []
    for dtype in (torch.float32, torch.float64):
        leaf = weights.to(dtype).requires_grad_()
        layout = umap.equilibrium(anchor.to(dtype), edge_index, leaf, *CURVE)
        gradients += torch.autograd.grad(layout, leaf, upstream.to(dtype))
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()


def test_the_layout_is_as_good_as_a_fit_and_stays_so_in_a_loop(device):
    x = digits(device)[0]
    least = trustworthiness(x, torch_knn.UMAP(random_state=0).fit_transform(x)) - 0.005
    layout = umap.embed(x)
    assert trustworthiness(x, layout) > least
    for _ in range(30):
        layout = umap.embed(x, anchor=layout)
    assert trustworthiness(x, layout) > least


def test_column_weights_are_learned_through_the_layout(device):
    pixels, labels = digits(device, 1400)
    x, held = torch.cat([pixels, 12 * torch.randn_like(pixels)], 1).split(700)
    same = labels[:700, None] == labels[:700]
    log_scale = torch.zeros(128, device=device, requires_grad=True)
    optimizer, anchor = torch.optim.Adam([log_scale], 0.1), None
    for _ in range(12):
        layout = umap.embed(x * log_scale.exp(), anchor=anchor)
        affinity = 1 / (1 + torch_knn.pairwise_distance(layout, metric="sqeuclidean"))
        optimizer.zero_grad()
        (-(((affinity * same).sum(1) - 1) / (affinity.sum(1) - 1)).log().mean()).backward()
        optimizer.step()
        anchor = layout.detach()
    assert agreement(umap.embed(held), labels[700:]) < 0.3
    assert agreement(umap.embed(held * log_scale.detach().exp()), labels[700:]) > 0.8


@pytest.mark.parametrize("kind", ["none", "one", "two", "equal", "copies", "islands"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_hard_rows_have_finite_gradients(device, kind, dtype):
    x = {
        "none": torch.randn(0, 3),
        "one": torch.randn(1, 3),
        "two": torch.randn(2, 3),
        "equal": torch.ones(50, 3),
        "copies": torch.randn(20, 3).repeat(20, 1),
        "islands": islands([200, 16, 40, 15])[0],
    }[kind].to(device, dtype)
    layout = umap.embed(x.requires_grad_())
    assert (layout.shape, layout.dtype) == ((len(x), 2), dtype)
    assert torch.autograd.grad(layout, x, torch.randn_like(layout))[0].isfinite().all()
    if len(x) > 0:
        assert_compact(layout.detach())


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_copies_share_a_point_in_a_layout_as_good_as_without_them(device, metric):
    x = digits(device, 300)[0]
    originals = torch.cat([torch.arange(300).repeat(16), torch.full([2000], 7)])
    originals = originals[torch.randperm(len(originals))].to(device)
    layout = umap.embed(x[originals], metric=metric)
    points = layout.new_empty(300, 2).index_copy(0, originals, layout)
    assert torch.equal(points[originals], layout)
    assert trustworthiness(x, points) > trustworthiness(x, umap.embed(x, metric=metric)) - 0.01


def test_copies_change_neither_an_equilibrium_nor_its_gradient(device):
    x = torch.randn(200, 5, dtype=torch.float64, device=device, requires_grad=True)
    anchor, upstream = umap.embed(x.detach()), torch.randn_like(x[:, :2])
    results = []
    for count in (1, 20):
        rows, start = (part.repeat_interleave(count, 0) for part in (x, anchor))
        layout = umap.embed(rows, anchor=start)[count - 1 :: count]
        results.append((layout, *torch.autograd.grad(layout, x, upstream)))
    torch.testing.assert_close(*results)


@pytest.mark.torch_version
@pytest.mark.parametrize("has_edges", [False, True])
def test_a_vertex_without_edges_stays_at_its_anchor(device, has_edges):
    _, edge_index, weights = problem(10, 2, device)
    anchor = torch.randn(20, 2, dtype=torch.float64, device=device, requires_grad=True)
    edge_index = torch.where((edge_index >= 0) & has_edges, 2 * edge_index, -1)

    def layout(anchor, weights):
        return umap.equilibrium(anchor, edge_index, weights, *CURVE)

    assert torch.equal(layout(anchor, weights)[1::2], anchor[1::2])
    assert torch.autograd.gradcheck(
        layout, (anchor, weights.requires_grad_()), fast_mode=True, check_forward_ad=True
    )


def test_points_that_share_an_anchor_part(device):
    _, *graph = problem(60, 2, device, torch.float32)
    layout = umap.equilibrium(torch.zeros(60, 2, device=device), *graph, *CURVE)
    assert layout.std(0).min() > 0.3


@pytest.mark.usefixtures("several_threads")
def test_results_repeat_whatever_the_threads(device):
    anchor, edge_index, weights = problem(3000, 2, device, torch.float32)
    results = []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        layout = umap.equilibrium(anchor, edge_index, weights.requires_grad_(), *CURVE)
        results.append((layout, torch.autograd.grad(layout, weights, anchor)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_solve_that_does_not_converge_says_so(device):
    anchor, *graph = problem(40, 2, device)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        with pytest.warns(UserWarning, match="equilibrium did not converge"):
            umap.equilibrium(anchor, *graph, *CURVE, spring=1e-9, repulsion_strength=1e6)


def test_an_overflow_upstream_is_passed_on(device):
    anchor, *graph = problem(40, 2, device)
    layout = umap.equilibrium(anchor.requires_grad_(), *graph, *CURVE)
    assert torch.autograd.grad(layout, anchor, layout * math.inf)[0].isnan().all()


def test_a_second_derivative_is_refused(device):
    anchor, *graph = problem(10, 2, device)
    layout = umap.equilibrium(anchor.requires_grad_(), *graph, *CURVE)
    (gradient,) = torch.autograd.grad(layout.sum(), anchor, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spring": 0.0}, "spring must be"),
        ({"tolerance": math.nan}, "tolerance must be"),
        ({"n_neighbors": 1}, "n_neighbors must be"),
        ({"anchor": torch.zeros(20, 3)}, r"anchor must have shape \[20, 2\]"),
        ({"anchor": torch.full((20, 2), math.nan)}, "anchor must be finite"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(RuntimeError, match=message):
        umap.embed(torch.randn(20, 4), **options)


@pytest.mark.parametrize("anchor", [None, torch.zeros(20, 2)])
def test_a_row_with_nan_is_named_as_the_cause(anchor):
    with pytest.raises(RuntimeError, match="A row with NaN"):
        umap.embed(torch.randn(20, 4).index_fill(0, torch.tensor(3), math.nan), anchor=anchor)
