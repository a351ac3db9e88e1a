"""Trains an encoder on sampled edges."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_knn._sparse_rows import take_rows
from torch_knn.umap._base import FitRequest
from torch_knn.umap._encoder import encode
from torch_knn.umap.functional import FuzzyGraph, edge_loss, sample_edges

Callback = Callable[[int, float], object]

_BASE_RATE = 3e-3
_WARM_UP_SHARE = 0.05
# As in the layout. The push of a near negative has no useful bound, and would drown the others.
_MAX_FORCE = 4.0
# Beyond this range from the origin, rows are pulled back by this force for each unit.
_FREE_RANGE = 20.0
_TETHER = 0.01
_MOST_CHECK_EDGES = 8192
_LEAST_CHECK_EDGES = 1024


@dataclass(frozen=True)
class Training:
    encoder: nn.Module
    rows: Tensor
    graph: FuzzyGraph
    request: FitRequest
    epochs: int
    batch_size: int
    learning_rate: float
    negative_sample_rate: int
    repulsion_strength: float
    patience: int | None
    callback: Callback | None

    def run(self) -> list[float]:
        """Returns each epoch's loss, and leaves the encoder with the weights of the least.

        That loss is of one fixed sample of edges and negatives, so epochs compare without noise.
        Random numbers come from PyTorch's generator, as the encoder's own do.
        """
        steps = math.ceil(len(self.rows) / self.batch_size)
        optimizer = torch.optim.Adam(
            [parameter for parameter in self.encoder.parameters() if parameter.requires_grad],
            betas=(0.9, 0.99),
            fused=True,
        )
        check_size = min(max(len(self.rows), _LEAST_CHECK_EDGES), _MOST_CHECK_EDGES)
        check_edges = sample_edges(*self.graph, check_size)
        history: list[float] = []
        best_loss, best_epoch, best_weights = math.inf, 0, None
        for epoch in range(self.epochs):
            self._start_training()
            batches = sample_edges(*self.graph, steps * self.batch_size).split(self.batch_size, 1)
            for step, edges in enumerate(batches, epoch * steps):
                optimizer.param_groups[0]["lr"] = self._rate((step + 0.5) / (self.epochs * steps))
                # Handing each short backward pass to another thread takes longer than the pass.
                with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                    self._backward(self._encode(edges))
                optimizer.step()
                optimizer.zero_grad()

            self.encoder.eval()
            ends = torch.cat(
                [self._encode(part) for part in check_edges.split(self.batch_size, 1)], 1
            )
            loss = float(self._loss(ends, self.request.seed))
            history.append(loss)
            self.request.report("training", epoch + 1, self.epochs)
            if not math.isfinite(loss):
                fault = f"the loss is {loss} after epoch {epoch}; a lower learning_rate may help"
                if best_weights is None:
                    raise FloatingPointError(fault)
                warnings.warn(f"Training stops early: {fault}", stacklevel=2)
                break
            if loss < best_loss:
                best_loss, best_epoch = loss, epoch
                best_weights = copy.deepcopy(self.encoder.state_dict())
            if self.callback is not None and self.callback(epoch, loss):
                break
            if self.patience is not None and epoch - best_epoch >= self.patience:
                break
        if best_weights is not None:
            self.encoder.load_state_dict(best_weights)
        return history

    def _start_training(self) -> None:
        """Frozen layers stay in evaluation mode, so that their statistics are frozen too."""
        self.encoder.train()
        for module in self.encoder.modules():
            trains = [parameter.requires_grad for parameter in module.parameters()]
            if trains and not any(trains):
                module.eval()

    def _rate(self, share: float) -> float:
        """Up in a line, and down along a cosine, over the share of training that is done."""
        shape = min(1, share / _WARM_UP_SHARE) * (1 + math.cos(math.pi * share)) / 2
        return _BASE_RATE * self.learning_rate * shape

    def _encode(self, edges: Tensor) -> Tensor:
        """Both ends' positions, `[2, edges, c]`."""
        return encode(self.encoder, take_rows(self.rows, edges.reshape(-1))).reshape(
            *edges.shape, -1
        )

    def _backward(self, ends: Tensor) -> None:
        positions = ends.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(self._loss(positions), positions)
        bound = _MAX_FORCE / ends.shape[1]
        # Islands push one another ever more weakly, but Adam would follow that push for ever.
        half_similarity_distance = self.request.a ** (-0.5 / self.request.b)
        excess = nn.functional.softshrink(ends.detach(), _FREE_RANGE * half_similarity_distance)
        ends.backward(gradient.add(excess, alpha=_TETHER / ends.shape[1]).clamp(-bound, bound))

    def _loss(self, ends: Tensor, seed: int | None = None) -> Tensor:
        head, tail = ends.unbind()
        a, b = self.request.a, self.request.b
        return edge_loss(head, tail, a, b, self.negative_sample_rate, self.repulsion_strength, seed)
