"""Input on which an embedding could look fine and be wrong."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.metrics.pairwise import nan_euclidean_distances
from umap_data import agreement, digits, trustworthiness

import torch_knn
from torch_knn import UMAP, ParametricUMAP


def count_positions(embedding):
    return len(torch.as_tensor(embedding).unique(dim=0))


def survey():
    """Answers from 1 to 5 by four kinds of people, with 30% missing."""
    random = np.random.default_rng(0)
    labels = random.integers(4, size=600)
    typical = np.array([[1, 5] * 4, [5, 1] * 4, [2] * 8, [4] * 8])
    answers = np.clip(typical[labels] + random.normal(0, 0.5, (600, 8)), 1, 5).round()
    answers[random.random((600, 8)) < 0.3] = np.nan
    answers[-5:], labels[-5:] = answers[:5], labels[:5]
    distances = nan_euclidean_distances(answers)
    return np.nan_to_num(distances, nan=np.nanmax(distances)), labels, np.nan_to_num(answers)


@pytest.mark.parametrize("form", ["matrix", "sparse", "lists"])
def test_given_distances_of_0_merge_only_true_copies(device, form):
    distances, labels, answers = survey()
    options, data = {"metric": "precomputed"}, distances
    nearest = torch_knn.select_k(torch.tensor(distances), 30)
    if form == "sparse":
        parts = nearest.distances.flatten(), nearest.indices.flatten(), np.arange(601) * 30
        data = sparse.csr_matrix(tuple(map(np.asarray, parts)), shape=(600, 600))
    elif form == "lists":
        options, data = {"precomputed_knn": nearest}, answers
    model = UMAP(**options, random_state=0, device=device).fit(data)
    distinct = len(np.unique(answers, axis=0))
    # No two rows with different answers share a position.
    pairs = np.concatenate([answers, model.embedding_], 1)
    assert count_positions(model.embedding_) == len(np.unique(pairs, axis=0))
    assert agreement(model.embedding_, labels) > 0.96
    if form == "matrix":
        assert count_positions(model.embedding_) == distinct
        np.testing.assert_array_equal(model.transform(data), model.embedding_)
    elif form == "sparse":
        # Rows with the very same entries cannot be told apart.
        told = np.unique(np.concatenate(nearest, 1), axis=0, return_index=True)[1]
        np.testing.assert_array_equal(model.transform(data[told]), model.embedding_[told])


@pytest.mark.parametrize("kind", [UMAP, ParametricUMAP])
@pytest.mark.parametrize("form", ["dense", "sparse", "with a zero row", "integers", "tiny", "huge"])
def test_what_tells_rows_apart_is_never_rounded_away(device, kind, form):
    small = 600 * np.random.default_rng(0).random((300, 2))
    data = {
        "dense": 1.7e9 + small,
        "sparse": sparse.csr_matrix(1.7e9 + small),
        "with a zero row": np.concatenate([1.7e9 + small, np.zeros((1, 2))]),
        "integers": 1_700_000_000_000 + (1000 * small).astype(np.int64),
        "tiny": (1e-28 * small).astype(np.float32),
        "huge": (1e25 * small).astype(np.float32),
    }[form]
    model = kind(n_epochs=100, random_state=0, device=device).fit(data)
    assert count_positions(model.embedding_[:300]) == 300
    assert trustworthiness(small, model.embedding_[:300]) > 0.97
    np.testing.assert_allclose(model.transform(data), model.embedding_, atol=1e-4)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_integers_that_float64_would_merge_are_refused(convert):
    steps = np.arange(300)[:, None]
    with pytest.raises(ValueError, match="Subtract an offset"):
        UMAP().fit(convert(17 * 10**17 + 100 * steps))
    times = convert(17 * 10**17 + 10**6 * steps)
    model = UMAP(n_epochs=20, device="cpu").fit(times)
    assert count_positions(model.embedding_) == 300
    assert model.to_module()(torch.as_tensor(times)).equal(torch.as_tensor(model.embedding_))


def test_a_masked_array_is_not_read_through_its_mask():
    with pytest.raises(ValueError, match="missing values"):
        UMAP().fit(np.ma.masked_equal(np.eye(20), 0))


def test_ordinary_float64_rows_are_searched_in_float32(device):
    model = UMAP(n_epochs=1, device=device).fit(np.random.default_rng(0).normal(size=(200, 5)))
    assert model.to_module().rows.dtype == torch.float32


@pytest.mark.parametrize("starts", [10, 1])
def test_rows_that_share_a_start_come_apart(device, starts):
    rows, labels = digits(device, 1000)
    init = 5 * torch.randn(10, 2, device=device)[labels % starts]
    embedding = UMAP(init=init, random_state=0).fit_transform(rows)
    assert count_positions(embedding) == 1000
    assert trustworthiness(rows, embedding) > 0.97


@pytest.mark.parametrize("slope", [0.0, 1.0])
def test_a_start_along_a_line_opens_up(device, slope):
    rows = digits(device, 500)[0]
    init = torch.linspace(0, 10, 500, device=device)[:, None] * rows.new_tensor([1, slope])
    embedding = UMAP(init=init, random_state=0).fit_transform(rows)
    assert torch.linalg.svdvals(embedding - embedding.mean(0))[1] > 20


@pytest.mark.parametrize(
    ("metric", "rows"),
    [
        ("jaccard", [[1, 1, 0, 0], [1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]]),
        ("hamming", [[1, 1, 1, 1], [0, 0, 0, 0]]),
        ("cosine", [[1.0, 0], [-1, 0]]),
        ("correlation", [[1.0, 0], [0, 1]]),
    ],
)
def test_no_edge_joins_rows_at_a_metric_s_greatest_distance(device, metric, rows):
    with pytest.warns(UserWarning, match="no real neighbour"):
        model = UMAP(n_neighbors=2, metric=metric, device=device).fit(rows)
    assert model.graph_[-1].nnz == 0
    assert model.graph_[:-1].getnnz(1).all() == (len(rows) > 2)
    assert np.isfinite(model.embedding_).all()


def test_the_loss_has_no_such_edge_either(device):
    unrelated, embedding = torch.eye(5, device=device) > 0, torch.randn(5, 2, device=device)
    loss = torch_knn.nn.UMAPLoss(3, metric="jaccard")
    assert loss(unrelated, embedding) == 0
    assert loss(unrelated, embedding * torch.nan).isnan()


@pytest.mark.parametrize(("n_components", "scale"), [(1, 1), (2, 1), (2, 1e-9), (3, 1)])
def test_rows_without_neighbours_stand_apart_from_all_others(device, n_components, scale):
    rows = scale * digits(device, 500)[0]
    outliers = scale * 1000 * torch.randn(10, 64, device=device)
    model = UMAP(n_components=n_components, disconnection_distance=100 * scale, random_state=0)
    with pytest.warns(UserWarning, match="5 of the rows .* rows 500, 501, 502, 503, 504"):
        points = model.fit_transform(torch.cat([rows, outliers[:5]]))
    gaps = torch_knn.knn_graph(points, 1).distances[:, 0]
    assert gaps[500:].min() > 3 * gaps[:500].max()

    with pytest.warns(UserWarning, match="5 of the rows have no real neighbour"):
        new_points = model.transform(outliers[5:])
    assert torch_knn.knn(new_points, points[:500], 1).distances.min() > 3 * gaps[:500].max()
    assert new_points.std(0).norm() > 3 * gaps[:500].max()
    torch.testing.assert_close(model.to_module()(outliers[5:]), new_points)


def every_transform(model, folder):
    model.save(folder / "model")
    return (
        model.transform,
        model.to_module(),
        type(model).load(folder / "model").transform,
        pickle.loads(pickle.dumps(model)).transform,
    )


@pytest.mark.parametrize(
    ("metric", "change"),
    [
        ("cosine", lambda x, scale: x * scale),
        ("correlation", lambda x, scale: x * scale + 5 * scale.flip(0)),
        ("jaccard", lambda x, scale: x * scale),
        ("jaccard", lambda x, scale: x > 0),
    ],
)
def test_the_default_encoder_ignores_what_its_metric_ignores(device, metric, change, tmp_path):
    rows = digits(device, 300)[0]
    changed = change(rows, 10 ** (2 * torch.rand(300, 1, device=device) - 1))
    model = ParametricUMAP(metric=metric, n_epochs=10, random_state=0).fit(rows)
    for transform in every_transform(model, tmp_path):
        torch.testing.assert_close(transform(changed), model.embedding_, rtol=0, atol=1e-3)


def test_the_loss_trains_a_network_with_plain_adam(device):
    rows, labels = digits(device)
    layers = torch.nn.Linear(64, 128), torch.nn.Linear(128, 128), torch.nn.Linear(128, 2)
    relu = torch.nn.ReLU()
    encoder = torch.nn.Sequential(layers[0], relu, layers[1], relu, layers[2]).to(device)
    optimizer, loss = torch.optim.Adam(encoder.parameters(), 3e-3), torch_knn.nn.UMAPLoss()
    for _ in range(600):
        batch = rows[torch.randperm(len(rows))[:512]] / 16
        optimizer.zero_grad()
        loss(batch, encoder(batch)).backward()
        optimizer.step()
    assert agreement(encoder(rows / 16).detach(), labels) > 0.89


def turned(points):
    return 3 * points[:, [1, 0]] * points.new_tensor([1, -1]) + 50


@pytest.mark.parametrize("kind", [UMAP, ParametricUMAP])
@pytest.mark.parametrize("in_place", [False, True])
def test_transform_follows_an_edited_embedding(device, kind, in_place, tmp_path):
    rows = digits(device, 400)[0]
    model = kind(n_epochs=30, random_state=0).fit(rows[:300])
    expected = turned(model.transform(rows))
    if in_place:
        model.embedding_[:] = turned(model.embedding_)
    else:
        model.embedding_ = turned(model.embedding_)
    for transform in every_transform(model, tmp_path):
        torch.testing.assert_close(transform(rows), expected, rtol=0, atol=1e-2)


@pytest.mark.filterwarnings("ignore:.*no real neighbour")
def test_rows_without_neighbours_turn_with_the_embedding(device):
    rows = digits(device, 200)[0]
    rows[:3] = 0
    model = UMAP(metric="cosine", n_epochs=30, random_state=0).fit(rows)
    model.embedding_ = turned(model.embedding_)
    torch.testing.assert_close(model.transform(rows), model.embedding_, rtol=0, atol=1e-3)


def test_points_that_are_moved_or_hidden_one_by_one(device):
    rows = digits(device, 200)[0]
    model, encoder = (
        kind(n_epochs=10, random_state=0).fit(rows) for kind in (UMAP, ParametricUMAP)
    )
    for each in (model, encoder):
        fitted = each.embedding_.clone()
        each.embedding_[0] = torch.nan
        assert each.transform(rows).equal(fitted)
        each.embedding_[1:20] += 30
    assert model.transform(rows)[1:].equal(model.embedding_[1:])
    with pytest.raises(ValueError, match="which an encoder cannot follow"):
        encoder.transform(rows)


@pytest.mark.parametrize("kind", [UMAP, ParametricUMAP])
@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_what_fit_transform_returns_is_the_caller_s_own(kind, convert):
    rows, model = convert(digits(count=100)[0]), kind(n_epochs=5, device="cpu")
    points = model.fit_transform(rows)
    points += 100
    np.testing.assert_allclose(model.transform(rows), points - 100, atol=1e-4)


@pytest.mark.parametrize("kind", [UMAP, ParametricUMAP])
def test_an_array_may_be_centred_in_place(kind):
    rows = digits(count=100)[0].numpy()
    model = kind(n_epochs=5, device="cpu").fit(rows)
    model.embedding_ -= model.embedding_.mean(0)
    np.testing.assert_allclose(model.transform(rows), model.embedding_, atol=1e-4)
    model.embedding_ = model.embedding_[1:]
    with pytest.raises(ValueError, match="a position for each of the 100 training rows"):
        model.transform(rows)


@pytest.mark.parametrize("kind", [UMAP, ParametricUMAP])
def test_transform_works_in_a_forked_worker(kind):
    rows = digits()[0]
    model = kind(n_jobs=2, n_epochs=2, device="cpu").fit(rows)
    loader = torch.utils.data.DataLoader(
        [rows],
        batch_size=None,
        collate_fn=model.transform,
        num_workers=1,
        multiprocessing_context="fork",
        timeout=120,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        (points,) = loader
    torch.testing.assert_close(points, model.embedding_)


def test_many_components_are_all_used(device):
    rows = digits(device, 500)[0]
    embedding = UMAP(n_components=100, n_epochs=200, random_state=0).fit_transform(rows)
    assert trustworthiness(rows, embedding) > 0.98
    assert embedding.std(0).min() > 0.01
