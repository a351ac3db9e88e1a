"""Sparse rows in the estimators."""

import copy
import pickle

import numpy as np
import pytest
import torch
from scipy import sparse
from umap_data import agreement

from torch_knn import UMAP, ParametricUMAP


def documents(n, width, words=40):
    """Five topics, each with words of its own that are spread over the whole width."""
    random, topics = np.random.default_rng(0), np.arange(n) % 5
    vocabulary = random.choice(width, (5, 300), replace=False)
    columns = vocabulary[topics[:, None], random.integers(0, 300, (n, words))]
    places = np.arange(n).repeat(words), columns.ravel()
    return sparse.csr_matrix((random.random(n * words, np.float32), places), (n, width)), topics


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "hellinger"])
def test_sparse_rows_act_as_dense_ones(device, metric):
    rows, _ = documents(240, 2000)
    options = {"init": np.random.default_rng(0).normal(size=(200, 2)), "n_epochs": 0}
    model, dense = (
        UMAP(metric=metric, random_state=0, device=device, **options).fit(given)
        for given in (rows[:200], rows[:200].toarray())
    )
    assert model.to_module().rows.is_sparse
    assert abs(model.graph_ - dense.graph_).max() < 2e-3
    expected = dense.transform(rows.toarray())
    for got in model.transform(rows), model.transform(rows.toarray()), dense.transform(rows):
        np.testing.assert_allclose(got, expected, atol=2e-3)


@pytest.mark.parametrize("metric", ["cosine", "jaccard", "dice"])
def test_a_very_wide_matrix_stays_sparse(device, metric, tmp_path):
    rows, topics = documents(1100, 2**30)
    model = UMAP(metric=metric, random_state=0, device=device).fit(rows[:1000])
    points = model.transform(rows)
    assert agreement(points, topics) > 0.99
    assert np.array_equal(points[:1000], model.embedding_)
    model.save(tmp_path / "model")
    pickled = pickle.dumps(model)
    assert max((tmp_path / "model").stat().st_size, len(pickled)) < 20 * rows.nnz
    for opened in UMAP.load(tmp_path / "model"), pickle.loads(pickled), copy.deepcopy(model):
        assert np.array_equal(opened.transform(rows), points)


def test_every_sparse_format_gives_one_result():
    rows, _ = documents(100, 5000)
    entries = rows.tocoo()
    halves = np.tile(entries.data / 2, 2), (np.tile(entries.row, 2), np.tile(entries.col, 2))
    tensor = torch.tensor(rows.toarray())
    expected = UMAP(n_epochs=5, random_state=0, device="cpu").fit_transform(rows)
    for given in (
        *(rows.tocsc(), rows.tolil(), sparse.csr_array(rows), sparse.coo_array(halves, rows.shape)),
        *(tensor.to_sparse(), tensor.to_sparse_csr(), tensor.to_sparse_csc()),
    ):
        got = UMAP(n_epochs=5, random_state=0, device="cpu").fit_transform(given)
        assert np.array_equal(got, expected)


def test_copies_share_a_place_and_empty_rows_stay_apart(device):
    rows, _ = documents(200, 10**6)
    rows = sparse.vstack([rows, rows[:30], sparse.csr_matrix((3, 10**6), dtype=np.float32)])
    with pytest.warns(UserWarning, match="set apart"):
        points = UMAP(metric="cosine", random_state=0, device=device).fit_transform(rows)
    assert np.isfinite(points).all()
    assert np.array_equal(points[200:230], points[:30])
    assert np.linalg.norm(points[230:, None] - points[:200], axis=2).min() > 1


@pytest.mark.torchscript
def test_a_sparse_model_is_scripted(device):
    rows = torch.tensor(documents(120, 5000)[0].toarray(), device=device)
    model = UMAP(metric="cosine", n_epochs=20).fit(rows[:100].to_sparse_csr())
    module, expected = torch.jit.script(model.to_module()), model.transform(rows)
    for given in rows, rows.to_sparse_csr():
        torch.testing.assert_close(module(given), expected)


def test_sparse_rows_are_added(device):
    rows, topics = documents(600, 10**6)
    model = UMAP(metric="cosine", random_state=0, device=device).fit(rows[:400]).update(rows[400:])
    assert agreement(model.embedding_, topics) > 0.99


def test_an_encoder_is_trained_on_sparse_rows(device):
    rows, topics = documents(500, 5000)
    model = ParametricUMAP(metric="cosine", n_epochs=30, random_state=0, device=device)
    assert agreement(model.fit(rows[:400]).transform(rows), topics) > 0.99


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_stored_value_must_be_finite(value):
    rows, _ = documents(30, 5000)
    rows.data[50] = value
    with pytest.raises(ValueError, match=r"NaN|finite"):
        UMAP().fit(rows)


def test_integers_that_float64_would_merge_are_refused():
    with pytest.raises(ValueError, match="cannot tell some rows apart"):
        UMAP().fit(sparse.csr_matrix(2**60 + np.arange(40)[:, None]))


def test_a_principal_start_repeats_and_parts_the_topics(device):
    rows, topics = documents(600, 10**6)
    model = UMAP(
        n_components=5, metric="cosine", init="pca", n_epochs=0, random_state=0, device=device
    )
    assert np.array_equal(model.fit_transform(rows), model.fit_transform(rows))
    assert agreement(model.embedding_, topics) > 0.99


@pytest.mark.parametrize("metric", ["cosine", "jaccard", "hellinger"])
def test_a_fairly_full_matrix_acts_as_a_dense_one(device, metric):
    rows = sparse.random(130, 40, 0.5, "csr", np.float32, 0)
    model, dense = (
        UMAP(metric=metric, random_state=0, device=device).fit(given)
        for given in (rows[:100], rows[:100].toarray())
    )
    assert np.array_equal(model.transform(rows), dense.transform(rows.toarray()))
