"""The parametric UMAP estimator."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from torch_knn._inputs import ArrayLike, check_dense_size, is_sparse, read_rows, read_sparse_rows
from torch_knn._sparse_rows import is_nearly_dense, take_rows
from torch_knn._storage import FilePath
from torch_knn.umap._base import Estimator, FitRequest, Self, for_storage
from torch_knn.umap._edits import edited_positions
from torch_knn.umap._encoder import (
    Standardize,
    copy_of,
    default_encoder,
    default_widths,
    dense_sample,
    encode_evenly,
    input_dtype,
    is_default,
    moved,
)
from torch_knn.umap._graph import TrainingGraph, build_graph, warn_of_strays
from torch_knn.umap._metric import name_of, rows_for, takes_sparse_rows
from torch_knn.umap._options import check_count, refuse_changes
from torch_knn.umap._stored_parameters import on_cpu
from torch_knn.umap._training import Callback, Training

_DEFAULT_EPOCHS = 100
_DEFAULT_STEPS_PER_EPOCH = 16
_DEFAULT_BATCH_RANGE = 128, 8192
_MOST_BATCH_SIZE = 2**22
_DENSE_VALUES = 2**26
_DENSE_COPIES = 16


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """An encoder draws from the global generators, for its weights and its dropout."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


# A dataclass of its own puts this parameter first.
@dataclass(eq=False, repr=False)
class _EncoderOption:
    encoder: nn.Module | None = None


@dataclass(eq=False, repr=False)
class ParametricUMAP(Estimator, _EncoderOption):
    """UMAP as a trained neural network (Sainburg, McInnes and Gentner, 2021).

    A fit builds UMAP's graph of all rows, and trains an encoder on edges sampled from it, with Adam
    under a cosine schedule. The encoder alone then places every row, even one without neighbours.
    It gets sparse rows as dense batches. A seed repeats the fit as far as the encoder's own
    operators repeat, which on the CPU needs the same number of threads.

    Parameters that are not listed here are as in :class:`~torch_knn.UMAP`. The exceptions are
    `init`, `output_metric`, `transform_mode`, `densmap` and `output_dens`, which must keep their
    defaults, and `metric`, which cannot be `"precomputed"`. This class has no `inverse_transform`
    or `update`, and its models cannot be combined.

    Args:
        encoder: A module that maps a batch of floating-point rows to `[rows, n_components]`. A copy
            of it is trained, in which frozen layers stay in evaluation mode. With your own encoder,
            `X` may have more than two dimensions, as images do.

            The default is an MLP with three hidden layers of 256 units. Its input is centred and
            divided by one scale. Far clusters and outliers are moved closer first, so that they do
            not set that scale. It ignores what the metric ignores, such as the length of a row
            under `"cosine"`.
        n_epochs: The number of epochs, by default 100. An epoch draws about as many edges as there
            are rows.
        learning_rate: A factor on Adam's peak learning rate, which is 0.003.
        batch_size: The number of edges in each step. By default it is a sixteenth of the number of
            rows, but at least 128 and at most 8,192.
        patience: Training stops after this many epochs without a lower loss. By default all epochs
            run.
        callback: A function that is called as `callback(epoch, loss)` after each epoch, with epochs
            counted from 0. If it returns a true value, training stops.

    Attributes:
        embedding_: The positions of the training rows, `[n, n_components]`. You may shift, rotate
            or scale them. :meth:`transform` and :meth:`to_module` then add a linear layer after
            `encoder_`, which itself stays as it was trained. After any other change, they raise an
            error.
        encoder_: The trained encoder, in evaluation mode, with the weights of the epoch that had
            the lowest loss. It is a plain module, which can be scripted or exported.
        loss_history_: A list of each epoch's loss, measured on one fixed sample of edges.
        n_features_in_: The number of values in a training row.
        feature_names_in_: The names of the columns. It exists only if `X` had names for them, as a
            DataFrame does.
    """

    batch_size: int | None = None
    patience: int | None = None
    callback: Callback | None = None

    _KIND = "ParametricUMAP"
    _FIT_ATTRIBUTES = (
        *Estimator._FIT_ATTRIBUTES,
        "encoder_",
        "loss_history_",
        "_positions",
        "_row_shape",
        "_widths",
    )

    def to_module(self) -> nn.Module:
        """Returns :meth:`transform` as a `torch.nn.Module`.

        Returns:
            A copy of `encoder_`. If you have shifted, rotated or scaled `embedding_`, it ends in
            one more linear layer that applies the same change.
        """
        check_is_fitted(self)
        return copy_of(self._current_encoder())

    @classmethod
    def load(
        cls: type[Self],
        path: FilePath,
        device: str | torch.device | None = None,
        encoder: nn.Module | None = None,
    ) -> Self:
        """Reads a model that :meth:`save` wrote, without running any code from the file.

        Args:
            path: The file to read.
            device: The device to put the model on. By default it is the device of the fit, or the
                CPU if that device is absent.
            encoder: If the model had an encoder of your own, a module of the same architecture. A
                file holds only the weights, which are loaded into a copy of this module.

        Returns:
            The fitted model.

        Raises:
            ValueError: If the file is cut short, altered or of a newer format, or if the model
                needs `encoder` and none is given.
        """
        return cls._load(path, device, encoder=encoder)

    def _check_training_options(self) -> None:
        if not (isinstance(self.init, str) and self.init == "auto"):
            refuse_changes(self, "init")
        refuse_changes(self, "output_metric", "transform_mode", "densmap", "output_dens")
        if self.metric == "precomputed":
            raise ValueError(
                "metric='precomputed' leaves an encoder no features; give precomputed_knn instead"
            )
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size, 1, _MOST_BATCH_SIZE)
        if self.patience is not None:
            check_count("patience", self.patience, 1)
        if self.callback is not None and not callable(self.callback):
            raise ValueError(f"callback must be callable, got {self.callback!r}")
        if self.encoder is not None and not isinstance(self.encoder, nn.Module):
            raise ValueError(
                f"encoder must be a torch.nn.Module, got {type(self.encoder).__name__}"
            )
        if self.encoder is not None and not any(p.requires_grad for p in self.encoder.parameters()):
            raise ValueError("encoder must have a parameter to train, got none")

    def _read(self, data: ArrayLike, device: torch.device, is_fit: bool) -> Tensor:
        if is_fit:
            self._check_training_options()
        takes_any_shape = self.encoder is not None if is_fit else self._widths is None
        shape = None
        if takes_any_shape and isinstance(data, Tensor | np.ndarray) and data.ndim > 2:
            shape = tuple(data.shape[1:])
            data = data.reshape(len(data), int(np.prod(shape)))
        dtype = None if is_fit else torch.promote_types(input_dtype(self.encoder_), torch.float32)
        if is_sparse(data) and (not is_fit or takes_sparse_rows(name_of(self.metric))):
            rows = read_sparse_rows(data, device, dtype)
            rows = rows.to_dense() if is_nearly_dense(rows) else rows
        else:
            rows = read_rows(data, device, dtype=dtype)
        self._check_features(data, is_fit)
        if is_fit:
            self._row_shape = shape or (rows.shape[1],)
        elif shape not in (None, self._row_shape):
            raise ValueError(f"X must have rows of shape {self._row_shape}, as in fit, got {shape}")
        if rows.is_sparse and len(self._row_shape) == 1:
            return rows
        return rows.to_dense().view(-1, *self._row_shape)

    def _default_encoder(self, rows: Tensor, graph: TrainingGraph) -> nn.Module:
        self._widths: list[int] | None = default_widths(rows.shape[1], int(self.n_components))
        encoder = default_encoder(self._widths).to(rows.device)
        farthest = graph.neighbors.indices[:, -1:]
        if rows.is_sparse:
            rows, farthest = dense_sample(rows, farthest)
        cast(Standardize, encoder[0]).adapt(rows, farthest, graph.metric.name)
        return encoder.eval()

    def _copied_encoder(self, given: nn.Module, rows: Tensor) -> nn.Module:
        self._widths = None
        encoder = copy_of(given).to(rows.device).eval()
        # This also completes lazy modules.
        shape = encode_evenly(encoder, take_rows(rows, torch.arange(1, device=rows.device))).shape[
            1:
        ]
        if shape != (self.n_components,):
            raise ValueError(
                f"encoder must give n_components = {self.n_components} values a row, got shape "
                f"{list(shape)}"
            )
        return encoder

    def _precise_enough(self, data: Tensor, graph: TrainingGraph) -> Tensor:
        if self.encoder is not None and input_dtype(self.encoder_) == torch.float64:
            return data
        if graph.data.dtype != torch.float64 or data.is_sparse:
            return data.float()
        if self.encoder is not None:
            warnings.warn(
                "X lies so far from 0 that float32 blurs its rows, and the encoder takes no more; "
                "centre X first, or make the encoder float64",
                stacklevel=2,
            )
        return data

    def _embed(self, data: Tensor, request: FitRequest) -> tuple[Tensor, TrainingGraph]:
        least, most = _DEFAULT_BATCH_RANGE
        if data.is_sparse:
            # A step makes both ends of its edges dense, and the first layer is as wide.
            most = max(least, min(most, _DENSE_VALUES // (2 * data.shape[1])))
            shape = _DENSE_COPIES * int(self.batch_size or most), data.shape[1]
            check_dense_size(shape, torch.float32, request.device, "A batch of X")
        with _seeded(request.seed, request.device):
            if self.encoder is not None:
                trained = self.encoder_ = self._copied_encoder(self.encoder, data)
            searched = rows_for(data if data.is_sparse else data.flatten(1), name_of(self.metric))
            graph = build_graph(searched, request.target, self, request.device)
            warn_of_strays(
                graph, graph.strays(), "so the encoder learns nothing of where they belong"
            )
            data = self._precise_enough(data, graph)
            rows = data if len(graph.rows) == len(data) else take_rows(data, graph.rows)
            if self.encoder is None:
                trained = self.encoder_ = self._default_encoder(rows, graph)
            if self.encoder is None and not rows.is_sparse:
                # Its first layer is fixed, so once is enough.
                first, *rest = self.encoder_.children()
                trained, rows = nn.Sequential(*rest), first(rows)
            batch_size = min(
                max(math.ceil(len(graph.rows) / _DEFAULT_STEPS_PER_EPOCH), least), most
            )
            training = Training(
                trained,
                rows,
                graph.edges,
                request,
                _DEFAULT_EPOCHS if self.n_epochs is None else int(self.n_epochs),
                int(self.batch_size or batch_size),
                float(self.learning_rate),
                int(self.negative_sample_rate),
                float(self.repulsion_strength),
                self.patience,
                self.callback,
            )
            self.loss_history_ = training.run() if graph.edges.weights.any() else []
        self._positions = encode_evenly(self.encoder_, data)
        return self._positions, graph

    def _current_encoder(self) -> nn.Module:
        edited = edited_positions(self.embedding_, self._positions)
        return self.encoder_ if edited is None else moved(self.encoder_, self._positions, edited)

    def _place(self, data: Tensor) -> Tensor:
        return encode_evenly(self._current_encoder(), data)

    def _parameters(self, for_file: bool) -> dict[str, Any]:
        parameters = super()._parameters(for_file)
        if for_file:
            return parameters | {"encoder": None, "callback": None}
        return parameters | {"encoder": _on_cpu(self.encoder)}

    def _model_state(self, for_file: bool) -> dict[str, Any]:
        widths = self._widths if is_default(self.encoder_, self._widths) else None
        is_whole = widths is None and not for_file
        weights = {name: on_cpu(value) for name, value in self.encoder_.state_dict().items()}
        return {
            "row_shape": self._row_shape,
            "loss_history": self.loss_history_,
            "positions": for_storage(self._positions, for_file),
            "widths": widths,
            "encoder": _on_cpu(self.encoder_) if is_whole else None,
            "weights": None if is_whole else weights,
        }

    def _restore_model(self, state: dict[str, Any]) -> None:
        self._row_shape, self.loss_history_ = state["row_shape"], state["loss_history"]
        # Format 1 did not keep them apart from `embedding_`.
        positions = torch.as_tensor(state.get("positions", self.embedding_))
        self._positions = positions.to(self._device, torch.float32, copy=True)
        self._widths, encoder = state["widths"], state["encoder"]
        if self._widths is not None:
            # No weights are drawn, so the global generator stays as it is.
            with torch.device("meta"):
                encoder = default_encoder(self._widths)
        elif encoder is None:
            if self.encoder is None:
                raise ValueError("the model had an encoder of your own: give load one as `encoder`")
            encoder = copy_of(self.encoder)
        if state["weights"] is not None:
            encoder.load_state_dict(state["weights"], assign=self._widths is not None)
        self.encoder_ = encoder.to(self._device).eval()


def _on_cpu(module: Any) -> Any:  # noqa: ANN401
    return copy_of(module).cpu() if isinstance(module, nn.Module) else module
