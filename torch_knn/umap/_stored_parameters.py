"""An estimator's parameters as values that a file can hold, and that open without a GPU."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torch_knn.neighbors import Neighbors
from torch_knn.umap._metric import CALLABLE

_BIT_GENERATORS = {
    kind.__name__: kind
    for kind in (
        np.random.MT19937,
        np.random.PCG64,
        np.random.PCG64DXSM,
        np.random.Philox,
        np.random.SFC64,
    )
}


def on_cpu(value: object) -> object:
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, Neighbors):
        return Neighbors(value.distances.detach().cpu(), value.indices.cpu())
    if type(value) is dict:
        return {key: on_cpu(item) for key, item in value.items()}
    if type(value) in (tuple, list) and isinstance(value, tuple | list):
        return type(value)(on_cpu(item) for item in value)
    return value


def as_ordinary(state: Any) -> Any:  # noqa: ANN401
    """Tensors that were read in inference mode could never take part in a backward pass."""
    if isinstance(state, dict):
        return {name: as_ordinary(value) for name, value in state.items()}
    return state.clone() if isinstance(state, Tensor) and state.is_inference() else state


def to_plain(parameters: dict[str, Any]) -> dict[str, Any]:
    plain = dict(parameters)
    random_state, lists, init = plain["random_state"], plain["precomputed_knn"], plain["init"]
    if isinstance(random_state, np.random.RandomState):
        plain["random_state"] = {"legacy": True, "state": random_state.get_state(legacy=False)}
    elif isinstance(random_state, np.random.Generator):
        plain["random_state"] = {"legacy": False, "state": dict(random_state.bit_generator.state)}
    if isinstance(lists, Neighbors):
        plain["precomputed_knn"] = lists.indices, lists.distances
    elif lists is not None:
        pair = (
            part if part is None or isinstance(part, Tensor) else np.asarray(part)
            for part in lists[:2]
        )
        # A third is umap-learn's search index, which nothing here reads.
        plain["precomputed_knn"] = (*pair, None)[: len(lists)]
    if not isinstance(init, str | Tensor):
        plain["init"] = init.toarray() if sparse.issparse(init) else np.asarray(init, np.float64)
    for name in ("metric", "target_metric"):
        if callable(plain[name]):
            plain[name] = CALLABLE
        if isinstance(plain[f"{name}_kwds"], Mapping):
            plain[f"{name}_kwds"] = {
                key: np.asarray(value) if hasattr(value, "iloc") else value
                for key, value in plain[f"{name}_kwds"].items()
            }
    if isinstance(plain["device"], torch.device):
        plain["device"] = str(plain["device"])
    return plain


def from_plain(plain: dict[str, Any]) -> dict[str, Any]:
    stored = plain["random_state"]
    if not isinstance(stored, dict):
        return plain
    bits = _BIT_GENERATORS[stored["state"]["bit_generator"]]()
    if stored["legacy"]:
        legacy = np.random.RandomState(bits)
        legacy.set_state(stored["state"])
        return plain | {"random_state": legacy}
    bits.state = stored["state"]
    return plain | {"random_state": np.random.Generator(bits)}
