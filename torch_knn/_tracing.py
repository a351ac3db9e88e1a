"""What torch.compile and torch.export need from Python."""

import torch
from torch import Tensor
from torch.utils import _pytree


def register_result(kind: type, name: str) -> None:
    """Lets `torch.export.save` write a program that takes or returns this named tuple.

    Saved programs hold the name, so it never changes.
    """
    _pytree._register_namedtuple(kind, serialized_type_name=f"torch_knn.{name}")


@torch.library.impl("torch_knn::_scalar_as_tensor", "CompositeImplicitAutograd")
def _scalar_as_tensor(value: float) -> Tensor:
    # A product is among the few uses of a symbolic float that the compiler does not specialise on.
    return torch.ones((), dtype=torch.float64, device="cpu") * value
