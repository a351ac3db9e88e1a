"""Dependencies point one way: a part may use only those that are listed before it."""

import ast
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

OPERATORS = ["aggregate", "gather", "select", "weights", "sparse", "distance", "spatial", "exact"]
OPERATORS += [
    "softmin",
    "points",
    "kmeans",
    "index",
    "index/ivf",
    "graph",
    "index/graph",
    "index/modules",
    "index/files",
]
OPERATORS += ["umap"]
NATIVE = ["kernels/common", "kernels/cpu", "kernels/cuda", "include", "tuning", "support"]
NATIVE += [*(f"ops/{name}" for name in OPERATORS), "python"]
PYTHON = [
    "_library",
    "_C",
    "_vmap",
    "_dynamic_sizes",
    "_tracing",
    "_onnx",
    "_metrics",
    "_replacing",
    "_storage",
    "diagnostics",
    "_sparse_rows",
    "_inputs",
    "neighbors",
    "reductions",
]
PYTHON += ["points", "clustering", "graphs", "streaming", "index", "umap", "nn", "plot", "compat"]
PYTHON += ["distributed", "__init__", "__main__"]

NATIVE_FILES = sorted(path for path in (ROOT / "csrc").rglob("*") if path.is_file())


def native_part(path):
    parts = Path(path).with_suffix("").parts
    return next(part for depth in (3, 2, 1) if (part := "/".join(parts[:depth])) in NATIVE)


def includes_of(path):
    return re.findall(r'#include [<"](.*)[>"]', path.read_text())


def native_uses():
    for path in NATIVE_FILES:
        for name in includes_of(path):
            if name.startswith("torch_knn/") or (ROOT / "csrc" / name).exists():
                used = "include" if name.startswith("torch_knn/") else native_part(name)
                yield path, native_part(path.relative_to(ROOT / "csrc")), used


def dispatched_uses():
    """Calls of an operator need no header of the part that defines it."""
    texts = {
        path: (native_part(path.relative_to(ROOT / "csrc")), re.sub("//.*", "", path.read_text()))
        for path in NATIVE_FILES
        if {"ops", "support"} & set(path.relative_to(ROOT).parts)
    }
    public = "".join(path.read_text() for path in (ROOT / "csrc/include").rglob("*.h"))
    owners = {
        name: part
        for part, text in texts.values()
        for name in re.findall(r'"(\w+)\((?:Tensor|Scalar|int|float) ?', text)
    }
    assert {"knn": "ops/exact", "knn_graph": "ops/graph"}.items() <= owners.items()
    for path, (part, text) in texts.items():
        found = re.findall(r'call_(?:operator|search)<\s*"(\w+)"', text)
        called = re.findall(r'(?<![\w.>":])(\w+)\(', text)
        for name in found + [name for name in called if f" {name}(" in public]:
            if name in owners:
                yield path, part, owners[name]


def python_uses():
    for path in (ROOT / "torch_knn").rglob("*.py"):
        own = path.relative_to(ROOT / "torch_knn").with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *inner = f"{prefix}{alias.name}".split(".")
                if package == "torch_knn":
                    yield path, own, inner[0] if inner and inner[0] in PYTHON else "__init__"


@pytest.mark.parametrize(
    ("order", "uses"), [(NATIVE, native_uses), (NATIVE, dispatched_uses), (PYTHON, python_uses)]
)
def test_no_part_uses_a_later_one(order, uses):
    found = list(uses())
    assert len(found) > 50
    assert [use for use in found if order.index(use[2]) > order.index(use[1])] == []


def test_kernels_and_plans_know_neither_torch_nor_the_other_back_end():
    for path in NATIVE_FILES:
        part = native_part(path.relative_to(ROOT / "csrc"))
        if part.startswith(("kernels", "tuning")):
            barred = ("ATen/", "c10/", "torch/", *["kernels/cpu"] * (part == "kernels/cuda"))
            assert not [name for name in includes_of(path) if name.startswith(barred)], path


def test_only_the_module_knows_python():
    users = {
        path.parent.name
        for path in NATIVE_FILES
        if any("pybind11" in name or "Python.h" in name for name in includes_of(path))
    }
    assert users == {"python"}


def test_every_header_is_included():
    included = {name for path in NATIVE_FILES for name in includes_of(path)}
    headers = {
        str(path.relative_to(ROOT / "csrc")).removeprefix("include/")
        for path in NATIVE_FILES
        if path.suffix in (".h", ".cuh")
    }
    assert headers - included <= {"torch_knn/torch_knn.h"}


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
def test_all_kernel_headers_fit_in_one_file(tmp_path):
    """A name that two of them define would otherwise show only once some file needs both."""
    headers = [
        path
        for path in NATIVE_FILES
        if path.suffix in (".h", ".cuh") and {"common", "cuda"} & set(path.parts[len(ROOT.parts) :])
    ]
    assert len(headers) > 40
    (tmp_path / "all.cu").write_text("".join(f'#include "{path}"\n' for path in headers))
    command = ["nvcc", "-std=c++20", "-arch=sm_90a", f"-I{ROOT / 'csrc'}", "-ptx", "all.cu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
