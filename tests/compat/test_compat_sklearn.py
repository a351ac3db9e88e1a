import inspect
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import neighbors as original
from sklearn.datasets import make_blobs, make_swiss_roll
from sklearn.manifold import TSNE, Isomap, trustworthiness
from sklearn.metrics import pairwise_distances
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from torch_knn.compat.sklearn import KNeighborsTransformer, NearestNeighbors

ROWS, QUERIES = np.split(np.random.default_rng(0).normal(size=(330, 5)), [300])


def assert_same_graph(got, expected):
    assert type(got) is type(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(got.indptr, expected.indptr)
    np.testing.assert_array_equal(got.indices, expected.indices)
    np.testing.assert_allclose(got.data, expected.data, atol=1e-7)


@pytest.mark.parametrize("kind", [NearestNeighbors, KNeighborsTransformer])
@pytest.mark.parametrize("metric", ["minkowski", "precomputed"])
def test_estimator_checks(device, kind, metric):
    results = check_estimator(kind(metric=metric, device=device), on_skip=None, on_fail=None)
    assert len(results) > 30
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@pytest.mark.parametrize("kind", [NearestNeighbors, KNeighborsTransformer])
def test_signatures_are_the_originals_plus_two(kind):
    def defaults(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    theirs = getattr(original, kind.__name__)
    assert defaults(kind)[:-2] == defaults(theirs)
    for name in ("fit", "kneighbors", "kneighbors_graph", "radius_neighbors", "transform"):
        if hasattr(theirs, name):
            assert defaults(getattr(kind, name)) == defaults(getattr(theirs, name))


@pytest.mark.parametrize(
    "options",
    [
        {"radius": 3},
        {"p": 1, "radius": 2},
        {"p": None, "metric_params": {"p": 3}},
        {"p": np.inf},
        {"metric": "cosine", "radius": 5},
        {"metric": "sqeuclidean", "radius": 0},
        {"metric": "precomputed"},
    ],
)
@pytest.mark.parametrize("queries", [None, QUERIES])
def test_results_are_the_originals(device, options, queries):
    rows = ROWS
    if options.get("metric") == "precomputed":
        rows = pairwise_distances(ROWS)
        queries = None if queries is None else pairwise_distances(queries, ROWS)
    ours = NearestNeighbors(**options, device=device).fit(rows)
    theirs = original.NearestNeighbors(**options).fit(rows)
    assert ours.effective_metric_ == theirs.effective_metric_
    np.testing.assert_allclose(ours.kneighbors(queries, 7), theirs.kneighbors(queries, 7))
    np.testing.assert_array_equal(
        *(each.kneighbors(queries, None, False) for each in (ours, theirs))
    )
    for mode in ("connectivity", "distance"):
        assert_same_graph(*(each.kneighbors_graph(queries, mode=mode) for each in (ours, theirs)))
    assert_same_graph(
        *(each.radius_neighbors_graph(queries, None, "distance", True) for each in (ours, theirs))
    )
    got, expected = (each.radius_neighbors(queries, sort_results=True) for each in (ours, theirs))
    for mine, other in zip(got, expected, strict=True):
        assert (mine.shape, mine.dtype) == (other.shape, other.dtype)
        np.testing.assert_allclose(np.concatenate(mine), np.concatenate(other))


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
def test_the_transformer_gives_the_original_s_graphs(device, mode):
    ours = KNeighborsTransformer(mode=mode, device=device)
    theirs = original.KNeighborsTransformer(mode=mode)
    assert_same_graph(ours.fit_transform(ROWS), theirs.fit_transform(ROWS))
    assert_same_graph(ours.transform(QUERIES), theirs.transform(QUERIES))
    assert ours.get_feature_names_out().tolist() == theirs.get_feature_names_out().tolist()


@pytest.mark.parametrize("method", ["ivf", "nndescent", "auto"])
def test_approximate_methods_keep_the_layout(device, method):
    rows = make_blobs(3000, 6, centers=20, random_state=0)[0].astype(np.float32)
    exact = KNeighborsTransformer(device=device).fit_transform(rows)
    graph = KNeighborsTransformer(method=method, device=device).fit_transform(rows)
    np.testing.assert_array_equal(graph.indices[::6], np.arange(3000))
    assert (graph.indices == exact.indices).mean() > 0.95


@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, pd.DataFrame, sparse.csr_matrix, torch.from_numpy]
)
def test_float64_input_is_not_rounded(device, convert):
    rows = np.array([[1.0, 0], [1 + 3e-10, 0], [1 + 4e-10, 0], [-5, 3]])
    indices = NearestNeighbors(n_neighbors=1, device=device).fit(convert(rows)).kneighbors()[1]
    assert indices.ravel().tolist() == [1, 2, 1, 0]


def test_float32_rows_meet_the_radius_in_float64(device):
    rows = (np.arange(20, dtype=np.float32) * np.float32(0.1))[:, None]
    ours, theirs = (
        NearestNeighbors(radius=0.1, device=device),
        original.NearestNeighbors(radius=0.1),
    )
    got, expected = (each.fit(rows).radius_neighbors_graph() for each in (ours, theirs))
    assert got.nnz == 12
    assert (got != expected).nnz == 0


@pytest.mark.filterwarnings("ignore:Data was converted to boolean")
@pytest.mark.parametrize(("metric", "radius"), [("hamming", 0.3), ("jaccard", 1 / 3), ("l1", 0.3)])
def test_rows_on_the_radius_count_as_in_the_original(device, metric, radius):
    rows = (np.random.default_rng(0).random((200, 10)) < 0.5).astype(np.float32)
    rows = rows * np.float32(0.1) if metric == "l1" else rows
    options = {"radius": radius, "metric": metric}
    ours, theirs = NearestNeighbors(**options, device=device), original.NearestNeighbors(**options)
    got, expected = (each.fit(rows).radius_neighbors_graph() for each in (ours, theirs))
    assert got.nnz > 0
    assert (got != expected).nnz == 0


def test_fit_keeps_a_copy_and_a_failed_fit_keeps_the_last(device):
    rows = ROWS.copy()
    model = NearestNeighbors(device=device).fit(rows)
    expected = model.kneighbors(QUERIES)
    rows[0, 0] = np.nan
    with pytest.raises(ValueError, match="NaN in row 0"):
        model.fit(rows[:, :2])
    np.testing.assert_array_equal(model.kneighbors(QUERIES), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).kneighbors(QUERIES), expected)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_stored_estimator_opens(device):
    # Format 1, of the numbers 0 to 9, and naming the device cuda:7. It is never made again.
    model = pickle.loads(
        (Path(__file__).parents[1] / "data/NearestNeighbors-1.pickle").read_bytes()
    )
    assert model.kneighbors([[3.2]], 3)[1].tolist() == [[3, 4, 2]]
    assert model.set_params(device=device).kneighbors()[1][0].tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "haversine"}, "metric must be one of euclidean"),
        ({"metric": len}, "metric must be a name"),
        ({"metric_params": {"w": [1] * 5}}, r"supports only 'p', got \['w'\]"),
        ({"p": 0.5}, "p must be at least 1"),
        ({"method": "hnsw"}, "method must be"),
        ({"method": "ivf", "p": 1}, "metric must be"),
        ({"algorithm": "fast"}, "algorithm must be one of"),
        ({"n_neighbors": 0}, "n_neighbors must be an integer"),
        ({"n_neighbors": 300}, "Expected n_neighbors < n_samples_fit"),
        ({"radius": -1}, "radius must be a number"),
        ({"device": "tpu"}, "device must"),
        ({"metric": "precomputed"}, "square"),
    ],
)
def test_bad_parameters(options, message):
    with pytest.raises(ValueError, match=message):
        NearestNeighbors(**options).fit(np.abs(ROWS)).kneighbors()


def test_isomap_takes_it_in_a_pipeline(device):
    rows = make_swiss_roll(300, random_state=0)[0]
    graph = KNeighborsTransformer(n_neighbors=10, device=device)
    pipeline = make_pipeline(graph, Isomap(n_neighbors=10, metric="precomputed")).fit(rows)
    expected = Isomap(n_neighbors=10).fit(rows).transform(rows + 0.1)
    np.testing.assert_allclose(abs(pipeline.transform(rows + 0.1)), abs(expected), atol=1e-6)


def test_tsne_takes_it_in_a_pipeline(device):
    rows = make_blobs(150, 8, centers=5, random_state=0)[0]
    tsne = TSNE(perplexity=10, metric="precomputed", init="random", random_state=0, max_iter=400)
    pipeline = make_pipeline(KNeighborsTransformer(n_neighbors=31, device=device), tsne)
    assert trustworthiness(rows, pipeline.fit_transform(rows)) > 0.95


def test_scanpy_takes_it(device):
    scanpy = pytest.importorskip("scanpy")
    ours, theirs = (scanpy.AnnData(ROWS.astype(np.float32)) for _ in range(2))
    transformer = KNeighborsTransformer(n_neighbors=15, device=device)
    scanpy.pp.neighbors(ours, transformer=transformer)
    scanpy.pp.neighbors(theirs, transformer=original.KNeighborsTransformer(n_neighbors=15))
    for name in ("distances", "connectivities"):
        assert ours.obsp[name].nnz >= 300 * 14
        np.testing.assert_allclose(
            ours.obsp[name].toarray(), theirs.obsp[name].toarray(), atol=1e-4
        )


def wide_rows(n, width):
    """And the same rows without their empty columns."""
    random = np.random.default_rng(0)
    narrow = random.gamma(2, size=(n, 60)) * (random.random((n, 60)) < 0.3)
    entries, columns = sparse.coo_array(narrow), random.choice(width, 60, replace=False)
    return sparse.csr_array((entries.data, (entries.row, columns[entries.col])), (n, width)), narrow


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "jaccard", "hellinger"])
def test_sparse_rows_are_searched_and_kept_as_they_are(device, metric):
    rows, narrow = wide_rows(120, 2**30)
    if metric == "hellinger":
        matrix = np.sqrt(cdist(np.sqrt(narrow[100:]), np.sqrt(narrow[:100]), "cosine"))
    else:
        given = narrow != 0 if metric == "jaccard" else narrow
        matrix = cdist(given[100:], given[:100], metric.replace("manhattan", "cityblock"))
    pickled = pickle.dumps(NearestNeighbors(metric=metric, device=device).fit(rows[:100]))
    assert len(pickled) < 20 * rows.nnz
    model, r = pickle.loads(pickled), np.median(matrix) + 1e-9
    distances, indices = model.kneighbors(rows[100:])
    np.testing.assert_allclose(distances, np.sort(matrix)[:, :5], rtol=1e-12)
    np.testing.assert_allclose(distances, np.take_along_axis(matrix, indices, 1), rtol=1e-12)
    assert np.array_equal(model.radius_neighbors_graph(rows[100:], r).toarray(), matrix <= r)


def test_a_sparse_pickle_of_format_2_opens():
    # Its rows hold the numbers 1 to 10 in their last column. It is never made again.
    path = Path(__file__).parents[1] / "data/NearestNeighbors-2.pickle"
    query = sparse.csr_array(([3.25], ([0], [2**30 - 1])), (1, 2**30))
    distances, indices = pickle.loads(path.read_bytes()).kneighbors(query)
    assert (distances.tolist(), indices.tolist()) == ([[0.25, 0.75]], [[2, 3]])
