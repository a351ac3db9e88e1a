"""The installed package: its build, its errors at import, and its promises to saved models."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_knn
from torch_knn._library import BUILD, PACKAGE

pytestmark = pytest.mark.torch_version

ROOT = Path(__file__).resolve().parents[2]


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


def test_the_module_describes_the_build():
    output = python("-m", "torch_knn").stdout
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no device"
    for fact in (
        torch_knn.__version__,
        torch.__version__,
        BUILD.architectures or "CPU only",
        device,
    ):
        assert fact in output


@pytest.mark.parametrize(
    ("built_for", "message"),
    [("1.0", "torch_knn was built for torch 1.0, but torch"), (None, "has not been built")],
)
def test_import_explains_an_unusable_build(tmp_path, built_for, message):
    copy = shutil.copytree(PACKAGE, tmp_path / "torch_knn", ignore=shutil.ignore_patterns("*.so"))
    record = copy / "lib/build.json"
    if built_for:
        record.write_text(json.dumps(json.loads(record.read_text()) | {"torch": built_for}))
    else:
        record.unlink()
    last_line = python("-c", "import torch_knn", cwd=tmp_path).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError")
    assert message in last_line


@pytest.mark.skipif(bool(BUILD.cuda), reason="needs a build for the CPU only")
def test_a_cpu_build_says_how_to_get_cuda():
    # A meta tensor under CUDA's key stands in for a CUDA tensor, so that no GPU is needed.
    x = torch.zeros(2, 2, device="meta")
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    with pytest.raises(RuntimeError, match=r"built for the CPU only\. To rebuild it"):
        torch.ops.torch_knn._knn_search.default.redispatch(
            keys, x, x, 1, "euclidean", 2.0, *[None] * 6, False, False, False
        )


def architectures(tmp_path, function, text, known="75;80;86;87;89;90;100;120"):
    script = tmp_path / "parse.cmake"
    script.write_text(
        f'cmake_policy(VERSION 3.25)\ninclude("{ROOT}/cmake/architectures.cmake")\n'
        f'{function}_architectures("{text}" "{known}" names)\nmessage(STATUS "${{names}}")\n'
    )
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    result = subprocess.run([cmake, "-P", script], capture_output=True, text=True)
    return result.stdout.removeprefix("--").strip() or " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8.0+PTX 9.0", "sm_80;compute_80;sm_90a"),
        ("7.5;9.0a;9.0+PTX", "sm_75;sm_90a;compute_90"),
        ("8.6\n8.6\n", "sm_86"),
        ("Ampere,12.0", "sm_80;sm_86;compute_86;sm_120"),
        ("Ampere+Tegra Ada", "sm_87;sm_89;compute_89"),
        ("Pascal;7.0;8.6", "sm_86"),
        ("10.0f 13.0", "sm_100f;compute_120"),
        ("All", "sm_75;sm_80;sm_86;sm_87;sm_89;sm_90a;sm_100;sm_120"),
    ],
)
def test_architecture_lists(tmp_path, text, expected):
    assert architectures(tmp_path, "parse", text) == expected


def test_an_unknown_architecture_is_named(tmp_path):
    assert "got 'fast'" in architectures(tmp_path, "parse", "8.0 fast")


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("8.9;6.1", "sm_89;compute_89"),
        ("12.0;8.6", "sm_86;sm_120;compute_120"),
        ("13.0", "compute_120"),
        ("6.1", "sm_80;compute_80;sm_90a"),
        ("", "sm_80;compute_80;sm_90a"),
    ],
)
def test_the_visible_cards_choose_the_architectures(tmp_path, visible, expected):
    assert architectures(tmp_path, "native", visible) == expected


def test_the_library_brings_no_openmp_runtime_of_its_own():
    """A second one would ignore `torch.set_num_threads`."""
    command = ["readelf", "--dynamic", "--dyn-syms", "--wide", PACKAGE / "lib/libtorch_knn.so"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "libtorch_cpu.so" in listing
    assert not re.findall(r"lib[gi]?omp\S*|\b(?:GOMP|__kmpc|omp)_\w+", listing)


@pytest.mark.parametrize("line", (ROOT / "tests/data/schemas.txt").read_text().splitlines())
def test_released_schemas_still_hold(line):
    """Saved models call these. Lines are only ever added."""
    released = torch._C.parse_schema(line)
    operator = getattr(torch.ops.torch_knn, released.name.split("::")[1])
    current = getattr(operator, released.overload_name or "default")._schema
    assert current.is_backward_compatible_with(released)


def test_a_released_exported_program_still_runs():
    """It names private operators as they were, so it is never made again."""
    x = torch.arange(6.0)[:, None] ** 1.2
    expected = torch_knn.gather_neighbors(x, torch_knn.radius(x, x, 1.5, 3).indices)
    got = torch.export.load(ROOT / "tests/data/searches.pt2").module()(x)
    torch.testing.assert_close(got, (expected, torch_knn.knn_graph(x, 2).distances))
