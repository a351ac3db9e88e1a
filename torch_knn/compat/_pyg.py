"""Hooks into PyTorch Geometric, which calls torch_cluster up to 2.7 and pyg-lib from 2.8."""

import functools
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch
from torch import Tensor

from torch_knn.compat import _ragged

Functions = Mapping[str, Callable[..., Tensor]]

_MATCHED_VERSION = "1.6.3"
# The layers of PyG 2.7 and earlier that import a function by name.
_IMPORTERS = {"edge_conv": "knn", "gravnet_conv": "knn", "x_conv": "knn_graph"}


def _lengthened(ptr: Tensor, length: int) -> Tensor:
    missing = length - ptr.numel()
    return torch.cat([ptr, ptr[-1:].expand(missing)]) if missing > 0 else ptr


def _paired(ptr_x: Tensor | None, ptr_y: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Offsets of one length. Those made from a batch vector end at its last item with rows."""
    items = max(1 if ptr is None else ptr.numel() - 1 for ptr in (ptr_x, ptr_y))
    if items <= 1:
        return None, None
    if ptr_x is None or ptr_y is None:
        raise ValueError(f"batch_x and batch_y must be given together, got one with {items} items")
    return _lengthened(ptr_x, items + 1), _lengthened(ptr_y, items + 1)


def _knn(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    k: int = 1,
    cosine: bool = False,
    num_workers: int = 1,
) -> Tensor:
    return _ragged.knn_edges(x, y, *_paired(ptr_x, ptr_y), k, cosine)


def _radius(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    r: float = 1.0,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    # PyG's radius_graph comes here too, and passes one tensor twice.
    return _ragged.radius_edges(
        x, y, *_paired(ptr_x, ptr_y), r, max_num_neighbors, ignore_same_index, keeps_nearest=x is y
    )


def _fps(src: Tensor, ptr: Tensor, ratio: float = 0.5, random_start: bool = True) -> Tensor:
    return _ragged.fps(src, ptr, torch.tensor(ratio), random_start)


def _nearest(
    x: Tensor, y: Tensor, ptr_x: Tensor | None = None, ptr_y: Tensor | None = None
) -> Tensor:
    return _ragged.nearest(x, y, *_paired(ptr_x, ptr_y))


def _fake_result(name: str, x: Tensor, *_: object) -> Tensor:
    count = x.size(0) if name == "nearest" else torch.library.get_ctx().new_dynamic_size()
    return x.new_empty((2, count) if name in ("knn", "radius") else (count,), dtype=torch.int64)


_PAIR = "Tensor x, Tensor y, Tensor? ptr_x=None, Tensor? ptr_y=None"
_OPERATORS: dict[str, tuple[Callable[..., Tensor], str]] = {
    "knn": (_knn, f"{_PAIR}, int k=1, bool cosine=False, int num_workers=1"),
    "radius": (
        _radius,
        f"{_PAIR}, float r=1.0, int max_num_neighbors=32, int num_workers=1, "
        "bool ignore_same_index=False",
    ),
    "fps": (_fps, "Tensor src, Tensor ptr, float ratio=0.5, bool random_start=True"),
    "nearest": (_nearest, _PAIR),
}


# The cache keeps the registrations alive, and makes them once.
@functools.cache
def _implement_pyg_lib() -> torch.library.Library:
    library = torch.library.Library("pyg", "FRAGMENT")
    for name, (kernel, arguments) in _OPERATORS.items():
        if not hasattr(torch.ops.pyg, name):
            library.define(f"{name}({arguments}) -> Tensor")
            fake = functools.partial(_fake_result, name)
            torch.library.register_fake(f"pyg::{name}", fake, lib=library)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for device in ("CPU", "CUDA"):
                library.impl(name, kernel, device, allow_override=True)
    return library


def _implement_torch_cluster(functions: Functions) -> ModuleType:
    """An installed torch_cluster keeps its other functions."""
    try:
        module = importlib.import_module("torch_cluster")
    # One that was built for another torch fails in many ways.
    except Exception:
        module = importlib.util.module_from_spec(ModuleSpec("torch_cluster", None))
        vars(module)["__version__"] = _MATCHED_VERSION
        sys.modules["torch_cluster"] = module
    vars(module).update(functions)
    return module


def install(functions: Functions) -> None:
    if importlib.util.find_spec("torch_geometric") is None:
        _implement_torch_cluster(functions)
        return
    # PyG comes first, or it would take the stand-in for the whole of torch_cluster.
    flags = vars(importlib.import_module("torch_geometric.typing"))
    pool = importlib.import_module("torch_geometric.nn.pool")
    module = _implement_torch_cluster(functions)
    if "WITH_KNN" in flags:
        _implement_pyg_lib()
        flags.update({f"WITH_{name.upper()}": True for name in _OPERATORS})
        return
    flags.update(torch_cluster=module, WITH_TORCH_CLUSTER_BATCH_SIZE=True)
    vars(pool).update(torch_cluster=module)
    for layer, name in _IMPORTERS.items():
        setattr(sys.modules[f"torch_geometric.nn.conv.{layer}"], name, functions[name])
