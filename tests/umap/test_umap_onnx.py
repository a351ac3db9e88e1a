"""A fitted model's module places rows in onnxruntime as it does in PyTorch."""

import math

import pytest
import torch
from onnx_models import exported
from torch.testing import assert_close
from umap_data import digits

import torch_knn
from torch_knn._onnx.elementwise import frexp

pytestmark = [
    pytest.mark.torch_version,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


def check_module(model, rows, exporter):
    module = model.to_module()
    run = exported(module, [rows[:5]], exporter)
    rows = rows.clone()
    rows[-1, 0], rows[-2] = math.nan, 0
    for batch in (rows, rows[:1]):
        assert_close(run(batch)[0], module(batch).detach(), equal_nan=True, rtol=0, atol=1e-3)
    return run


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metric": "cosine"},
        {"metric": "dice"},
        {"metric": "hellinger"},
        {"metric": "hamming"},
        {"metric": "canberra"},
        {"metric": "braycurtis"},
        {"metric": "seuclidean"},
        {"metric": "haversine", "output_metric": "haversine"},
        {"disconnection_distance": 40.0, "n_components": 1},
    ],
    ids=str,
)
def test_umap(exporter, options):
    rows = digits(count=260)[0][:, 16:48]
    if options.get("metric") == "haversine":
        rows = torch.rand(260, 2)
    model = torch_knn.UMAP(n_epochs=20, random_state=0, **options).fit(rows[:200])
    run = check_module(model, rows, exporter)
    assert_close(run(rows[:20])[0], model.embedding_[:20], check_dtype=False)


def test_precomputed_distances(exporter):
    rows = digits(count=130)[0]
    rows[7] = rows[3]
    matrix = torch_knn.pairwise_distance(rows, rows[:100])
    model = torch_knn.UMAP(metric="precomputed", n_epochs=20, random_state=0).fit(matrix[:100])
    check_module(model, matrix, exporter)


@pytest.mark.parametrize("metric", ["euclidean", "correlation"])
def test_parametric_umap(exporter, metric):
    rows = digits(count=260)[0]
    model = torch_knn.ParametricUMAP(metric=metric, n_epochs=2, random_state=0).fit(rows[:200])
    check_module(model, rows, exporter)


def test_a_fit_of_sparse_rows_names_the_cause(exporter):
    rows = digits(count=100)[0]
    module = torch_knn.UMAP(n_epochs=5).fit(rows.to_sparse()).to_module()
    with pytest.raises(RuntimeError, match=r"[Ss]parse"):
        exported(module, [rows[:5]], exporter)


def test_frexp_is_exact_at_every_scale(exporter):
    powers = 2.0 ** torch.arange(-1074, 1024, dtype=torch.float64)
    values = torch.cat([powers, -powers.nextafter(0 * powers), 1.9 * powers, 0 * powers[:1]])
    mantissas, exponents = exported(frexp, [values[:5]], exporter)(values)
    assert torch.equal(mantissas, values.frexp().mantissa)
    assert torch.equal(exponents.int(), values.frexp().exponent)
