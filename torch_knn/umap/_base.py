"""What both estimators share: scikit-learn's protocol, the graph, and being stored."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from torch_knn import _C, _storage
from torch_knn._inputs import ArrayLike, choose_device, is_differentiated, is_present
from torch_knn._tracing import outside_graph
from torch_knn.umap import _stored_parameters
from torch_knn.umap._graph import TrainingGraph
from torch_knn.umap._options import Options, check_n_jobs, check_options, curve_of, draw_seed
from torch_knn.umap._progress import ProgressBars
from torch_knn.umap._targets import read_target
from torch_knn.umap._threads import threads_for
from torch_knn.umap.functional import FuzzyGraph
from torch_knn.umap.sparse import to_scipy

# Of files and pickles alike. docs/methods/umap.md describes each, and tests/data has a file of it.
FORMAT = 3

Self = TypeVar("Self", bound="Estimator")
Report = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Earlier:
    """What an update goes on from."""

    positions: Tensor
    new_share: float


@dataclass(frozen=True)
class FitRequest:
    device: torch.device
    seed: int
    a: float
    b: float
    target: Tensor | None
    report: Report
    earlier: Earlier | None


@dataclass
class RowGraph:
    """Becomes a SciPy matrix on demand, since that takes longer than a fit on a GPU."""

    edges: FuzzyGraph
    n: int

    @cached_property
    def matrix(self) -> sparse.csr_matrix:
        return to_scipy(self.edges, self.n)


class Estimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Options, BaseEstimator):  # type: ignore[misc]
    # scikit-learn would take this argument for data to be routed.
    __metadata_request__fit: ClassVar = {"ensure_all_finite": UNUSED}
    __metadata_request__transform: ClassVar = {"ensure_all_finite": UNUSED}

    _KIND: ClassVar[str]
    _FIT_ATTRIBUTES: ClassVar[tuple[str, ...]] = (
        "embedding_",
        "n_features_in_",
        "feature_names_in_",
        "_graph",
        "_device",
    )

    embedding_: ArrayLike

    @abstractmethod
    def _read(self, data: ArrayLike, device: torch.device, is_fit: bool) -> ArrayLike:
        """The checked input. This ends with `_check_features`."""

    @abstractmethod
    def _embed(self, data: ArrayLike, request: FitRequest) -> tuple[Tensor, TrainingGraph]:
        """Fits, and returns the embedding, by row, and the graph."""

    @abstractmethod
    def _place(self, data: ArrayLike) -> "Tensor | sparse.csr_matrix": ...

    @abstractmethod
    def _model_state(self, for_file: bool) -> dict[str, Any]:
        """What `_embed` kept, with tensors as `for_storage` gives them."""

    @abstractmethod
    def _restore_model(self, state: dict[str, Any]) -> None: ...

    @outside_graph
    def fit(
        self: Self, X: ArrayLike, y: ArrayLike = None, ensure_all_finite: object = True
    ) -> Self:
        """Fits the model to the rows of `X`.

        Ctrl-C stops a fit. If a fit fails or is stopped, the earlier fit stays in place.

        Args:
            X: The training rows, `[n, d]`, as a tensor, an array, a DataFrame, a list or a sparse
                matrix. They must be finite. For a :class:`~torch_knn.UMAP` with
                `metric="precomputed"`, it is their matrix of distances, `[n, n]`.
            y: Optional targets that guide the layout, one for each row. By default they are class
                labels, where -1 means unlabelled. `target_metric` selects other kinds. In a
                scikit-learn `Pipeline`, the pipeline's `y` reaches this argument too.
            ensure_all_finite: Accepted for compatibility with umap-learn, and has no effect.
                Infinite precomputed distances are always allowed, and NaN never is.

        Returns:
            The estimator itself.

        Raises:
            ValueError: If a parameter is invalid or unsupported, or a row is not finite.
        """
        self._fit(X, y)
        return self

    @contextmanager
    def _refitting(self) -> Iterator[None]:
        check_options(self)
        before = dict(vars(self))
        try:
            with threads_for(self.n_jobs), torch.inference_mode(False), torch.no_grad():
                yield
        except BaseException:
            self.__dict__ = before
            raise

    def _fit(self, X: ArrayLike, y: ArrayLike) -> tuple[TrainingGraph, int]:
        if isinstance(X, Tensor) and torch.func.debug_unwrap(X) is not X:
            raise ValueError(
                "An estimator cannot be fitted under torch.func. Use torch.autograd, or umap.embed."
            )
        with self._refitting():
            device = self._device = choose_device(self.device, X)
            data = self._read(X.detach() if isinstance(X, Tensor) else X, device, is_fit=True)
            return self._fit_rows(data, read_target(y, self, data.shape[0], device), X)

    def _fit_rows(
        self,
        data: ArrayLike,
        target: Tensor | None,
        given: ArrayLike,
        earlier: Earlier | None = None,
    ) -> tuple[TrainingGraph, int]:
        """Results are of the kind of `given`. Returns the graph and the seed."""
        settings = self._device, draw_seed(self.random_state), *curve_of(self), target
        with (
            closing(ProgressBars(self.tqdm_kwds)) as bars,
            torch.autocast(self._device.type, enabled=False),
        ):
            request = FitRequest(*settings, bars.show if self.verbose else lambda *_: None, earlier)
            if self.verbose:
                embedding, graph = _C.call_observed(bars.show, lambda: self._embed(data, request))
            else:
                embedding, graph = self._embed(data, request)
        self._graph = RowGraph(graph.among_rows(), len(embedding))
        self.embedding_ = like(given, embedding.clone())
        return graph, request.seed

    def fit_transform(
        self, X: ArrayLike, y: ArrayLike = None, ensure_all_finite: object = True
    ) -> ArrayLike:
        """Fits the model to the rows of `X`, and returns their embedding.

        Args:
            X: The training rows, as in :meth:`fit`.
            y: Optional targets that guide the layout, as in :meth:`fit`.
            ensure_all_finite: Accepted for compatibility with umap-learn, and has no effect.

        Returns:
            A copy of `embedding_`, `[n, n_components]`. It is a tensor if `X` is one, and otherwise
            a NumPy array.
        """
        return copied(self.fit(X, y).embedding_)

    @outside_graph
    def transform(self, X: ArrayLike, ensure_all_finite: object = True) -> ArrayLike:
        """Places new rows in the fitted embedding.

        It runs on the device of the fit, and a row's result does not depend on the other rows.
        Gradients reach `X` if it is a tensor.

        :class:`~torch_knn.ParametricUMAP` applies its encoder. :class:`~torch_knn.UMAP` places a
        row among its nearest training rows, and draws no random numbers. A training row gets its
        fitted position, and a small change of a row makes a small move. The one exception is that a
        row very near a training row may land slightly beside it, if the fit's neighbours were
        approximate or given, or if you have stretched `embedding_`.

        Args:
            X: The new rows, `[n, d]`, in any form that :meth:`fit` takes. With
                `metric="precomputed"`, it holds their distances to the m training rows, `[n, m]`.
            ensure_all_finite: Accepted for compatibility with umap-learn, and has no effect.

        Returns:
            The positions, `[n, n_components]`. They are a tensor on the device of `X` if that is a
            tensor, and otherwise a NumPy array. With `transform_mode="graph"`, the result is
            instead a CSR matrix `[n, m]` of the weights of the edges from the new rows to the
            training rows.
        """
        with self._applying(X):
            placed = self._place(self._read(X, self._device, is_fit=False))
            return like(X, placed) if isinstance(placed, Tensor) else placed

    @contextmanager
    def _applying(self, given: ArrayLike) -> Iterator[None]:
        check_is_fitted(self)
        check_n_jobs(self.n_jobs)
        with (
            threads_for(self.n_jobs),
            torch.set_grad_enabled(is_differentiated(given)),
            torch.autocast(self._device.type, enabled=False),
        ):
            yield

    @property
    def graph_(self) -> sparse.csr_matrix:
        """The fuzzy graph of the training rows, as a symmetric SciPy CSR matrix `[n, n]`.

        A duplicate of an earlier row has a single edge, to that row.
        """
        check_is_fitted(self)
        return self._graph.matrix

    def _check_features(self, data: ArrayLike, is_fit: bool) -> None:
        validate_data(self, data, reset=is_fit, skip_check_array=True)

    @property
    def _n_features_out(self) -> int:
        return int(self.embedding_.shape[0 if self.transform_mode == "graph" else 1])

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "embedding_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def save(self, path: _storage.FilePath) -> None:
        """Writes the parameters and the fit to a safetensors file, which :meth:`load` reads.

        The file of a :class:`~torch_knn.UMAP` includes the training rows. A file holds no code, so
        it leaves out `callback` and the `file` in `tqdm_kwds`. A metric that is a function, or an
        encoder of your own, must be given to :meth:`load` again. A pickle keeps the callback, the
        metric and the encoder.

        Args:
            path: Where to write the file. An existing file is replaced only once the new one is
                complete.
        """
        check_is_fitted(self)
        state = {
            "parameters": _stored_parameters.to_plain(self._parameters(for_file=True)),
            "fit": self._fit_state(for_file=True),
            "output": getattr(self, "_sklearn_output_config", {}),
        }
        _storage.write(path, self._KIND, FORMAT, state)

    @classmethod
    def _load(
        cls: type[Self], path: _storage.FilePath, device: str | torch.device | None, **given: object
    ) -> Self:
        state = _storage.read(path, cls._KIND, FORMAT)
        model = cls(**_stored_parameters.from_plain(state["parameters"]))
        model.set_params(**given)
        if device is not None:
            model.device = device
        model._restore_fit(state["fit"], device)
        if state["output"]:
            model.set_output(**state["output"])
        return model

    def __getstate__(self) -> dict[str, Any]:
        fit = self._fit_state(for_file=False) if self.__sklearn_is_fitted__() else None
        # Such as the choice of `set_output`, and what users and subclasses have added.
        known = {field.name for field in fields(self)} | set(self._FIT_ATTRIBUTES)
        others = {name: value for name, value in vars(self).items() if name not in known}
        parameters = self._parameters(for_file=False)
        return {"format": FORMAT, "parameters": parameters, "fit": fit, "others": others}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _storage.check_format(state.get("format"), FORMAT, f"This pickled {self._KIND}")
        self.__dict__.update(state["parameters"] | state["others"])
        if state["fit"] is not None:
            self._restore_fit(state["fit"], None)

    def _parameters(self, for_file: bool) -> dict[str, Any]:
        parameters = {
            f.name: _stored_parameters.on_cpu(getattr(self, f.name)) for f in fields(self)
        }
        if isinstance(self.tqdm_kwds, dict):
            parameters["tqdm_kwds"] = {k: v for k, v in self.tqdm_kwds.items() if k != "file"}
        return parameters

    def _fit_state(self, for_file: bool) -> dict[str, Any]:
        edge_index, weights = self._graph.edges
        is_live = weights > 0
        names = getattr(self, "feature_names_in_", None)
        is_tensor = isinstance(self.embedding_, Tensor)
        return {
            "device": str(self._device),
            "embedding": for_storage(self.embedding_, for_file) if is_tensor else self.embedding_,
            "embedding_is_on_gpu": is_tensor and self.embedding_.is_cuda,
            "edge_index": for_storage(edge_index.int()[:, is_live], for_file),
            "weights": for_storage(weights[is_live], for_file),
            "n_features": self.n_features_in_,
            "feature_names": None if names is None else list(names),
            "model": self._model_state(for_file),
        }

    def _restore_fit(self, state: dict[str, Any], device: str | torch.device | None) -> None:
        if device is None:
            device = state["device"] if is_present(torch.device(state["device"])) else "cpu"
        self._device = choose_device(device, None)
        embedding = state["embedding"]
        self.embedding_ = embedding.to(self._device) if state["embedding_is_on_gpu"] else embedding
        edge_index, weights = state["edge_index"], state["weights"]
        is_outside = (edge_index < 0) | (edge_index >= len(embedding))
        if embedding.ndim != 2 or edge_index.shape != (2, *weights.shape) or is_outside.any():
            raise ValueError("the stored model is damaged: its graph does not fit its embedding")
        self._graph = RowGraph(FuzzyGraph(edge_index, weights), len(embedding))
        self.n_features_in_: int = state["n_features"]
        if state["feature_names"] is not None:
            self.feature_names_in_ = np.array(state["feature_names"], dtype=object)
        with torch.inference_mode(False), torch.no_grad():
            self._restore_model(_stored_parameters.as_ordinary(state["model"]))


def for_storage(tensor: Tensor, for_file: bool) -> Tensor:
    """A pickle must open without a GPU. A file is written piece by piece from any device."""
    return tensor if for_file else tensor.cpu()


def copied(result: ArrayLike) -> ArrayLike:
    return result.clone() if isinstance(result, Tensor) else result.copy()


def like(given: ArrayLike, result: Tensor) -> ArrayLike:
    return result.to(given.device) if isinstance(given, Tensor) else result.cpu().numpy()
