"""The drop-in for scanpy's tl.umap."""

import inspect

import numpy as np
import pytest
from umap_data import agreement, digits, trustworthiness

from torch_knn.compat.scanpy import umap
from torch_knn.compat.sklearn import KNeighborsTransformer

scanpy = pytest.importorskip("scanpy")


@pytest.fixture
def cells():
    rows, labels = digits(count=800)
    data = scanpy.AnnData(rows.numpy(), {"digit": labels.numpy().astype(str)})
    data.obs["digit"] = data.obs["digit"].astype("category")
    scanpy.pp.neighbors(data, use_rep="X", transformer=KNeighborsTransformer(n_neighbors=15))
    return data


def test_the_parameters_are_scanpy_s():
    ours, theirs = (inspect.signature(f).parameters for f in (umap, scanpy.tl.umap))
    assert set(theirs) - set(ours) <= {"method"}
    assert all(ours[name].default == theirs[name].default for name in set(theirs) & set(ours))


def test_it_writes_a_layout_that_scanpy_saves(cells, device, tmp_path):
    assert umap(cells, device=device) is None
    assert trustworthiness(cells.X, cells.obsm["X_umap"]) > 0.98
    assert agreement(cells.obsm["X_umap"], digits(count=800)[1]) > 0.95
    cells.write_h5ad(tmp_path / "cells.h5ad")
    assert set(scanpy.read_h5ad(tmp_path / "cells.h5ad").uns["umap"]["params"]) == {"a", "b"}


def test_a_copy_gets_the_layout_under_its_key(cells):
    cells.obsm["start"] = np.random.default_rng(0).normal(size=(800, 3))
    result = umap(cells, n_components=3, init_pos="start", maxiter=0, key_added="map", copy=True)
    assert "map" not in cells.obsm
    assert np.corrcoef(result.obsm["map"].ravel(), cells.obsm["start"].ravel())[0, 1] > 0.99


def test_a_missing_graph_is_named(cells):
    with pytest.raises(ValueError, match=r"Run scanpy\.pp\.neighbors"):
        umap(cells, neighbors_key="other")
