"""The gradient of the estimator's fit, and the continuity of its transform."""

import pytest
import torch
from torch.autograd import forward_ad
from umap_data import CURVE, digits

import torch_knn
from torch_knn import UMAP, umap


def gradient_of(points, x):
    upstream = torch.linspace(-3, 3, points.numel(), device=points.device).sin().view_as(points)
    return torch.autograd.grad((points * upstream).sum(), x)[0]


def test_a_fit_has_the_same_values_and_the_gradient_of_its_equilibrium(device):
    x = torch.randn(300, 6, device=device, requires_grad=True)
    model = UMAP(random_state=4)
    points = model.fit_transform(x)
    assert not model.embedding_.requires_grad
    assert points.equal(UMAP(random_state=4).fit_transform(x.detach()))
    graph = umap.fuzzy_graph(*torch_knn.knn_graph(x, 14))
    expected = gradient_of(umap.equilibrium(model.embedding_, *graph, *CURVE, seed=4), x)
    assert (gradient_of(points, x) - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.parametrize(
    "metric",
    [
        *("cosine", "correlation", "manhattan", "hellinger", "canberra", "braycurtis"),
        *("seuclidean", "mahalanobis", "haversine", torch.cdist),
    ],
)
def test_a_metric_has_the_gradient_of_its_precomputed_distances(device, metric):
    x = (0.1 + torch.rand(80, 2 if metric == "haversine" else 5, device=device)).requires_grad_()
    rows, others = x[:, None].double(), x[None].double()
    gaps, centred = rows - others, x.double() - x.double().mean(1, keepdim=True)
    unit = torch.nn.functional.normalize

    def root(squares):
        return (squares + torch.eye(80, device=device)).sqrt() * (1 - torch.eye(80, device=device))

    def on_globe():
        rings = rows[..., 0].cos() * others[..., 0].cos()
        halves = (gaps / 2).sin().square()
        return 2 * root(halves[..., 0] + rings * halves[..., 1]).asin()

    roots = unit(x.double().sqrt())
    matrix = {
        "cosine": lambda: 1 - unit(x.double()) @ unit(x.double()).T,
        "correlation": lambda: 1 - unit(centred) @ unit(centred).T,
        "manhattan": lambda: gaps.abs().sum(2),
        "hellinger": lambda: root(1 - roots @ roots.T),
        "canberra": lambda: (gaps.abs() / (rows + others)).sum(2),
        "braycurtis": lambda: gaps.abs().sum(2) / (rows + others).sum(2),
        "seuclidean": lambda: root((gaps.square() / x.double().var(0)).sum(2)),
        "mahalanobis": lambda: root((gaps @ x.double().T.cov().inverse() * gaps).sum(2)),
        "haversine": on_globe,
        torch.cdist: lambda: root(gaps.square().sum(2)),
    }[metric]()
    # Without epochs, both have the same anchor.
    options = {"init": UMAP(random_state=0).fit_transform(x.detach()), "n_epochs": 0}
    got = gradient_of(UMAP(metric=metric, random_state=0, **options).fit_transform(x), x)
    precomputed = UMAP(metric="precomputed", random_state=0, **options)
    expected = gradient_of(precomputed.fit_transform(matrix), x)
    assert (got - expected).norm() < 2e-2 * expected.norm()


@pytest.mark.parametrize("way", ["function", "seuclidean", "mahalanobis"])
def test_a_metric_is_learned_as_column_weights_are(device, way):
    x, weights = torch.randn(120, 5, device=device), torch.ones(5, device=device).requires_grad_()
    fixed = {"init": UMAP(random_state=0).fit_transform(x), "n_epochs": 0, "random_state": 0}
    # The plain root has no derivative where a row meets itself.
    options = {
        "function": {"metric": lambda a, b: ((a[:, None] - b) * weights).square().sum(2).sqrt()},
        "seuclidean": {"metric": way, "metric_kwds": {"V": weights**-2}},
        "mahalanobis": {"metric": way, "metric_kwds": {"VI": weights.square().diag()}},
    }[way]
    got = gradient_of(UMAP(**options, **fixed).fit_transform(x), weights)
    expected = gradient_of(UMAP(**fixed).fit_transform(x * weights), weights)
    assert (got - expected).norm() < 2e-2 * expected.norm()
    with torch.no_grad():
        assert not UMAP(**options, **fixed).fit_transform(x).requires_grad


@pytest.mark.parametrize("metric", ["euclidean", "canberra"])
@pytest.mark.parametrize("method", ["fit_transform", "transform"])
def test_forward_mode_agrees_with_reverse(device, method, metric):
    x, step = torch.rand(2, 60, 4, device=device)
    place = getattr(UMAP(metric=metric, random_state=0).fit(x.flip(1)), method)
    with forward_ad.dual_level():
        move = forward_ad.unpack_dual(place(forward_ad.make_dual(x, step))).tangent
    (gradient,) = torch.autograd.grad(place(x.requires_grad_()), x, move)
    torch.testing.assert_close((gradient * step).sum(), move.square().sum(), rtol=1e-2, atol=0)


@pytest.mark.torch_version
@pytest.mark.parametrize("method", ["fit_transform", "transform", "inverse_transform"])
def test_compiled_code_calls_the_estimator(device, method):
    x = torch.randn(60, 2, device=device, requires_grad=True)
    call = getattr(UMAP(random_state=0).fit(x), method)

    def step(rows):
        return call(2 * rows).sin()

    compiled = torch.compile(step, backend="aot_eager")
    for _ in range(2):
        torch.testing.assert_close(
            gradient_of(compiled(x), x), gradient_of(step(x), x), atol=1e-3, rtol=1e-3
        )


def test_torch_func_is_pointed_to_embed():
    with pytest.raises(ValueError, match=r"umap\.embed"):
        torch.func.grad(lambda x: UMAP().fit_transform(x).sum())(torch.randn(30, 3))


@pytest.mark.parametrize("target_metric", ["categorical", "ordinal", "l2"])
def test_a_supervised_fit_with_copies_has_a_gradient(device, target_metric):
    x = torch.randn(100, 4, device=device).repeat(2, 1)[:150].requires_grad_()
    y = (x[:, 0] * 2).long().abs()
    model = UMAP(target_metric=target_metric, random_state=0)
    points = model.fit_transform(x, y)
    assert points.equal(model.fit_transform(x.detach(), y))
    gradient = gradient_of(points, x)
    assert gradient.isfinite().all()
    assert gradient[:100].ne(0).any(1).all()


def test_the_gradient_reaches_stored_values(device):
    dense = torch.rand(120, 400, device=device) * (torch.rand(120, 400, device=device) < 0.04)
    stored, x = dense.to_sparse().requires_grad_(), dense.clone().requires_grad_()
    model = UMAP(metric="cosine", init=torch.randn(120, 2), n_epochs=0, random_state=0)
    got = gradient_of(model.fit_transform(stored), stored)
    expected = gradient_of(model.fit_transform(x), x) * (dense != 0)
    assert got.is_sparse
    assert (got.to_dense() - expected).norm() < 2e-2 * expected.norm()


@pytest.mark.parametrize(
    "options",
    [
        {"densmap": True},
        {"output_metric": "haversine"},
        {"metric": "jaccard"},
        {"metric": lambda x, y: float(abs(x - y).sum())},
    ],
)
def test_a_fit_without_a_gradient_says_so_in_backward(options):
    x = torch.randn(40, 30).relu().requires_grad_()
    points = UMAP(n_epochs=5, **options).fit_transform(x)
    with pytest.raises(NotImplementedError, match="UMAP has no gradient"):
        points.sum().backward()


@pytest.fixture
def held_out(device):
    rows, labels = digits(device)
    return UMAP(random_state=0).fit(rows[:1500]), rows[1500:], labels[:1500], labels[1500:]


def test_transform_never_jumps_and_its_gradient_explains_the_move(held_out):
    model, rows, *_ = held_out
    size = (model.embedding_.amax(0) - model.embedding_.amin(0)).max()
    times = torch.linspace(0, 1, 2001, device=rows.device, dtype=torch.float64)
    shares = []
    for start, end in zip(rows[:12].double(), rows[12:24].double(), strict=True):
        path = (start + times[:, None] * (end - start)).requires_grad_()
        points = model.transform(path)
        steps = points.diff(dim=0).norm(dim=1)
        # Under a magnifying glass, a jump would keep its size.
        first, last = path.detach()[int(steps.argmax()) :][:2]
        closer = model.transform(first + times[::20, None] * (last - first))
        assert closer.diff(dim=0).norm(dim=1).max() < min(0.1 * steps.max(), 2e-3 * size)
        slopes = torch.autograd.grad(points[:, 0].sum(), path)[0] @ (end - start)
        misfit = torch.trapezoid(slopes, times) - (points[-1, 0] - points[0, 0])
        shares.append(misfit.abs() / steps.sum())
    assert max(shares) < 0.02


def test_new_rows_fill_their_class_s_place(held_out):
    model, rows, fitted_labels, labels = held_out
    points, fitted = model.transform(rows), model.embedding_
    votes = fitted_labels[torch_knn.knn(points, fitted, 5).indices].mode(1).values
    assert (votes == labels).double().mean() > 0.92
    centres = torch.stack([fitted[fitted_labels == c].median(0).values for c in range(10)])
    radius = (points - centres[labels]).norm(dim=1).median()
    assert radius > 0.9 * (fitted - centres[fitted_labels]).norm(dim=1).median()
