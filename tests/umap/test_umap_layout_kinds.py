"""densMAP, curved layouts, and layouts that numbers guide.

Where a bound comes with a figure of umap-learn's, that is from release 0.6.1 on the same data.
"""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_friedman1
from sklearn.manifold import trustworthiness as trustworthiness_by
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from umap_data import CURVE, digits, graph_of, trustworthiness

import torch_knn
from torch_knn import UMAP, umap


def correlation(first, second):
    return float(torch.stack([first, second]).corrcoef()[0, 1])


def test_densmap_keeps_local_radii(device):
    rows, _ = digits(device)
    points, given, got = UMAP(densmap=True, output_dens=True, random_state=0).fit_transform(rows)
    assert correlation(given, got) > 0.8  # 0.836
    assert trustworthiness(rows, points) > 0.965  # 0.968
    plain = UMAP(output_dens=True, random_state=0).fit(rows)
    assert plain.embedding_.equal(UMAP(random_state=0).fit_transform(rows))
    assert plain.rad_orig_.equal(given)
    assert correlation(given, plain.rad_emb_) < 0.6


@pytest.mark.parametrize("width", [2, 3, 20])
def test_densmap_shows_which_cluster_is_wider(device, width):
    scales = torch.tensor([0.2, 1, 5], device=device)[:, None, None]
    rows = scales * torch.randn(3, 300, 5, device=device) + 300 * scales
    points = UMAP(n_components=width, densmap=True, random_state=0).fit_transform(rows.view(-1, 5))
    radii = torch_knn.knn_graph(points.view(3, 300, width), 5).distances.mean(2).median(1).values
    assert (radii[1:] > 1.5 * radii[:-1]).all()


def test_radii_follow_their_definition(device):
    rows = torch.randn(60, 3, device=device, dtype=torch.float64)
    found = torch_knn.knn_graph(rows, 6)
    graph = umap.fuzzy_graph(*found)
    weights = torch.tensor(umap.to_scipy(graph, 60).toarray(), device=device).double()
    expected = ((weights * torch.cdist(rows, rows).square()).sum(1) / weights.sum(1)).log()
    torch.testing.assert_close(
        umap.local_radii(found.distances, *graph), expected, atol=1e-6, rtol=0
    )


def test_radii_outlive_copies_and_a_file(tmp_path):
    rows = torch.randn(50, 3).repeat(2, 1).numpy()
    model = UMAP(densmap=True, output_dens=True, n_epochs=30).fit(rows)
    model.save(tmp_path / "model")
    opened = UMAP.load(tmp_path / "model")
    for name in ("rad_orig_", "rad_emb_"):
        assert np.isfinite(getattr(model, name)).all()
        assert np.array_equal(getattr(opened, name), np.tile(getattr(model, name)[:50], 2))
    assert not hasattr(UMAP(n_epochs=1).fit(rows), "rad_orig_")


def geodesics(positions, space):
    """As umap-learn's manual reads such positions."""
    x, y = positions.double().cpu().T
    if space == "haversine":
        points = torch.stack([x.sin() * y.cos(), x.sin() * y.sin(), x.cos()], 1)
        return (points @ points.T).clamp(-1, 1).acos()
    heights = (1 + x * x + y * y).sqrt()
    return (heights.outer(heights) - x.outer(x) - y.outer(y)).clamp_min(1).acosh()


@pytest.mark.parametrize("space", ["haversine", "hyperboloid"])
def test_a_curved_layout_keeps_neighbours(device, space, tmp_path):
    rows, labels = (part[torch.randperm(1797, generator=torch.manual_seed(0))] for part in digits())
    model = UMAP(output_metric=space, random_state=0, device=device).fit(rows[:1000])
    points = model.transform(rows[:1300])
    assert points[:1000].equal(model.embedding_)
    matrix = geodesics(points, space)[:, :1000]
    nearest = matrix[:1000].fill_diagonal_(torch.inf).topk(15, largest=False).indices
    assert (labels[nearest] == labels[:1000, None]).double().mean() > 0.93
    assert (labels[matrix[1000:].argmin(1)] == labels[1000:1300]).double().mean() > 0.94
    model.save(tmp_path / "model")
    assert UMAP.load(tmp_path / "model").transform(rows[:1300]).equal(points)
    torch.testing.assert_close(model.to_module().cpu()(rows[:1300]), points, atol=1e-3, rtol=0)


def test_a_sphere_is_laid_out_without_a_cut(device):
    rows = torch.nn.functional.normalize(torch.randn(800, 3))
    model = UMAP(output_metric="haversine", random_state=0, device=device)
    polar, around = model.fit_transform(rows).T
    points = torch.stack([polar.sin() * around.cos(), polar.sin() * around.sin(), polar.cos()], 1)
    assert trustworthiness_by(rows, points, n_neighbors=15) > 0.98


@pytest.mark.parametrize(
    ("target_metric", "classes", "least"),
    [("l2", None, 0.99), ("l1", 5, 0.9), ("ordinal", 5, 0.8)],
)
def test_numbers_guide_the_layout(device, target_metric, classes, least):
    rows, y = make_friedman1(1000, random_state=0)
    given = y if classes is None else pd.qcut(y, classes, labels=False)

    def score(points):
        return cross_val_score(KNeighborsRegressor(), points, y).mean()

    model = UMAP(target_metric=target_metric, random_state=0, device=device)
    assert score(model.fit_transform(rows)) < 0.5 < least < score(model.fit_transform(rows, given))


def test_ordered_categories_count_by_their_order():
    rows, codes = torch.randn(60, 3), np.arange(60) % 3
    sizes = pd.Categorical.from_codes(codes, ["small", "medium", "large"], ordered=True)
    model = UMAP(target_metric="ordinal", n_epochs=5, random_state=0)
    for given in sizes, pd.Series(sizes), pd.DataFrame({"size": sizes}):
        assert model.fit_transform(rows, given).equal(model.fit_transform(rows, codes))


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("space", "width", "is_dense"),
    [
        ("haversine", 2, False),
        ("hyperboloid", 3, False),
        ("euclidean", 2, True),
        ("euclidean", 19, True),
    ],
)
def test_the_gpu_takes_the_cpu_s_first_steps(space, width, is_dense):
    rows = torch.randn(500, 30) * torch.rand(500, 1)
    graph, start = graph_of(rows), torch.rand(500, width) + 0.5
    radii = umap.local_radii(torch_knn.knn_graph(rows, 14).distances, *graph)

    def run(device):
        options = {"radii": radii.to(device), "dens_frac": 1.0} if is_dense else {}
        parts = (part.to(device) for part in (start, *graph))
        return umap.optimize_layout(*parts, *CURVE, 2, 0.01, output_metric=space, **options).cpu()

    torch.testing.assert_close(run("cuda"), run("cpu"), atol=2e-3, rtol=0)
    assert run("cuda").equal(run("cuda"))
    assert (run("cuda") - start).abs().mean() > 1e-2
