"""An index's tensors as one value, out of the sight of tools that walk a model's buffers."""

import copy
import sys
import threading
from collections.abc import Iterable
from typing import Any, SupportsIndex

import torch
from torch import Tensor


class State:
    """The value, which is only ever replaced whole, and the lock that edits take.

    It is an object of its own, because torch.compile fixes the sizes of a module's own tensors.
    """

    def __init__(self, value: Iterable[Tensor]) -> None:
        self.value = list(value)
        self.lock = threading.RLock()


class HiddenBuffers(dict[str, Tensor | None]):
    """A module's `_buffers`, whose items have None for each part of the index.

    DistributedDataParallel and AveragedModel pass over those, yet TorchScript makes buffers of
    them. `torch.func.functional_call` gets and sets them by name, and so reaches the state.
    """

    def __init__(self, parts: tuple[str, ...], state: State, others: dict[str, Any]) -> None:
        super().__init__(dict.fromkeys(parts))
        self.update({name: buffer for name, buffer in others.items() if name not in parts})
        self.parts, self.state = parts, state

    def __getitem__(self, name: str) -> Tensor | None:
        if name in self.parts:
            return self.state.value[self.parts.index(name)]
        return super().__getitem__(name)

    def __setitem__(self, name: str, buffer: Tensor | None) -> None:
        if name not in self.parts:
            super().__setitem__(name, buffer)
        elif buffer is not None:
            parts = dict(zip(self.parts, self.state.value, strict=True)) | {name: buffer}
            self.state.value = list(parts.values())


class StatePart(Tensor):
    """A tensor of an index's state dict. It is saved and copied as a plain one.

    torch.distributed.checkpoint loads into the tensors of a state dict, and refuses any of another
    size. It has no hook for that, so this one takes the saved size when the planner asks for its
    own. That also keeps the loading away from the index's memory.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def size(self, dim: int | None = None) -> Any:  # noqa: ANN401
        caller = sys._getframe(1)
        if caller.f_code.co_name == "create_default_local_load_plan":
            self.data = self.new_zeros(caller.f_locals["md"].size)
        return self.shape if dim is None else self.shape[dim]

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        """Leaves the index alone, as a moving average over a state dict should."""
        self.data = self.clone()
        return super().copy_(other, non_blocking)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:  # noqa: ANN401
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.detach(), memo)
