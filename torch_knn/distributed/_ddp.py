"""One order of collectives on all ranks, when a backward pass has both our exchanges and DDP's.

DDP reduces gradients as they become ready, which may be before an exchange on one rank and after it
on another. NCCL needs one order even across process groups, so a second group is no cure. Of the
nodes that are ready, autograd runs the one with the highest sequence number. So we number the nodes
that accumulate DDP's gradients below every exchange that is still to run.
"""

import gc
from functools import cache
from weakref import WeakKeyDictionary, WeakSet

from torch import nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

_pending: WeakSet[Node] = WeakSet()


@cache
def _numbers() -> WeakKeyDictionary[nn.Module, int | None]:
    """The number last given to each DDP model of the process, since any may share the backward."""

    def note(parent: nn.Module, *_: object) -> None:
        if isinstance(parent, DistributedDataParallel):
            numbers[parent] = None

    found = (item for item in gc.get_objects() if issubclass(type(item), DistributedDataParallel))
    numbers: WeakKeyDictionary[nn.Module, int | None] = WeakKeyDictionary(dict.fromkeys(found))
    register_module_module_registration_hook(note)
    return numbers


def run_before_reductions(exchange: Node) -> None:
    _pending.add(exchange)
    number = max(min(node._sequence_nr() for node in _pending) - 1, 0)
    for model, given in list(_numbers().items()):
        if given == number:
            continue
        _numbers()[model] = number
        for parameter in model.parameters():
            if parameter.requires_grad:
                get_gradient_edge(parameter).node._set_sequence_nr(number)  # type: ignore[attr-defined]


def note_run(exchange: Node) -> None:
    _pending.discard(exchange)
