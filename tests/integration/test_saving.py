"""What all saved files share: little memory, the target's permissions, and a synced folder."""

import os
import stat
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import torch_knn
from torch_knn import _storage


@pytest.fixture
def index():
    return torch_knn.IVFIndex.build(torch.randn(50, 4))


MEASURE_SAVING = """
import re, sys, torch, torch_knn
from pathlib import Path

def resident(field):
    return 1024 * int(re.search(rf"{field}:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

if sys.argv[1] == "index":
    index = torch_knn.IVFIndex.build(torch.randn(40_000, 1024), 2)
    save = lambda path: torch_knn.save_index(index, path)
else:
    rows = torch.randn(320, 2**17)
    save = torch_knn.UMAP(n_epochs=1, device="cpu").fit(rows).save
# The peak is cleared by getting past it, which works on any kernel.
ballast = torch.ones(max(resident("VmHWM") - resident("VmRSS"), 0), dtype=torch.uint8)
before = resident("VmHWM")
save(sys.argv[2])
print(resident("VmHWM") - before)
"""


@pytest.mark.parametrize("kind", ["index", "UMAP"])
def test_saving_needs_a_fraction_of_the_file_s_size(kind, tmp_path):
    command = [sys.executable, "-c", MEASURE_SAVING, kind, tmp_path / "file"]
    growth = int(subprocess.run(command, capture_output=True, check=True).stdout)
    size = (tmp_path / "file").stat().st_size
    assert size > 160e6
    assert growth < size / 2


def test_pieces_of_any_layout_make_a_safetensors_file(device, tmp_path, monkeypatch):
    monkeypatch.setattr(_storage, "_PIECE_BYTES", 40)
    table = torch.randn(9, 30, device=device)
    tensors = {
        "transposed": table.T,
        "wide": table.double().view(1, 3, 90),
        "bits": table[:, 0] > 0,
        "half": table.bfloat16()[::2],
        "scalar": table[0, 0],
        "empty": table[:0],
    }
    chosen = _storage.ChosenRows(table, torch.tensor([8, 0, 0], device=device))
    _storage.write(tmp_path / "file", "test", 1, tensors | {"chosen": chosen})
    expected = {name: part.cpu() for name, part in (tensors | {"chosen": table[[8, 0, 0]]}).items()}
    torch.testing.assert_close(
        _storage.read(tmp_path / "file", "test", 1), expected, rtol=0, atol=0
    )
    theirs = safetensors.torch.load_file(tmp_path / "file")
    torch.testing.assert_close({name[1:]: part for name, part in theirs.items()}, expected)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_draft_has_its_target_s_permissions_from_the_start(index, tmp_path, monkeypatch, mode):
    def watched(file, *arguments):
        modes.append(stat.S_IMODE(os.fstat(file.fileno()).st_mode))
        stream(file, *arguments)

    path, modes, stream = tmp_path / "file", [], _storage._stream
    path.touch()
    path.chmod(mode)
    monkeypatch.setattr(_storage, "_stream", watched)
    torch_knn.save_index(index, path)
    assert [*modes, stat.S_IMODE(path.stat().st_mode)] == [mode, mode]


def test_a_new_file_has_the_usual_permissions(index, tmp_path):
    torch_knn.save_index(index, tmp_path / "file")
    (tmp_path / "usual").touch()
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_the_draft_is_synced_before_the_renaming_and_the_folder_after(index, tmp_path, monkeypatch):
    def record(descriptor):
        synced.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), (tmp_path / "file").exists()))

    synced = []
    monkeypatch.setattr(os, "fsync", record)
    torch_knn.save_index(index, tmp_path / "file")
    assert synced == [(False, False), (True, True)]
