"""What makes an index a well-behaved module: buffers that change size, and keep their dtype."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_knn._storage import check_format

Method = TypeVar("Method", bound=Callable[..., object])
AnyModule = TypeVar("AnyModule", bound=torch.nn.Module)


def scriptable(method: Method) -> Method:
    """Keeps a method in a scripted module, on a torch that has TorchScript."""
    keep: Callable[[Method], Method] = getattr(torch.jit, "export", lambda same: same)
    return keep(method)


class Index(torch.nn.Module):
    FORMAT = 1

    __jit_ignored_attributes__ = ("_growing",)

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._format = self.FORMAT
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)
        self._growing = self._buffers

    def _eager_tensors(self) -> list[Any]:
        # torch.compile fixes the sizes of what it finds in `_buffers`, but not under another name.
        is_compiled = torch.compiler.is_dynamo_compiling()
        return list((self._growing if is_compiled else self._buffers).values())

    def _settings(self) -> dict[str, Any]:
        """The arguments that make an empty index of this kind."""
        raise NotImplementedError

    def _compacted(self) -> list[Tensor]:
        """The buffers as a file holds them."""
        raise NotImplementedError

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
        self._growing = self._buffers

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
        keys = [prefix + name for name in self._buffers]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys]
        missing = [key for key in keys if key not in state_dict]
        missing_keys += missing
        if missing:
            if len(missing) < len(keys):
                error_msgs.append(f"An index loads whole or not at all, and {missing} are missing.")
            return
        try:
            tensors = self._restored([state_dict[key] for key in keys])
        except RuntimeError as error:
            error_msgs.append(f"{prefix.rstrip('.') or type(self).__name__}: {error}")
            return
        if not local_metadata.get("assign_to_params_buffers"):
            tensors = [tensor.to(next(self.buffers()).device) for tensor in tensors]
        self._buffers.update(zip(list(self._buffers), tensors, strict=True))


def exclude_indexes_from_ddp(model: AnyModule) -> AnyModule:
    """Lets each rank keep its own indexes. Call it on the module that DDP is about to wrap.

    Otherwise DistributedDataParallel copies rank 0's buffers, an index's too, over the others.
    """
    names = [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Index)
        for name in module._buffers
    ]
    ignored = "_ddp_params_and_buffers_to_ignore"
    setattr(model, ignored, [*getattr(model, ignored, ()), *names])
    return model
