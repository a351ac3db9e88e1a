"""What makes an index a well-behaved module: buffers that change size, and keep their dtype."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_knn._storage import Stored, check_format

Method = TypeVar("Method", bound=Callable[..., object])
AnyModule = TypeVar("AnyModule", bound=torch.nn.Module)


is_scripting: Callable[[], bool] = getattr(torch.jit, "is_scripting", lambda: False)


def scriptable(method: Method) -> Method:
    """Keeps a method in a scripted module, on a torch that has TorchScript."""
    keep: Callable[[Method], Method] = getattr(torch.jit, "export", lambda same: same)
    return keep(method)


class _Alias:
    """Another way to a module's buffers: torch.compile fixes the sizes of those it finds directly.

    A bare dict would not do, since torch.export swaps it for a copy.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.parts = module._buffers


class Index(torch.nn.Module):
    FORMAT = 1

    _PARTS: tuple[str, ...] = ()

    __jit_ignored_attributes__ = ("_growing", "_PARTS")

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._format = self.FORMAT
        self._growing = _Alias(self)
        self._hold([tensor.to(torch.get_default_device()) for tensor in tensors])

    def _hold(self, tensors: list[Tensor]) -> None:
        self._buffers.update(zip(self._PARTS, tensors, strict=True))

    def _eager_tensors(self) -> list[Any]:
        buffers = self._growing.parts if torch.compiler.is_dynamo_compiling() else self._buffers
        return [buffers[name] for name in self._PARTS]

    def _settings(self) -> dict[str, Any]:
        """The arguments that make an empty index of this kind."""
        raise NotImplementedError

    def _compacted(self) -> dict[str, Stored]:
        """The tensors as a file holds them."""
        return dict(zip(self._PARTS, self._eager_tensors(), strict=True))

    def _restored(self, tensors: list[Tensor]) -> list[Tensor]:
        """Checked copies of buffers that come from outside."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_growing"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state.get("_format"), self.FORMAT, f"The pickled {type(self).__name__}")
        super().__setstate__(state)
        self._growing = _Alias(self)

    def _replicate_for_data_parallel(self) -> Any:  # noqa: ANN401
        replica = super()._replicate_for_data_parallel()
        replica._growing = _Alias(replica)
        return replica

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:  # noqa: ANN401
        # Module.type casts even integers.
        def keeping_dtype(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(keeping_dtype, recurse)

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
        """Takes all the buffers, at whatever size, or none."""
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
            if not local_metadata.get("assign_to_params_buffers"):
                tensors = [tensor.to(self._eager_tensors()[0].device) for tensor in tensors]
            self._hold(tensors)
            state_dict = state_dict | dict(zip(keys, tensors, strict=True))
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def exclude_indexes_from_ddp(model: AnyModule) -> AnyModule:
    """Lets each rank keep its own indexes. Call it on the module that DDP is about to wrap.

    Otherwise DistributedDataParallel copies rank 0's buffers, an index's too, over the others.
    """
    names = [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Index)
        for name in module._PARTS
    ]
    ignored = "_ddp_params_and_buffers_to_ignore"
    setattr(model, ignored, [*getattr(model, ignored, ()), *names])
    return model
