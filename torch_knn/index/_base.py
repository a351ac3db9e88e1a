"""What makes an index a well-behaved module, though its tensors change size."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_knn._storage import Stored, check_format
from torch_knn.index._state import HiddenBuffers, State, StatePart

Method = TypeVar("Method", bound=Callable[..., object])


def scriptable(method: Method) -> Method:
    """Keeps a method in a scripted module, on a torch that has TorchScript."""
    keep: Callable[[Method], Method] = getattr(torch.jit, "export", lambda same: same)
    return keep(method)


def python_only(method: Method) -> Method:
    """Gives a scripted module this method as it is, until that module is saved."""
    lend: Callable[[Method], Method] = getattr(torch.jit, "unused", lambda same: same)
    return lend(method)


def _is_being_traced() -> bool:
    """Unlike `torch.jit.is_tracing`, this holds while the traced module is made, too."""
    return getattr(getattr(torch.jit, "_trace", None), "_trace_module_map", None) is not None


class Index(torch.nn.Module):
    FORMAT = 3

    _PARTS: tuple[str, ...] = ()

    __jit_ignored_attributes__ = ("_state", "_PARTS")

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._format = self.FORMAT
        self._hold([tensor.to(torch.get_default_device()) for tensor in tensors])
        self._snapshot()

    def _hold(self, tensors: list[Tensor]) -> None:
        self._state = State(tensors)
        self._buffers = HiddenBuffers(self._PARTS, self._state, self._buffers)

    def _value(self) -> list[Tensor]:
        value = self._state.value
        if "_is_replica" in self.__dict__ and value[0].is_cuda:
            # DataParallel moves only what it sees.
            return [part.cuda() for part in value]
        return value

    def _snapshot(self) -> list[Tensor]:
        """The index as it is now, which no edit changes. The host then knows its header."""
        return list(torch.ops.torch_knn._index_snapshot(self._value()))

    def _start_edit(self) -> list[Tensor]:
        """The tensors that an operator may edit. The caller holds the lock."""
        if _is_being_traced():
            raise RuntimeError(
                "torch.jit.trace cannot record an edit of an index. Use torch.jit.script."
            )
        # A traced or exported model may have the old ones, and must not follow.
        self._state.value = [part.detach() for part in self._state.value]
        return self._state.value

    def _settings(self) -> dict[str, Any]:
        """The arguments that make an empty index of this kind."""
        raise NotImplementedError

    def _compacted(self) -> dict[str, Stored]:
        """The tensors as a file holds them."""
        return dict(zip(self._PARTS, self._snapshot(), strict=True))

    def _restored(self, tensors: list[Tensor]) -> list[Tensor]:
        """Checked copies of tensors that come from outside, upgraded where they need it."""
        raise NotImplementedError

    @python_only
    def _replace(self, tensors: list[Tensor], keeps_device: bool) -> None:
        own = [getattr(self, name) for name in self._PARTS]
        moved = [tensor.to(own[0].device) for tensor in tensors] if keeps_device else tensors
        value = torch.ops.torch_knn._index_snapshot(moved)
        if not isinstance(self, Index):
            torch.ops.torch_knn._index_assign(own, value)
            return
        with self._state.lock:
            self._state.value = value

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items())

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Iterates over the module's buffers, which include the index's tensors only on request.

        The index's tensors appear only if this module itself is called with `recurse=False`, which
        is how `torch.distributed.checkpoint` finds the keys of a wrapped model. Tools that walk a
        whole model's buffers, such as `DistributedDataParallel`, leave the index alone.

        Args:
            prefix: A prefix for the names.
            recurse: If true, includes the buffers of submodules and omits the index's tensors.
            remove_duplicate: If true, a buffer that has several names appears once.

        Yields:
            Pairs of a name and a tensor.
        """
        if not recurse:
            names = [f"{prefix}.{name}" if prefix else name for name in self._PARTS]
            yield from zip(names, self._snapshot(), strict=True)
        yield from super().named_buffers(prefix, recurse, remove_duplicate)

    def __getattr__(self, name: str) -> Any:  # noqa: ANN401
        if name not in self._PARTS or "_state" not in self.__dict__:
            return super().__getattr__(name)
        # A scripted copy gets tensors of its own to edit. A trace must know those that it meets.
        value = self._state.value if _is_being_traced() else self._snapshot()
        return value[self._PARTS.index(name)]

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in super().__getstate__().items() if name != "_state"}
        parts = dict(zip(self._PARTS, self._snapshot(), strict=True))
        return state | {"_buffers": {**self._buffers, **parts}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state.get("_format"), self.FORMAT, f"The pickled {type(self).__name__}")
        # The tensors may not be filled yet. The operators upgrade those of format 1.
        super().__setstate__(state | {"_format": self.FORMAT})
        self._hold([state["_buffers"][name] for name in self._PARTS])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:  # noqa: ANN401
        # Module.type casts even integers.
        def keeping_dtype(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        with self._state.lock:
            self._state.value = [keeping_dtype(part) for part in self._state.value]
            # Now the host may wait for the header. A search should not.
            self._snapshot()
        return super()._apply(keeping_dtype, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        parts = self._state.value
        if not keep_vars:
            parts = [part.as_subclass(StatePart) for part in self._snapshot()]
        destination.update(zip([prefix + name for name in self._PARTS], parts, strict=True))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    @python_only
    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Takes all the parts, at whatever size, or none."""
        keys = [prefix + name for name in self._PARTS]
        missing = [key for key in keys if key not in state_dict]
        if 0 < len(missing) < len(keys):
            error_msgs.append(f"An index loads whole or not at all, and {missing} are missing.")
            return
        if not missing:
            try:
                tensors = self._restored([state_dict[key] for key in keys])
            except RuntimeError as error:
                error_msgs.append(f"{prefix.rstrip('.') or type(self).__name__}: {error}")
                return
            self._replace(tensors, not local_metadata.get("assign_to_params_buffers"))
        others = {key: value for key, value in state_dict.items() if key not in keys}
        lacking: list[str] = []
        torch.nn.Module._load_from_state_dict(
            self, others, prefix, local_metadata, strict, lacking, unexpected_keys, error_msgs
        )
        if strict:
            missing_keys += missing + [key for key in lacking if key not in keys]
