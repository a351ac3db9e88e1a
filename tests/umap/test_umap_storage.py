"""Saved and pickled estimators."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from umap_data import digits

import torch_knn
from torch_knn import UMAP, ParametricUMAP
from torch_knn.umap import _base

pytestmark = pytest.mark.torch_version

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(params=[UMAP, ParametricUMAP])
def kind(request):
    return request.param


@pytest.fixture(params=["file", "pickle"])
def reopen(request, tmp_path):
    def through_a_file(model):
        model.save(tmp_path / "model")
        return type(model).load(tmp_path / "model")

    return through_a_file if request.param == "file" else lambda m: pickle.loads(pickle.dumps(m))


def test_a_model_opens_whole(device, kind, reopen):
    rows = torch.randn(90, 4, device=device)
    model = kind(n_neighbors=7, metric="cosine", n_epochs=5, random_state=3).fit(rows[:60])
    generator = torch.get_rng_state()
    opened = reopen(model)
    assert torch.get_rng_state().equal(generator)
    assert opened.get_params() == model.get_params()
    assert opened.embedding_.equal(model.embedding_)
    assert (opened.graph_ != model.graph_).nnz == 0
    assert opened.transform(rows).equal(model.transform(rows))
    assert getattr(opened, "loss_history_", None) == getattr(model, "loss_history_", None)


@pytest.mark.parametrize("generator", [np.random.RandomState, np.random.default_rng])
def test_arrays_names_and_generators_are_kept(reopen, generator):
    frame = pd.DataFrame(torch.randn(40, 3).numpy(), columns=list("xyz"))
    model = UMAP(
        init=frame[["x", "y"]],
        precomputed_knn=torch_knn.knn_graph(torch.tensor(frame.to_numpy()), 14),
        random_state=generator(0),
        n_epochs=np.int64(5),
        tqdm_kwds={"file": sys.stdout},
    )
    opened = reopen(model.set_output(transform="pandas").fit(frame))
    assert list(opened.feature_names_in_) == list("xyz")
    assert opened.transform(frame).equals(model.transform(frame))
    assert np.array_equal(opened.fit(frame).embedding_, model.fit(frame).embedding_)


def test_a_model_opened_in_inference_mode_is_differentiable(kind, reopen):
    rows = torch.randn(30, 3, requires_grad=True)
    model = kind(n_epochs=2).fit(rows)
    with torch.inference_mode():
        opened = reopen(model)
    torch.testing.assert_close(
        *(torch.autograd.grad(m.transform(rows).sum(), rows) for m in (opened, model))
    )


def test_an_edited_encoder_is_kept(tmp_path):
    rows = torch.randn(30, 3, requires_grad=True)
    model = ParametricUMAP(n_epochs=2).fit(rows)
    model.encoder_.append(torch.nn.utils.spectral_norm(torch.nn.Linear(2, 2)).eval())
    expected = model.transform(rows)
    model.save(tmp_path / "model")
    for opened in (
        pickle.loads(pickle.dumps(model)),
        ParametricUMAP.load(tmp_path / "model", encoder=model.encoder_),
    ):
        assert opened.transform(rows).equal(expected)


def test_a_file_needs_an_own_encoder_again(device, tmp_path):
    rows = torch.randn(40, 3, device=device)
    model = ParametricUMAP(torch.nn.Linear(3, 2), n_epochs=3, callback=lambda *_: None).fit(rows)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="encoder of your own"):
        ParametricUMAP.load(tmp_path / "model")
    for opened in (
        ParametricUMAP.load(tmp_path / "model", encoder=torch.nn.Linear(3, 2)),
        pickle.loads(pickle.dumps(model.set_params(callback=None))),
    ):
        assert opened.transform(rows).equal(model.embedding_)


def assert_places_rows_alike(module, stored):
    """As a release did whose transform had jumps. A new row at one of those may go far."""
    points = module(digits(count=80)[0]).numpy()
    assert np.array_equal(points[:60], stored[:60])
    assert np.median(np.linalg.norm(points - stored, axis=1)[60:]) < 0.03 * np.ptp(stored)


def assert_is_migrated(module, stored):
    assert_places_rows_alike(module, stored)
    np.testing.assert_allclose(module(digits(count=60)[0] + 1e-4), stored[:60], atol=1e-3)


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
@pytest.mark.parametrize(
    "name",
    [f"{kind}-{n}" for kind in ("UMAP", "ParametricUMAP") for n in (1, 2, 3)]
    + ["ParametricUMAP-1-mlp", "UMAP-3-sparse", "UMAP-3-curved"],
)
def test_each_format_opens(name, suffix):
    """These hold the first 60 digits. Every later release must open these very files."""
    path, kind = DATA / f"{name}.{suffix}", getattr(torch_knn, name.partition("-")[0])
    options = (
        {"encoder": torch.nn.Linear(64, 2)}
        if name in ("ParametricUMAP-1", "ParametricUMAP-3")
        else {}
    )
    model = pickle.loads(path.read_bytes()) if suffix == "pickle" else kind.load(path, **options)
    assert (model.n_neighbors, model.graph_.shape) == (6, (60, 60))
    expected = np.load(DATA / f"{name}.npy")
    # The encoder of format 2 was stored after an edit, which it follows by a fitted layer.
    error = 1e-5 if name == "ParametricUMAP-2" else 0
    np.testing.assert_allclose(model.embedding_, expected[:60], rtol=0, atol=error)
    if name in ("UMAP-1", "UMAP-2"):
        assert_is_migrated(model.to_module(), expected)
        expected = model.to_module()(digits(count=80)[0])
    np.testing.assert_allclose(model.transform(digits(count=80)[0]), expected, atol=1e-4)


def test_an_update_warns_that_an_old_model_may_have_had_targets():
    with pytest.warns(UserWarning, match="whether its fit had targets"):
        model = UMAP.load(DATA / "UMAP-2.safetensors").update(digits(count=80)[0][60:])
    assert model.embedding_.shape == (80, 2)


@pytest.mark.parametrize("way", ["pickle", "state dict"])
def test_a_module_of_format_1_is_migrated(way):
    path = DATA / "UMAPTransform-1.pickle"
    module, state = pickle.loads(path.read_bytes())
    if way == "state dict":
        module = UMAP(n_neighbors=6).fit(digits(count=60)[0]).to_module()
        module.load_state_dict(state)
    assert_is_migrated(module, np.load(DATA / "UMAP-1.npy"))


@pytest.mark.torchscript
def test_a_scripted_module_of_format_1_still_places_rows():
    module = torch.jit.load(DATA / "UMAPTransform-1.pt")
    assert_places_rows_alike(module, np.load(DATA / "UMAP-1.npy"))


def test_a_newer_format_says_so(kind, tmp_path, monkeypatch):
    model = kind(n_epochs=1).fit(torch.randn(20, 2))
    with monkeypatch.context() as patch:
        patch.setattr(_base, "FORMAT", _base.FORMAT + 1)
        model.save(tmp_path / "model")
        pickled = pickle.dumps(model)
    with pytest.raises(ValueError, match="needs a newer torch_knn"):
        kind.load(tmp_path / "model")
    with pytest.raises(ValueError, match="needs a newer torch_knn"):
        pickle.loads(pickled)


def test_a_damaged_file_raises(tmp_path):
    path, content = tmp_path / "model", (DATA / "UMAP-1.safetensors").read_bytes()
    for place in range(0, len(content), 97):
        flipped = content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]
        for damaged in (content[:place], flipped):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"damaged|must hold a UMAP|format"):
                UMAP.load(path)
    with pytest.raises(ValueError, match="must hold a ParametricUMAP, got UMAP"):
        ParametricUMAP.load(DATA / "UMAP-1.safetensors")
    with pytest.raises(FileNotFoundError):
        UMAP.load(tmp_path / "missing")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("no space")

    path, model = tmp_path / "model", UMAP(n_epochs=1).fit(torch.randn(20, 2))
    path.write_text("old")
    with pytest.raises(TypeError, match="tqdm_kwds/postfix"):
        model.set_params(tqdm_kwds={"postfix": object()}).save(path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="no space"):
        model.set_params(tqdm_kwds=None).save(path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.cuda
def test_a_gpu_s_model_opens_without_one(kind, tmp_path):
    model = kind(n_epochs=5, device="cuda").fit(torch.eye(30, device="cuda"))
    model.save(tmp_path / "file")
    (tmp_path / "pickle").write_bytes(pickle.dumps(model))
    code = f"""if True:
        import pickle, torch, torch_knn
        for model in torch_knn.{kind.__name__}.load("file"), pickle.load(open("pickle", "rb")):
            torch.testing.assert_close(model.transform(torch.eye(30)), model.embedding_)"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment).returncode == 0
    )
