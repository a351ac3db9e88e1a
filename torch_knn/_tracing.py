"""What torch.compile, torch.export and TorchScript need from Python."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Torch 2.16 has no TorchScript.
is_scripting: Callable[[], bool] = getattr(torch.jit, "is_scripting", lambda: False)
is_tracing: Callable[[], bool] = getattr(torch.jit, "is_tracing", lambda: False)


def sizes_may_vary() -> bool:
    """Whether this call is recorded to serve other sizes too, so that no branch may test them."""
    return torch.compiler.is_compiling() or is_tracing()


def outside_graph(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """As `torch.compiler.disable`, which would import the compiler for those who never use it."""

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        plain = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return plain(*arguments, **options)

    return call


def register_result(kind: type, name: str) -> None:
    """Lets `torch.export.save` write a program that takes or returns this named tuple.

    Saved programs hold the name, so it never changes.
    """
    _pytree._register_namedtuple(kind, serialized_type_name=f"torch_knn.{name}")


def scalar_as_tensor(value: float) -> Tensor:
    """`value` as a float64 tensor on the CPU, which torch.compile keeps variable."""
    # A product is among the few uses of a symbolic float that the compiler does not specialise on.
    return torch.ones((), dtype=torch.float64, device="cpu") * value


def unless(values: Tensor, is_bad: Tensor, message: str) -> Tensor:
    """A copy of `values`, or a ValueError that ends with the first position that is bad.

    Unlike an `if`, this can be compiled and exported. It waits for the device.
    """
    checked: Tensor = torch.ops.torch_knn._unless(values, is_bad, message)
    return checked


torch.library.impl("torch_knn::_scalar_as_tensor", "CompositeImplicitAutograd", scalar_as_tensor)
