"""The manual's code runs, and its links lead somewhere."""

import pkgutil
import re
from pathlib import Path

import pytest
import torch

import torch_knn
from torch_knn.compat import pytorch3d, torch_cluster

pytestmark = pytest.mark.torch_version

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def anchors_of(page):
    anchors = []
    for heading in re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        anchors.append(f"{anchor}-1" if anchor in anchors else anchor)
    return anchors


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda p: p.name)
def test_documented_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, blocks = {}, blocks_of(page)
    if not hasattr(torch.jit, "script"):  # PyG cannot be imported without it.
        blocks = [block for block in blocks if "torch_cluster.install()" not in block]
    exec("\n".join(blocks), names)
    assert "torch_knn" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), anchor


@pytest.mark.parametrize(
    "module",
    [torch_knn, torch_knn.umap, torch_knn.distributed, pytorch3d, torch_cluster],
    ids=lambda module: module.__name__,
)
def test_the_reference_has_every_function_and_class(module):
    listed = re.findall(r"auto\w+:: (\S+)", (ROOT / "docs/reference.md").read_text())
    described = [pkgutil.resolve_name(name) for name in listed]
    public = {name: getattr(module, name) for name in module.__all__}
    assert not [name for name, each in public.items() if callable(each) and each not in described]
