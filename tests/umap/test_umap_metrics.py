"""The metrics that UMAP has beyond those of knn."""

import pickle

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

from torch_knn import UMAP

NAMES = [
    "hellinger",
    "hamming",
    "braycurtis",
    "canberra",
    "dice",
    "haversine",
    "seuclidean",
    "mahalanobis",
]
N = 90


def rows_for(name):
    """Fitted rows, then 20 new ones."""
    random = np.random.default_rng(0)
    if name == "haversine":
        return random.uniform([-1.5, -3.1], [1.5, 3.1], (N + 20, 2))
    if name == "hamming":
        return random.integers(0, 4, (N + 20, 3000)).astype(float)
    if name == "dice":
        return random.random((N + 20, 3000)) < 0.3
    values = random.gamma(2, size=(N + 20, 9)) * (random.random((N + 20, 9)) < 0.9)
    return values * np.geomspace(1, 30, 9)


def distances_by(name, rows):
    """From all rows to the fitted ones."""
    fitted = rows[:N]
    if name == "haversine":
        return haversine_distances(rows, fitted)
    if name == "hellinger":
        return np.sqrt(cdist(np.sqrt(rows), np.sqrt(fitted), "cosine").round(14).clip(0))
    settings = {
        "seuclidean": lambda: {"V": fitted.var(0, ddof=1)},
        "mahalanobis": lambda: {"VI": np.linalg.inv(np.cov(fitted.T))},
    }
    return cdist(rows, fitted, name, **settings.get(name, dict)())


def fit(rows, device="cpu", **options):
    """Without epochs, so that models of equal graphs place rows alike."""
    start = np.random.default_rng(1).normal(size=(N, 2))
    return UMAP(init=start, n_epochs=0, random_state=0, device=device, **options).fit(rows[:N])


def assert_acts_as_precomputed(model, rows, matrix):
    expected = fit(matrix, metric="precomputed")
    assert abs(model.graph_ - expected.graph_).max() < 2e-3
    np.testing.assert_allclose(model.transform(rows), expected.transform(matrix), atol=2e-3)


@pytest.mark.parametrize("name", NAMES)
def test_a_named_metric_is_scipy_s(device, name):
    rows = rows_for(name)
    model = fit(rows, device, metric=name, force_approximation_algorithm=name != "seuclidean")
    assert_acts_as_precomputed(model, rows, distances_by(name, rows))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("way", ["file", pytest.param("script", marks=pytest.mark.torchscript)])
def test_a_named_metric_travels(device, name, way, tmp_path):
    rows = torch.tensor(rows_for(name), device=device)
    model = fit(rows, device, metric=name)
    model.save(tmp_path / "model")
    place = UMAP.load(tmp_path / "model").transform
    if way == "script":
        place = torch.jit.script(model.to_module())
    torch.testing.assert_close(place(rows).float(), model.transform(rows))


@pytest.mark.parametrize(
    ("name", "key"),
    [("seuclidean", "sigma"), ("seuclidean", "V"), ("mahalanobis", "vinv"), ("mahalanobis", "V")],
)
def test_given_variances_are_used(name, key):
    rows, factor = rows_for(name), np.random.default_rng(2).normal(size=(9, 12))
    covariance = factor @ factor.T
    if name == "seuclidean":
        given, matrix = covariance.diagonal(), cdist(rows, rows[:N], name, V=covariance.diagonal())
    else:
        given = covariance if key == "V" else np.linalg.inv(covariance)
        matrix = cdist(rows, rows[:N], name, VI=np.linalg.inv(covariance))
    assert_acts_as_precomputed(fit(rows, metric=name, metric_kwds={key: given}), rows, matrix)


@pytest.mark.parametrize("name", ["seuclidean", "mahalanobis"])
def test_a_constant_column_counts_for_nothing(name):
    rows = rows_for(name)
    padded = np.pad(rows, [(0, 0), (0, 1)], constant_values=0.1)
    assert_acts_as_precomputed(fit(padded, metric=name), padded, distances_by(name, rows))


def of_blocks(x, y, p):
    return torch.cdist(x, y, p)


def of_rows(x, y, p=1.0):
    return (np.abs(x - y) ** p).sum() ** (1 / p)


def with_gradient(x, y, p):
    return of_rows(x, y, p), x


@pytest.mark.parametrize("function", [of_blocks, of_rows, with_gradient])
def test_a_function_is_a_metric(device, function, tmp_path):
    rows = rows_for("canberra")
    model = fit(rows, device, metric=function, metric_kwds={"p": 3.0})
    assert_acts_as_precomputed(model, rows, cdist(rows, rows[:N], "minkowski", p=3))
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="give it to load"):
        UMAP.load(tmp_path / "model")
    for opened in UMAP.load(tmp_path / "model", metric=function), pickle.loads(pickle.dumps(model)):
        assert np.array_equal(opened.transform(rows), model.transform(rows))


def test_a_compiled_function_is_a_metric():
    rows, function = rows_for("canberra"), pytest.importorskip("numba").njit(of_rows)
    assert_acts_as_precomputed(fit(rows, metric=function), rows, cdist(rows, rows[:N], "cityblock"))


@pytest.mark.parametrize("value", [-1.0, np.nan])
def test_a_function_must_return_distances(value):
    with pytest.raises(ValueError, match="neither negative nor NaN"):
        fit(rows_for("canberra"), metric=lambda x, y: value)


def test_an_infinite_distance_is_no_edge(device):
    matrix = distances_by("euclidean", rows_for("canberra"))[:N]
    groups = np.arange(N) // 10
    matrix[groups[:, None] != groups] = np.inf
    model = UMAP(metric="precomputed", random_state=0, device=device).fit(matrix)
    heads, tails = model.graph_.nonzero()
    assert len(heads) == 9 * N
    assert (groups[heads] == groups[tails]).all()
    assert np.isfinite(model.embedding_).all()
    assert np.array_equal(model.transform(matrix), model.embedding_)


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["hamming", "canberra", "braycurtis"])
def test_the_gpu_searches_columns_as_the_cpu_does(name, dtype):
    rows, mask = torch.randint(-2, 5, (333, 37)).to(dtype), torch.rand(333) < 0.7
    search = torch.ops.torch_knn._umap_column_search
    got = search(rows[:70].cuda(), rows.cuda(), 9, name, mask.cuda())
    torch.testing.assert_close(got[0].cpu(), search(rows[:70], rows, 9, name, mask)[0])
    assert mask[got[1].cpu()].all()


def test_a_function_s_own_error_is_shown():
    weights = torch.ones(3, 3, dtype=torch.float64)
    with pytest.raises(ValueError, match="same dtype"):
        UMAP(metric=lambda x, y: torch.cdist(x @ weights, y @ weights)).fit(torch.randn(30, 3))


def test_a_stored_model_names_a_missing_target_function(tmp_path):
    rows = torch.randn(30, 3)
    UMAP(target_metric=torch.cdist, n_epochs=1).fit(rows, rows[:, 0]).save(tmp_path / "model")
    model = UMAP.load(tmp_path / "model")
    assert (model * model).embedding_.shape == (30, 2)
    with pytest.raises(ValueError, match="target_metric was a function"):
        model.fit(rows, rows[:, 0])
