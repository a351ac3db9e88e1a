"""The UMAP estimator, and what the parametric one shares with it."""

import inspect
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.neighbors import KNeighborsClassifier, kneighbors_graph
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from umap_data import agreement, assert_compact, digits, graph_of, islands, trustworthiness

import torch_knn
from torch_knn import UMAP, ParametricUMAP, umap

pytestmark = pytest.mark.filterwarnings(
    "ignore:n_neighbors is capped", "ignore:.*no real neighbour"
)


@pytest.fixture(params=[UMAP, ParametricUMAP])
def quick(request):
    return request.param(n_epochs=5, random_state=0)


def expected_failures(estimator):
    is_precomputed = estimator.metric == "precomputed"
    return {"check_estimators_nan_inf": "infinite distances are allowed"} if is_precomputed else {}


@parametrize_with_checks(
    [UMAP(), UMAP(metric="precomputed"), ParametricUMAP(n_epochs=2)],
    expected_failed_checks=expected_failures,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_the_parameters_are_umap_learn_s():
    theirs = inspect.signature(pytest.importorskip("umap.umap_").UMAP).parameters
    ours = list(inspect.signature(UMAP).parameters)
    end = ours.index("device")
    assert ours[:end] + ours[end + 1 :] == list(theirs)
    # umap-learn's "auto" is the spectral start too.
    for name in set(ours) - {"device", "init"}:
        assert getattr(UMAP(), name) == theirs[name].default
    parametric = list(inspect.signature(ParametricUMAP).parameters)
    assert parametric == [
        "encoder",
        *ours[: end + 1],
        "batch_size",
        "patience",
        "callback",
        *ours[end + 1 :],
    ]


def test_importing_the_package_leaves_scikit_learn_out():
    code = "import sys, torch_knn; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "options", [{}, {"metric": "cosine"}, {"init": "pca"}, {"init": "random"}], ids=str
)
def test_digits(device, options):
    rows, labels = digits(device)
    model = UMAP(random_state=0, **options).fit(rows[:1500])
    assert trustworthiness(rows[:1500], model.embedding_) > 0.98
    nearest = torch_knn.knn(model.transform(rows[1500:]), model.embedding_, 5).indices
    assert (labels[nearest].mode(1).values == labels[1500:]).float().mean() > 0.9


def test_a_pipeline():
    rows, labels = (part.numpy() for part in digits())
    pipeline = make_pipeline(MinMaxScaler(), UMAP(random_state=0), KNeighborsClassifier())
    pipeline.set_output(transform="pandas").fit(rows[:1500], labels[:1500])
    assert pipeline.score(rows[1500:], labels[1500:]) > 0.9
    assert list(pipeline[:2].transform(rows[:3]).columns) == ["umap0", "umap1"]


def test_a_seed_repeats_and_spares_the_global_generator(device, quick):
    rows = torch.randn(300, 5, device=device)
    module = torch.cuda if device == "cuda" else torch
    before = module.get_rng_state()
    first = quick.fit_transform(rows)
    assert module.get_rng_state().equal(before)
    with torch.inference_mode(), torch.autocast(device):
        assert first.equal(quick.fit_transform(rows.clone()))
    assert not first.equal(quick.set_params(random_state=1).fit_transform(rows))
    quick.set_params(random_state=None)
    assert not quick.fit_transform(rows).equal(quick.fit_transform(rows))


def test_every_kind_of_input_gives_one_result(device, quick):
    rows = digits(device, 80)[0]
    expected = quick.fit_transform(rows)
    assert (expected.device, expected.dtype) == (rows.device, torch.float32)
    array = rows.cpu().numpy()
    quick.set_params(device=device)
    for data in (rows.half(), rows.long().cpu(), rows.to_sparse(), rows.T.contiguous().T):
        assert quick.fit_transform(data).equal(expected.to(data.device))
    for data in (
        array.astype(">f8"),
        array.astype(np.uint16),
        array[::-1].copy()[::-1],
        array.tolist(),
        pd.DataFrame(array),
        sparse.coo_array(array),
    ):
        for result in (quick.fit_transform(data), quick.transform(data)):
            assert isinstance(result, np.ndarray)
            assert np.array_equal(result, expected.cpu())


def test_a_row_s_place_does_not_depend_on_its_batch(device, quick):
    rows = digits(device)[0]
    quick.fit(rows[:400])
    places, order = quick.transform(rows), torch.randperm(len(rows))
    assert places[:400].equal(quick.embedding_)
    assert quick.transform(rows[order]).equal(places[order])
    assert quick.transform(rows[1000:1001]).equal(places[1000:1001])


def test_the_fit_is_its_own(device):
    rows = torch.randn(60, 4, device=device)
    model, kept = UMAP(n_epochs=5).fit(rows), rows.clone()
    expected = model.embedding_.clone()
    for shared in (rows, model.to_module().embedding, model.to_module().rows):
        shared.zero_()
    assert model.set_params(metric="precomputed", n_neighbors=2).transform(kept).equal(expected)


@pytest.mark.torch_version
@pytest.mark.parametrize(
    "convert", ["eager", "export", pytest.param("script", marks=pytest.mark.torchscript)]
)
def test_the_module_is_the_transform(device, quick, convert):
    rows = torch.randn(100, 5, device=device)
    module = quick.fit(rows[:80]).to_module()
    if convert == "script":
        module = torch.jit.script(module)
    elif convert == "export":
        shapes = ({0: torch.export.Dim("rows")},)
        module = torch.export.export(module, (rows[:7],), dynamic_shapes=shapes).module()
    x = rows[70:].requires_grad_()
    results = [(y, *torch.autograd.grad(y.sum(), x)) for y in (module(x), quick.transform(x))]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert results[0][1].ne(0).all()


def test_the_module_shows_bad_rows(device):
    module = UMAP(n_epochs=5).fit(torch.randn(30, 2, device=device)).to_module()
    x = torch.tensor([[0, torch.nan], [0, 0]], device=device)
    assert module(x).isnan().tolist() == [[True, True], [False, False]]
    with pytest.raises(ValueError, match=r"shape \[rows, 2\]"):
        module(x[:, :1])


def test_the_graph(device, quick):
    rows = torch.randn(90, 4, device=device)
    assert not hasattr(quick, "graph_")
    graph = quick.fit(rows).graph_
    assert graph.format == "csr"
    assert (graph != umap.to_scipy(graph_of(rows), 90)).nnz == 0
    cut = quick.set_params(disconnection_distance=1.0).fit(rows).graph_.tocoo()
    assert 0 < cut.nnz < graph.nnz
    assert (rows[cut.row] - rows[cut.col]).norm(dim=1).max() < 1


def test_labels_guide_the_layout(device):
    rows, labels = torch.randn(900, 10, device=device), torch.arange(900, device=device) % 3
    model = UMAP(random_state=0)
    plain = model.fit_transform(rows)
    assert agreement(plain, labels) < 0.45
    assert agreement(model.fit_transform(rows, labels), labels) > 0.95
    assert model.fit_transform(rows, [-1] * 900).equal(plain)
    partial = model.fit_transform(rows, labels.where(torch.arange(900, device=device) < 750, -1))
    # On this noise, umap-learn reaches about 0.75.
    assert agreement(partial[:750], labels[:750]) > 0.65
    names = [["a", "b", "c"][i % 3] if i < 750 else -1 for i in range(900)]
    hidden = np.ma.array(labels.tolist(), mask=np.arange(900) >= 750)
    for given in (
        names,
        pd.Series(names),
        pd.Series(names).astype(str),
        np.array(names, "S"),
        hidden,
    ):
        assert model.fit_transform(rows, given).equal(partial)


def test_precomputed_input_gives_the_same_fit(device):
    rows = torch.randn(120, 4, device=device)
    rows[5] = rows[2]
    training, every = rows[:100], torch.arange(100, device=device).expand(120, 100)
    matrix = torch_knn.neighbor_distance(rows, training, every)
    model = UMAP(n_epochs=10, random_state=0, device=device)
    expected = model.fit(training).transform(rows)
    model.set_params(metric="precomputed").fit(matrix[:100])
    assert model.transform(matrix).equal(expected)
    assert model.to_module()(matrix).equal(expected)

    training = rows[6:]
    expected = model.set_params(metric="euclidean").fit_transform(training)
    found = torch_knn.knn(training, training, 20)
    as_arrays = found.indices.cpu().numpy(), found.distances.cpu().numpy()
    for lists in (torch_knn.knn_graph(training, 14), as_arrays, (*as_arrays, object())):
        assert model.set_params(precomputed_knn=lists).fit_transform(training).equal(expected)
    entries = as_arrays[1].ravel(), as_arrays[0].ravel(), np.arange(115) * 20
    model.set_params(precomputed_knn=None, metric="precomputed").fit(sparse.csr_matrix(entries))
    assert np.array_equal(model.transform(sparse.csr_matrix(entries)), expected.cpu())


def test_a_sparse_matrix_may_lack_its_diagonal():
    rows, labels = digits(count=500)
    matrix = kneighbors_graph(rows, 14, mode="distance")
    assert agreement(UMAP(metric="precomputed", random_state=0).fit_transform(matrix), labels) > 0.9


def test_an_array_is_the_start(device):
    rows, start = torch.randn(50, 4, device=device), torch.randn(50, 2, device=device)
    assert UMAP(init=start.cpu().numpy(), n_epochs=0).fit_transform(rows).equal(start)
    assert_compact(UMAP(init=start * 1e9).fit_transform(rows))


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 14])
@pytest.mark.parametrize("width", [1, 2, 5])
def test_few_rows(device, quick, rows, width):
    x = torch.randn(rows, 3, device=device)
    # An encoder takes many steps in each epoch.
    epochs = 20 if isinstance(quick, ParametricUMAP) else 100
    with pytest.warns(UserWarning, match=f"n_neighbors is capped from 15 to {rows}"):
        embedding = quick.set_params(n_components=width, n_epochs=epochs).fit_transform(x)
    assert embedding.shape == (rows, width)
    assert_compact(torch.cat([embedding, quick.transform(x + 1)]))


@pytest.mark.parametrize("name", ["euclidean", "cosine"])
@pytest.mark.parametrize("value", [0.0, 7.0])
def test_equal_rows_share_a_place(device, quick, name, value):
    rows = torch.full((40, 3), value, device=device)
    embedding = quick.set_params(metric=name).fit_transform(rows)
    assert embedding.isfinite().all()
    assert embedding.eq(embedding[0]).all()
    assert quick.transform(rows).equal(embedding)


def test_copies_leave_the_layout_as_it_is(device):
    rows = torch.randn(300, 5, device=device)
    source = torch.cat([torch.arange(300), torch.rand(3000).pow(4).mul(300).long()])
    model = UMAP(random_state=0)
    expected = model.fit_transform(rows)
    assert model.fit_transform(rows[source]).equal(expected[source])
    assert model.transform(rows).equal(expected)
    assert model.graph_[np.arange(300, 3300), source[300:].tolist()].min() == 1


def test_zero_rows_under_cosine(device):
    rows = torch.randn(200, 5, device=device)
    rows[::7] = 0
    with pytest.warns(UserWarning, match="29 of the rows have no real neighbour"):
        model = UMAP(metric="cosine", random_state=0).fit(rows)
    assert_compact(model.embedding_)
    assert model.transform(rows).equal(model.embedding_)


def test_rows_far_from_the_origin_stay_distinct(device):
    rows = 1.7e9 + 600 * torch.rand(300, 2, dtype=torch.float64, device=device)
    model = UMAP(init=rows, random_state=0).fit(rows)
    assert (len(model.embedding_.unique(dim=0)), model.embedding_.dtype) == (300, torch.float32)
    assert trustworthiness(rows - 1.7e9, model.embedding_) > 0.97
    assert model.transform(rows).equal(model.embedding_)
    with pytest.warns(UserWarning, match="centre X first"):
        ParametricUMAP(torch.nn.Linear(2, 2), n_epochs=0).fit(rows)


@pytest.mark.parametrize("name", ["manhattan", "minkowski", "correlation", "hamming", "jaccard"])
def test_other_metrics(device, quick, name):
    rows = torch.rand(80, 90, device=device)
    rows = rows > 0.5 if name in ("hamming", "jaccard") else rows
    quick.set_params(metric=name, metric_kwds={"p": 3} if name == "minkowski" else None).fit(rows)
    graph = umap.fuzzy_graph(*torch_knn.knn_graph(rows, 14, name, 3))
    assert (quick.graph_ != umap.to_scipy(graph, 80)).nnz == 0
    assert quick.transform(rows).equal(quick.embedding_)
    torch.testing.assert_close(quick.to_module()(rows.float()), quick.embedding_)


def test_precomputed_distances_may_round_below_zero():
    units = torch.nn.functional.normalize(torch.randn(50, 9))
    matrix = 1 - units @ units.T
    assert matrix.min() < 0
    assert_compact(UMAP(metric="precomputed").fit_transform(matrix))


@pytest.mark.parametrize(
    ("sizes", "k"), [([500, 500, 20], 15), ([3000, *[3] * 30], 3), ([20] * 100, 15), ([2] * 50, 2)]
)
def test_islands_stay_apart_and_in_the_picture(device, sizes, k):
    rows, labels = islands(sizes, device)
    embedding = UMAP(n_neighbors=k, random_state=0).fit_transform(rows)
    assert_compact(embedding)
    assert agreement(embedding, labels, k - 1) > 0.98


@pytest.mark.parametrize("scale", [1e-6, 1e8])
def test_an_outlier_is_no_stray(device, scale):
    rows = digits(device, 600)[0] * scale
    rows[0] *= 1e6
    embedding = UMAP(random_state=0).fit_transform(rows)
    assert torch_knn.knn(embedding[:1], embedding[1:], 1).distances < 2
    assert trustworthiness(rows[1:], embedding[1:]) > 0.97


def test_verbose_shows_bars_and_changes_nothing(device, quick, capfd):
    rows = torch.randn(5000, 32, device=device)
    expected = quick.fit_transform(rows)
    assert capfd.readouterr() == ("", "")
    assert quick.set_params(verbose=True).fit_transform(rows).equal(expected)
    assert (
        "layout: 100%" if isinstance(quick, UMAP) else "training: 100%"
    ) in capfd.readouterr().err


def test_n_jobs_sets_the_threads_for_the_fit():
    before, seen = torch.get_num_threads(), []
    model = ParametricUMAP(n_epochs=1, n_jobs=before + 1)
    model.set_params(callback=lambda *_: seen.append(torch.get_num_threads())).fit(
        torch.rand(20, 2)
    )
    assert (seen, torch.get_num_threads()) == ([before + 1], before)


@pytest.mark.parametrize("verbose", [False, True])
def test_ctrl_c_stops_an_endless_fit_and_keeps_the_last(device, verbose):
    rows = torch.randn(2000, 4, device=device)
    model = UMAP(n_epochs=5, verbose=verbose).fit(rows)
    expected = model.embedding_
    # A timer of CPU time runs Ctrl-C's own handler, and spares the rest of the test run.
    previous = signal.signal(signal.SIGPROF, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_PROF, 1)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.set_params(n_epochs=10**6).fit(rows[:, :3])
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    assert model.transform(rows).equal(expected)


def test_approximation_can_be_forced(device):
    rows = torch.randn(1500, 40, device=device)
    options = {"n_neighbors": 5, "n_epochs": 5, "random_state": 0}
    exact = UMAP(**options).fit(rows).graph_
    rough = UMAP(**options, force_approximation_algorithm=True).fit(rows).graph_
    assert 0.8 * exact.nnz < exact.multiply(rough).nnz < exact.nnz
    plain, forced = (
        UMAP(**options, metric="manhattan", force_approximation_algorithm=is_forced).fit(rows)
        for is_forced in (False, True)
    )
    assert forced.embedding_.equal(plain.embedding_)
