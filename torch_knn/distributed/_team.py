"""The two ways in which ranks talk: agreeing on a step, and exchanging rows."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Optional, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad

from torch_knn.distributed import _ddp

Group: TypeAlias = Optional["dist.ProcessGroup"]


@dataclass
class Report:
    """What one rank tells the others after a step."""

    # These must be equal on all ranks, or the next exchange would not match up.
    common: dict[str, object] = field(default_factory=dict)
    counts: list[int] = field(default_factory=list)
    wants_gradient: bool = False
    records_gradients: bool = field(default_factory=torch.is_grad_enabled)
    error: str | None = None
    is_out_of_memory: bool = False


def _as_bytes(rows: Tensor) -> Tensor:
    """Back ends differ in the dtypes that they can send."""
    flat = rows.resolve_conj().resolve_neg().reshape(-1)
    dense = flat if flat.stride(0) == 1 else flat.new_empty(flat.shape).copy_(flat)
    return dense.view(torch.uint8)


class _Exchange(torch.autograd.Function):
    """An all-to-all of rows, whose derivative is the all-to-all in the other direction.

    The anchors get no gradient. A backward that is headed for any of them runs this node, even if
    its own rank needs nothing from it, for the sake of the ranks that do.
    """

    @staticmethod
    def forward(
        ctx: Any,  # noqa: ANN401
        rows: Tensor,
        sent: Sequence[int],
        received: Sequence[int],
        group: Group,
        *anchors: Tensor,
    ) -> Tensor:
        ctx.reverse, ctx.anchor_count = (received, sent, group), len(anchors)
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        row_bytes = math.prod(rows.shape[1:]) * rows.itemsize
        incoming, outgoing = ([count * row_bytes for count in side] for side in (received, sent))
        dist.all_to_all_single(_as_bytes(result), _as_bytes(rows), incoming, outgoing, group)
        return result

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:  # noqa: ANN401
        _ddp.note_run(ctx)
        gradient = _exchange(upstream[0], *ctx.reverse, _new_anchor(upstream[0]))
        return gradient if ctx.needs_input_grad[0] else None, *[None] * (3 + ctx.anchor_count)


def _exchange(rows: Tensor, *arguments: object) -> Tensor:
    result: Tensor = _Exchange.apply(rows, *arguments)
    if result.grad_fn is not None:
        _ddp.run_before_reductions(result.grad_fn)
    return result


def _new_anchor(like: Tensor) -> Tensor:
    return torch.empty(0, device=like.device, requires_grad=True)


class Team:
    """The ranks of a process group, during one call."""

    def __init__(self, function: str, group: Group, like: object) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(f"distributed.{function} needs torch.distributed.init_process_group")
        self.function, self.group = function, group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise RuntimeError("process_group must include this rank")
        self.cuda_index = like.device.index if isinstance(like, Tensor) and like.is_cuda else -1
        self.reports: list[Report] = []

    def check_rows(self, name: str, rows: object, shape: str, *dims: int) -> None:
        """A tensor that this group can send, with one of these numbers of dimensions."""
        if not isinstance(rows, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(rows).__name__}")
        if rows.layout != torch.strided or rows.is_nested or rows.is_quantized:
            raise TypeError(f"{name} must be a dense tensor, got layout {rows.layout}")
        if rows.dim() not in dims if dims else rows.dim() < 2:
            raise ValueError(f"{name} must have shape {shape}, got {list(rows.shape)}")
        if forward_ad.unpack_dual(rows).tangent is not None:
            raise ValueError(f"{name} must have no tangent: forward mode does not cross ranks")
        backends = dist.get_backend_config(self.group)
        if f"{rows.device.type}:" not in backends:
            raise ValueError(
                f"{name} must be on a device that {backends} serves, got {rows.device}"
            )

    @contextmanager
    def step(self) -> Iterator[Report]:
        """Local work, after which all ranks go on with everyone's `reports`, or all raise."""
        own, cause = Report({"function": self.function}), None
        try:
            yield own
        except Exception as error:
            cause = error
            own = Report(
                error=str(error), is_out_of_memory=isinstance(error, torch.OutOfMemoryError)
            )
        self.reports = [own] * self.size
        with torch.cuda.device(self.cuda_index):
            dist.all_gather_object(self.reports, own, self.group)
        for rank, report in enumerate(self.reports):
            if report.error is not None:
                kind = torch.OutOfMemoryError if report.is_out_of_memory else RuntimeError
                raise kind(f"On rank {rank}: {report.error}") from cause
        self._check_agreement()

    def _check_agreement(self) -> None:
        for name, expected in self.reports[0].common.items():
            for rank, report in enumerate(self.reports):
                if report.common.get(name) != expected:
                    raise RuntimeError(
                        f"{name} must be the same on all ranks, got {expected} on rank 0 and "
                        f"{report.common.get(name)} on rank {rank}"
                    )
        for rank, report in enumerate(self.reports):
            if self.wants_gradient and not report.records_gradients:
                raise RuntimeError(
                    "All ranks must record gradients when one needs them, got no_grad or inference "
                    f"mode on rank {rank}"
                )

    @property
    def wants_gradient(self) -> bool:
        return any(report.wants_gradient and report.records_gradients for report in self.reports)

    def counts(self, column: int) -> list[int]:
        """One of the counts of the last step, from each rank."""
        return [report.counts[column] for report in self.reports]

    def exchange(
        self, rows: Tensor, sent: Sequence[int], received: Sequence[int], *anchors: Tensor
    ) -> Tensor:
        """Sends each rank its run of rows. A backward towards `anchors` always answers."""
        is_differentiable = self.wants_gradient and (rows.is_floating_point() or rows.is_complex())
        anchors = (_new_anchor(rows), *anchors) if is_differentiable else ()
        return _exchange(rows, sent, received, self.group, *anchors)

    def gather(self, rows: Tensor, counts: Sequence[int], *anchors: Tensor) -> Tensor:
        """Everyone's rows, in rank order."""
        copies = torch.cat([rows] * self.size)
        return self.exchange(copies, [len(rows)] * self.size, counts, *anchors)
