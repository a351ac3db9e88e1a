"""UMAP's operators and estimators name what is wrong."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import torch_knn
from torch_knn import UMAP, ParametricUMAP

ops = torch.ops.torch_knn


def good_arguments(device):
    points = torch.randn(6, 2, device=device)
    neighbors = dict(zip(("distances", "indices"), ops.knn_graph(points, 2), strict=True))
    graph = dict(zip(("edge_index", "weights"), ops.umap_fuzzy_graph(**neighbors), strict=True))
    curve = {"a": 1.5, "b": 0.9}
    return {
        "fuzzy_graph": neighbors,
        "supervise": graph | {"labels": neighbors["indices"][:, 0]},
        "curve_parameters": {},
        "loss": {"embedding": points} | graph | curve,
        "edge_loss": {"head": points, "tail": -points} | curve,
        "sample_edges": graph | {"n_edges": 3},
        "spectral_init": graph | {"n": 6},
        "optimize_layout": {"embedding": points} | graph | curve,
        "transform": neighbors | {"embedding": points, "residuals": points} | curve,
    }


@pytest.mark.parametrize(
    ("operator", "name", "bad"),
    [
        ("fuzzy_graph", "distances", lambda t: t[0]),
        ("fuzzy_graph", "distances", lambda t: t.long()),
        ("fuzzy_graph", "indices", lambda t: t[:, :1]),
        ("fuzzy_graph", "indices", lambda t: t.float()),
        ("fuzzy_graph", "local_connectivity", -1),
        ("fuzzy_graph", "set_op_mix_ratio", math.nan),
        ("supervise", "labels", lambda t: t.float()),
        ("supervise", "target_weight", 2),
        ("curve_parameters", "min_dist", 2),
        ("curve_parameters", "spread", 0),
        ("loss", "embedding", lambda t: t[None]),
        ("loss", "edge_index", lambda t: t.T),
        ("loss", "weights", lambda t: t[1:]),
        ("loss", "a", 0),
        ("loss", "b", math.inf),
        ("loss", "negative_sample_rate", -1),
        ("loss", "repulsion_strength", -1),
        ("edge_loss", "tail", lambda t: t[1:]),
        ("sample_edges", "n_edges", -1),
        ("spectral_init", "n", -1),
        ("spectral_init", "n", 2**31),
        ("spectral_init", "n_components", 0),
        ("spectral_init", "weights", lambda t: -t),
        ("optimize_layout", "embedding", lambda t: t / 0),
        ("optimize_layout", "weights", lambda t: t / 0),
        ("optimize_layout", "n_epochs", -1),
        ("optimize_layout", "learning_rate", math.nan),
        ("transform", "embedding", lambda t: t[0]),
        ("transform", "residuals", lambda t: t[1:]),
    ],
)
def test_operators(device, operator, name, bad):
    arguments = good_arguments(device)[operator]
    arguments[name] = bad(arguments[name]) if callable(bad) else bad
    with pytest.raises(RuntimeError, match=rf"\b{name} must .*got"):
        getattr(ops, f"umap_{operator}")(**arguments)


@pytest.mark.parametrize(
    "operator", ["fuzzy_graph", "loss", "spectral_init", "optimize_layout", "transform"]
)
def test_the_cpu_refuses_indices_out_of_range(operator):
    arguments = good_arguments("cpu")[operator]
    name = "indices" if "indices" in arguments else "edge_index"
    arguments[name][0, 0] = 6
    with pytest.raises(RuntimeError, match=f"{name} must .*got 6"):
        getattr(ops, f"umap_{operator}")(**arguments)


@pytest.mark.parametrize(
    "options", [{"n_neighbors": 1}, {"metric": "nope"}, {"metric": "inner_product"}, {"spread": 0}]
)
def test_the_loss_module_checks_its_settings_at_once(options):
    with pytest.raises((ValueError, RuntimeError), match=next(iter(options))):
        torch_knn.nn.UMAPLoss(**options)


def test_embed_needs_a_distance(device):
    with pytest.raises(RuntimeError, match="metric must be a distance"):
        torch_knn.umap.embed(torch.randn(30, 4, device=device), metric="inner_product")


def test_the_loss_module_needs_the_same_rows(device):
    with pytest.raises(ValueError, match="same rows"):
        torch_knn.nn.UMAPLoss()(torch.ones(5, 2, device=device), torch.ones(4, 2, device=device))


@pytest.fixture(params=[UMAP, ParametricUMAP])
def model(request, device):
    return request.param(n_neighbors=4, n_epochs=2, random_state=0, device=device)


def rows_with(value):
    rows = np.random.default_rng(0).normal(size=(20, 3))
    rows[7, 1] = value
    return rows


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (rows_with(math.nan), "NaN in row 7, column 1"),
        (torch.tensor(rows_with(-math.inf)), "infinity.* in row 7"),
        (rows_with(1e300), "too large for float32"),
        (sparse.csr_matrix(rows_with(math.nan)), "NaN in row 7"),
        (pd.DataFrame({"x": [1, 2], "city": ["Oslo", "Lima"]}), "text.* column 'city'"),
        (pd.DataFrame({"day": pd.to_datetime(["2020", "2021"])}), "column 'day'"),
        (pd.DataFrame({"x": pd.array([1, None], dtype="Int64")}), "NaN in row 1"),
        ([["a", "b"]], "strings"),
        (np.zeros(5), "2D array, got 1D"),
        (torch.zeros(5), "2D array.*got a 1D"),
        (torch.zeros(0, 3), "at least one row"),
        (torch.zeros(5, 3, dtype=torch.complex64), "real numbers"),
        (rows_with(0)[:, :2], "has 2 features.*expecting 3"),
        (torch.zeros(5, 4), "has 4 features.*expecting 3"),
    ],
)
def test_bad_data_raises_and_leaves_the_fit(model, data, message):
    expected = model.fit_transform(rows_with(0))
    for method in [model.transform] if "features" in message else [model.transform, model.fit]:
        with pytest.raises(ValueError, match=message):
            method(data)
    assert np.array_equal(model.transform(rows_with(0)), expected)


def test_sparse_rows_that_the_metric_would_make_too_large(model):
    with pytest.raises(ValueError, match=r"372,529\.0 GiB"):
        model.set_params(metric="chebyshev").fit(sparse.csr_matrix((10**6, 10**8)))


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0] * 19, "one label for each"), ([math.nan] * 20, "NaN"), (["a", None] * 10, "row 1")],
)
def test_bad_labels(model, labels, message):
    with pytest.raises(ValueError, match=f"y must .*{message}"):
        model.fit(rows_with(0), labels)
    assert not hasattr(model, "n_features_in_")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_neighbors", 1),
        ("n_neighbors", 2.5),
        ("n_components", 0),
        ("metric", "nope"),
        ("metric", "inner_product"),
        ("metric", 3),
        ("n_epochs", [10, 20]),
        ("learning_rate", -1),
        ("init", "nope"),
        ("init", np.zeros((3, 2))),
        ("min_dist", 2),
        ("spread", "1"),
        ("n_jobs", 0),
        ("a", 1.0),
        ("random_state", "seed"),
        ("target_weight", 1.5),
        ("disconnection_distance", -1),
        ("precomputed_knn", (np.zeros((20, 4)), np.zeros((20, 4), int))),
        ("precomputed_knn", (np.full((20, 4), 20), np.zeros((20, 4)))),
        ("precomputed_knn", (np.zeros((20, 4), int), np.full((20, 4), math.nan))),
        ("precomputed_knn", (np.zeros((20, 4), int), None)),
        ("device", "cuda:99"),
        ("device", "gpu"),
        ("metric_kwds", {"w": 1}),
        ("output_metric", "manhattan"),
        ("output_metric_kwds", {"w": 1}),
        ("target_n_neighbors", 1),
        ("target_metric", "string"),
        ("target_metric_kwds", {"w": 1}),
        ("transform_mode", "nope"),
        ("dens_lambda", -1.0),
        ("dens_frac", 1.1),
        ("dens_var_shift", -0.5),
        ("negative_selection_range", 0.5),
        ("negative_sample_scale", 2.0),
        ("exclude_graph_neighbors", True),
        ("init_scale_factor", 2.0),
        ("umato", True),
    ],
)
def test_a_bad_or_unsupported_option_names_itself(model, name, value):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        model.set_params(**{name: value}).fit(rows_with(0))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("output_metric", "hyperboloid"),
        ("transform_mode", "graph"),
        ("densmap", True),
        ("output_dens", True),
    ],
)
def test_what_only_a_layout_can_do_is_refused_for_an_encoder(name, value):
    with pytest.raises(ValueError, match=f"does not support the option {name}"):
        ParametricUMAP(**{name: value}).fit(rows_with(0))


@pytest.mark.parametrize(
    "name",
    [
        "low_memory",
        "angular_rp_forest",
        "transform_queue_size",
        "transform_seed",
        "compatibility_layout",
        "optimizer",
        "nearest_neighbor_backend",
    ],
)
def test_a_needless_option_warns(model, name):
    with pytest.warns(UserWarning, match=f"{name} has no effect"):
        model.set_params(**{name: not getattr(model, name)}).fit(rows_with(0))
