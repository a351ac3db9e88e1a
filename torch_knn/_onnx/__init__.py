"""ONNX export: while an exporter traces a model, standard operators stand in for ours."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_knn._onnx import distances, gathering, searches
from torch_knn._onnx.tracing import cannot_export, is_exporting

_STAND_INS: dict[str, Callable[..., Any]] = {
    "knn": searches.knn,
    "knn_graph": searches.knn_graph,
    "radius": searches.radius,
    "radius_graph": searches.radius_graph,
    "select_k": searches.select_k,
    "merge_neighbors": searches.merge_neighbors,
    "_umap_column_search": searches.column_search,
    "pairwise_distance": distances.pairwise_distance,
    "neighbor_distance": distances.neighbor_distance,
    "gather_neighbors": gathering.gather_neighbors,
    "aggregate_neighbors": gathering.aggregate_neighbors,
    "to_edge_index": gathering.to_edge_index,
    "_valid_indices": gathering.valid_indices,
}
# In C++ these only call other operators, and none with a size that may vary.
_COMPOSED = ("neighbor_weights", "umap_transform", "umap_curve_parameters", "_scalar_as_tensor")
# What a user called, to reach a private operator.
_CALLERS = {
    "_unless": "the drop-ins nearest and fps, or a drop-in with a batch or with lengths,",
    "_radius_edges": "the drop-ins radius and radius_graph",
    "_first_within": "ball_query",
}
# A call passes these only while torch.jit traces it, or a compiler such as torch.export's.
_TRACING_KEYS = ("Tracer", "PythonDispatcher")


class _Thread(threading.local):
    is_checking = False


_thread = _Thread()
_library = torch.library.Library("torch_knn", "IMPL")


def _intercept(
    operator: OpOverload,
    usual_kernel: Callable[..., Any],
    keys: torch.DispatchKeySet,
    *arguments: object,
    **options: object,
) -> object:
    if _thread.is_checking or not is_exporting():
        return usual_kernel(keys, *arguments, **options)
    name = operator.overloadpacket.__name__
    if name in _COMPOSED:
        return operator.decompose(*arguments, **options)
    if name not in _STAND_INS:
        raise cannot_export(_CALLERS.get(name, name))
    if any(isinstance(given, Tensor) and given.layout != torch.strided for given in arguments):
        raise cannot_export(f"{name} of sparse rows")
    # The operator itself checks the arguments. The exporter drops the call, whose result is unused.
    _thread.is_checking = True
    try:
        usual_kernel(keys, *arguments, **options)
    finally:
        _thread.is_checking = False
    return _STAND_INS[name](*arguments, **options)


def register_stand_ins() -> None:
    for qualified in torch._C._dispatch_get_all_op_names():
        if not qualified.startswith("torch_knn::"):
            continue
        name, _, overload = qualified.removeprefix("torch_knn::").partition(".")
        operator = getattr(getattr(torch.ops.torch_knn, name), overload or "default")
        for key in _TRACING_KEYS:
            # The enum that get_kernel would look a name up in lacks Tracer.
            parsed: Any = torch._C._parse_dispatch_key(key)
            usual = torch.library.get_kernel(operator, parsed)
            kernel = partial(_intercept, operator, usual.call_boxed)
            _library.impl(operator, kernel, key, with_keyset=True)
