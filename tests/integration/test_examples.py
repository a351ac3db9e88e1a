"""The examples run, at a small size."""

import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import torch

import torch_knn

ROOT = Path(__file__).resolve().parents[2]


def run(*command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def figure(output, label):
    return float(re.search(rf"{label}:? ([\d.e+-]+)", output)[1])


def test_training_improves_held_out_accuracy(device, tmp_path):
    picture = tmp_path / "codes.png"
    output = run(
        sys.executable, ROOT / "examples/train_encoder.py", "--device", device, "--picture", picture
    )
    assert figure(output, "after training") > figure(output, "before training") + 0.25
    assert matplotlib.image.imread(picture).std() > 0


@pytest.mark.torch_version
def test_torchrun_trains_under_ddp(device, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    ranks = 2 if device == "cpu" else torch.cuda.device_count()
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    example = ROOT / "examples/train_distributed.py", "--device", device
    output = run(sys.executable, *torchrun, f"--nproc-per-node={ranks}", *example)
    assert figure(output, "after training") > max(0.85, figure(output, "before training") + 0.2)


def test_the_demo_embeds_digits_or_a_file(device, tmp_path):
    demo = sys.executable, ROOT / "examples/embed.py", "--device", device
    assert figure(run(*demo, "--picture", tmp_path / "digits.png"), "embedded") == 1797
    np.save(tmp_path / "rows.npy", torch.randn(50, 3, 3).numpy())
    np.save(tmp_path / "labels.npy", np.array(["a", "b"] * 25))
    own = "--data", tmp_path / "rows.npy", "--labels", tmp_path / "labels.npy"
    assert figure(run(*demo, *own, "--picture", tmp_path / "own.png"), "embedded") == 50
    (tmp_path / "rows.csv").write_text("x,kind\n" + "".join(f"{i},${i % 2}$\n" for i in range(20)))
    table = "--data", tmp_path / "rows.csv", "--labels", "kind"
    assert figure(run(*demo, *table, "--picture", tmp_path / "table.png"), "embedded") == 20
    for name in ("digits.png", "own.png", "table.png"):
        assert matplotlib.image.imread(tmp_path / name).std() > 0
    with pytest.raises(AssertionError, match=r"Cannot read .*own.png: it must be a .npy"):
        run(*demo, "--data", tmp_path / "own.png")


def test_a_umap_term_keeps_an_autoencoder_s_neighbours(device, tmp_path):
    example = sys.executable, ROOT / "examples/autoencoder.py", "--device", device
    output = run(*example, "--picture", tmp_path / "codes.png")
    assert figure(output, "with UMAP") > figure(output, "plain")


def test_a_pixel_gradient_predicts_the_move(device, tmp_path):
    example = sys.executable, ROOT / "examples/pixel_gradient.py", "--device", device
    output = run(*example, "--picture", tmp_path / "gradients.png")
    predicted = figure(output, "predicted move to the right")
    assert predicted > 0
    assert figure(output, "actual move to the right") == pytest.approx(predicted, rel=0.2)


def test_learned_column_weights_bring_out_the_classes(device, tmp_path):
    example = sys.executable, ROOT / "examples/column_weights.py", "--device", device
    output = run(*example, "--picture", tmp_path / "weights.png")
    assert figure(output, "before training") < 0.4 < 0.9 < figure(output, "after training")
    assert matplotlib.image.imread(tmp_path / "weights.png").std() > 0


def test_a_column_s_gradient_predicts_the_move_through_the_fit(device, tmp_path):
    example = sys.executable, ROOT / "examples/column_influence.py", "--device", device
    output = run(*example, "--picture", tmp_path / "influence.png")
    predicted = figure(output, "predicted move")
    assert predicted > 0
    assert figure(output, "actual move") == pytest.approx(predicted, rel=0.05)
    assert matplotlib.image.imread(tmp_path / "influence.png").std() > 0


def test_a_chamfer_loss_fits_clouds(device, tmp_path):
    example = sys.executable, ROOT / "examples/chamfer.py", "--device", device
    output = run(*example, "--picture", tmp_path / "clouds.png")
    assert figure(output, "after fitting") < figure(output, "before fitting") / 10
    assert matplotlib.image.imread(tmp_path / "clouds.png").std() > 0


def test_a_soft_neighbor_loss_trains(device):
    output = run(sys.executable, ROOT / "examples/soft_neighbors.py", "--device", device)
    assert figure(output, "step 150") < figure(output, "step 1:") / 20
    assert figure(output, "after training") > figure(output, "before training")


def test_a_sinkhorn_divergence_is_that_of_geomloss(device):
    pytest.importorskip("geomloss")
    example = sys.executable, ROOT / "examples/sinkhorn.py", "--device", device
    output = run(*example, "--points", "400")
    assert figure(output, "before moving") == pytest.approx(figure(output, "GeomLoss"), rel=1e-4)
    assert figure(output, "after moving") < figure(output, "before moving") / 1000


def test_a_potential_learns_energies_forces_and_stresses(device):
    output = run(sys.executable, ROOT / "examples/potential.py", "--device", device)
    for kind in ("energies", "forces", "stresses"):
        assert figure(output, f"{kind} after training") < 0.05
        assert figure(output, f"{kind} before training") > 0.5


def test_fashion_files_are_read_in_order(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("FASHION_MNIST_DIR", str(tmp_path))
    from image_data import load_fashion

    with pytest.raises(SystemExit, match="dataset-fashion-mnist"):
        load_fashion()
    for split, value in (("train", 255), ("t10k", 0)):
        images, labels = b"h" * 16 + bytes([value] * 784), b"h" * 8 + bytes([value % 7])
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    images, labels = load_fashion()
    assert torch.equal(images, torch.tensor([[1.0], [0.0]]).expand(2, 784))
    assert labels.tolist() == [3, 0]


@pytest.fixture(scope="module")
def cpp_programs(tmp_path_factory):
    build = tmp_path_factory.mktemp("cpp")
    prefixes = f"{torch_knn.cmake_prefix_path};{torch.utils.cmake_prefix_path}"
    run("cmake", "-S", ROOT / "examples/cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={prefixes}")
    run("cmake", "--build", build, "--parallel", "2")
    return build


@pytest.fixture(params=["stored", pytest.param("exported", marks=pytest.mark.torchscript)])
def model(request, tmp_path):
    if request.param == "stored":
        # The example's classifier with 200 digits, saved by torch_knn 0.1 on torch 2.11. Every
        # later release must load it, so it is never made again.
        return ROOT / "tests/data/classifier.pt"
    path = tmp_path / "classifier.pt"
    output = run(sys.executable, ROOT / "examples/export_torchscript.py", path)
    assert figure(output, "held-out accuracy is") > 0.9
    return path


@pytest.mark.torch_version
def test_cpp_runs_a_torchscript_model_without_python(device, cpp_programs, model):
    cpp_program = cpp_programs / "classify"
    libraries = [line.split()[0] for line in run("ldd", cpp_program).splitlines()]
    assert "libtorch_knn.so" in libraries
    assert not [name for name in libraries if "python" in name]
    output = run(cpp_program, model, device)
    assert figure(output, "noisy digits") > 0.9
    assert figure(output, "through the model") > 0
    assert figure(output, "after denoising") < figure(output, "before denoising") / 2


@pytest.mark.torch_version
def test_cpp_runs_an_aot_inductor_package_without_python(device, cpp_programs, tmp_path):
    package = tmp_path / "classifier.pt2"
    output = run(sys.executable, ROOT / "examples/export_aoti.py", package, "--device", device)
    assert figure(output, "held-out accuracy is") > 0.9
    assert "libpython" not in run("ldd", cpp_programs / "run_package")
    output = run(cpp_programs / "run_package", package, device)
    assert (figure(output, "ring is read as"), figure(output, "bar is read as")) == (0, 1)


@pytest.fixture(params=["stored", pytest.param("exported", marks=pytest.mark.torchscript)])
def retrieval_model(request, device, tmp_path):
    if request.param == "stored":
        # Saved with index format 1 on torch 2.11, and never made again.
        return ROOT / "tests/data/retrieval.pt"
    path = tmp_path / "retrieval.pt"
    run(sys.executable, ROOT / "examples/retrieval.py", "--device", device, "--export", path)
    return path


def test_a_corpus_is_trained_through_its_index(device):
    output = run(sys.executable, ROOT / "examples/retrieval.py", "--device", device)
    assert figure(output, "after training") > max(0.9, figure(output, "before training") + 0.2)


@pytest.mark.torch_version
def test_cpp_queries_and_edits_an_exported_index(device, cpp_programs, retrieval_model):
    output = run(cpp_programs / "retrieve", retrieval_model, device)
    assert figure(output, "keys found") > 0.95
    assert figure(output, "through the model") > 0
    assert figure(output, "after removing them") == 0
    assert figure(output, "in a new index") > 0.95


@pytest.mark.parametrize("storage", ["float32", "pq"])
@pytest.mark.torch_version
def test_cpp_and_python_share_an_index_file(device, cpp_programs, storage, tmp_path):
    rows, ids = torch.randn(300, 8, device=device), 7 * torch.randperm(300, device=device)
    index = torch_knn.IVFIndex.build(rows, metric="cosine", storage=storage, ids=ids)
    torch_knn.save_index(index, tmp_path / "source")
    output = run(cpp_programs / "serve_index", tmp_path / "source", tmp_path / "target", device)
    assert (figure(output, "find themselves"), figure(output, "rows saved")) == (10, 290)
    index.remove(index.ids()[:10])
    index.rebuild()
    saved = torch_knn.load_index(tmp_path / "target", device)
    torch.testing.assert_close(saved.state_dict(), index.state_dict(), rtol=0, atol=0)


@pytest.mark.torch_version
def test_cpp_learns_column_weights_through_a_layout(device, cpp_programs):
    output = run(cpp_programs / "embed", device)
    assert figure(output, "before training") < 0.3
    assert figure(output, "after training") > 0.95
