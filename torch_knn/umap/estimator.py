"""The UMAP estimator."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torch_knn._inputs import (
    ArrayLike,
    is_differentiated,
    is_sparse,
    read_distances,
    read_rows,
    read_sparse_rows,
)
from torch_knn._sparse_rows import take_rows
from torch_knn._storage import FilePath
from torch_knn._tracing import outside_graph
from torch_knn.neighbors import gather_neighbors
from torch_knn.umap._base import (
    Earlier,
    Estimator,
    FitRequest,
    RowGraph,
    Self,
    copied,
    for_storage,
    like,
)
from torch_knn.umap._combination import lay_out_both, with_copies_linked
from torch_knn.umap._edits import edited_positions
from torch_knn.umap._fitted import FittedMap, module_from
from torch_knn.umap._gradient import is_learned, obstacle_in, with_gradient, without_gradient
from torch_knn.umap._graph import TrainingGraph, build_graph, plain_graph, warn_of_strays
from torch_knn.umap._layout import lay_out, radii_in
from torch_knn.umap._metric import CALLABLE, Metric, name_of, rows_for, takes_sparse_rows
from torch_knn.umap._options import OUTPUT_METRICS, Options, draw_seed, reach_of
from torch_knn.umap._sphere import as_points, as_positions, wrapped
from torch_knn.umap._start import read_start, start_positions
from torch_knn.umap.functional import FuzzyGraph, local_radii
from torch_knn.umap.placement import UMAPTransform


class UMAP(Estimator):
    """Uniform Manifold Approximation and Projection (McInnes, Healy and Melville, 2018).

    UMAP builds a graph of each row's nearest neighbours, and lays it out in a few dimensions. This
    class is a scikit-learn transformer. It has the parameters of umap-learn 0.5 and 0.6, the
    defaults of 0.5, and `device`. It follows umap-learn's forces but not its steps, so the
    coordinates differ.

    It takes tensors, arrays, DataFrames, lists and sparse matrices. Tensors give tensors, and all
    other input gives NumPy arrays. Neighbours are searched in float32, or in float64 if float32
    would blur the differences between rows, as it does for timestamps. Integers that even float64
    cannot tell apart are refused.

    A row may end up without any neighbour, such as an outlier beyond `disconnection_distance` or a
    zero row under `"cosine"`. :meth:`fit` and :meth:`transform` warn of such rows, and place them
    outside the layout and away from one another, where umap-learn gives them NaN.

    Two models that were fitted on the same rows can be combined. `a * b`, `a + b` and `a - b` lay
    out the intersection, the union and the difference of their graphs. The result is a new model
    that has `embedding_` and :attr:`graph_`, but cannot place new rows.

    Args:
        n_neighbors: The size of each row's neighbourhood, which counts the row itself and is at
            least 2. Small values bring out local detail, and large values the overall shape. It is
            capped, with a warning, at the number of distinct rows.
        n_components: The number of dimensions of the embedding.
        metric: The distance between rows. It is any metric of :func:`~torch_knn.knn` except
            `"inner_product"`, or `"dice"`, `"hellinger"`, `"braycurtis"`, `"canberra"`,
            `"haversine"`, `"seuclidean"` or `"mahalanobis"`. With `"precomputed"`, `X` holds
            distances. It may also be a function, either from two tensors `[n, d]` and `[m, d]` to
            their distances `[n, m]`, or from two NumPy rows to one distance.
        metric_kwds: The settings of the metric. They are `p` for `"minkowski"`, `V` or `sigma` for
            `"seuclidean"`, and `VI`, `vinv` or `V` for `"mahalanobis"`. A function gets them as
            keyword arguments.
        output_metric: The space of the embedding.

            - `"euclidean"` is flat space.
            - `"haversine"` is a sphere, and needs `n_components=2`. A position is a point's angle
              from the pole and its angle around the pole.
            - `"hyperboloid"` is hyperbolic space. A position is a point on a hyperboloid without
              its height, which is `sqrt(1 + norm(position) ** 2)`.
        n_epochs: The number of epochs of the layout, as one integer. By default it is 500 for up to
            10,000 rows and 200 for more, and densMAP takes 200 more.
        learning_rate: The initial step size of the layout.
        init: Where the layout starts, which is `"spectral"`, `"pca"`, `"random"` or an array
            `[n, n_components]`. `"auto"`, `"tswspectral"` and `"recursive"` also give the spectral
            start. An array that spans less than 1 or more than 100 units is scaled to span 10, and
            one that lies along a line gets a little noise.
        min_dist: How closely neighbours may pack in the embedding, from 0 to `spread`. Small values
            give tight clusters.
        spread: The scale of the embedding, over which the similarity of two points falls off.
        n_jobs: The number of PyTorch's CPU threads during a call. -1 or `None` leaves their number
            as it is, and -2 uses one fewer. A forked process, such as a `DataLoader` worker, always
            uses one.
        set_op_mix_ratio: How the two directions of an edge are joined. 1 takes their fuzzy union, 0
            takes their fuzzy intersection, and a value between blends the two.
        local_connectivity: How many of its nearest neighbours each row is connected to with full
            weight.
        repulsion_strength: The weight of the repulsion between points, relative to the attraction
            along edges.
        negative_sample_rate: The number of random points that repel a point each time that one of
            its edges attracts it.
        a: The first parameter of the similarity `1 / (1 + a * distance ** (2 * b))` between
            embedded points. By default `a` and `b` are fitted to `min_dist` and `spread`.
        b: The second parameter of that similarity. Give both `a` and `b`, or neither.
        random_state: An integer, a NumPy generator, or `None` to draw a seed from PyTorch's
            generator. One seed gives one result on one device, and costs no speed.
        target_n_neighbors: The size of the neighbourhoods in the graph of `y`, if `target_metric`
            is a metric. -1 uses `n_neighbors`.
        target_metric: What the `y` of :meth:`fit` holds.

            - With `"categorical"`, it holds classes, as numbers or text, and -1 means unlabelled.
              Only classes may be partly unlabelled.
            - With `"ordinal"`, it holds numbers, or ordered categories of pandas. An edge gets
              weaker the more its ends differ.
            - With a metric, such as `"l2"`, it holds one number or a row of numbers for each row.
              Their own graph of neighbours is intersected with that of `X`.
        target_metric_kwds: The settings of `target_metric`, like `metric_kwds`.
        target_weight: How much `y` counts in the graph, from 0 to 1.
        transform_mode: With `"embedding"`, :meth:`fit_transform` and :meth:`transform` return
            positions. With `"graph"`, they return the weights of the edges to the training rows, as
            a CSR matrix.
        force_approximation_algorithm: If true, neighbours are found by NN-descent, where the metric
            and the rows allow it. Otherwise the `"auto"` method of :func:`~torch_knn.knn_graph`
            chooses, which is exact for few rows and else reaches a recall of 0.98.
        verbose: If true, shows a progress bar for each stage of a fit.
        tqdm_kwds: Keyword arguments for the `tqdm` progress bars.
        unique: Has no effect, because duplicate rows are always merged and share one position. With
            precomputed distances, two rows at a distance of 0 are duplicates only if their other
            distances agree too.
        densmap: If true, uses densMAP (Narayan, Berger and Cho, 2021), so that a cluster that is
            wider in the data is wider in the layout too. Plain UMAP gives all clusters about the
            same density. It needs the `"euclidean"` output metric.
        dens_lambda: The strength of densMAP's force.
        dens_frac: The share of the epochs, at the end, in which densMAP's force acts.
        dens_var_shift: A number that densMAP adds to the variance of the layout's radii, so that
            its force stays finite where the radii are all alike.
        output_dens: If true, the fit measures each row's local radius in the data and in the
            layout. They are kept as :attr:`rad_orig_` and :attr:`rad_emb_`, and
            :meth:`fit_transform` returns them too. It needs the `"euclidean"` output metric.
        disconnection_distance: Edges of this length or more are dropped. By default it is the
            metric's greatest distance, which is 1 for `"jaccard"`, `"dice"`, `"hamming"` and
            `"hellinger"`, and 2 for `"cosine"` and `"correlation"`. Other metrics have no limit.
        precomputed_knn: The neighbours of the training rows, in place of a search. It is a pair
            `(indices, distances)` of arrays `[n, k]`, with or without each row itself, or the
            :class:`~torch_knn.Neighbors` of a search. :meth:`transform` still works, and searches
            by `metric`.
        device: Where the model is fitted, and where :meth:`transform` runs. By default it is the
            device of `X` if that is a tensor, and otherwise the GPU if there is one.

    Attributes:
        embedding_: The positions of the training rows, `[n, n_components]` in float32. You may
            centre, rotate, scale or move them, and :meth:`transform`, :meth:`to_module` and
            :meth:`save` follow the change.
        n_features_in_: The number of columns of the training rows.
        feature_names_in_: The names of those columns. It exists only if `X` had names for them, as
            a DataFrame does.

    Note:
        These parameters choose umap-learn's internals, and have no effect here. Changing one gives
        a warning: `low_memory`, `angular_rp_forest`, `transform_queue_size`, `transform_seed`,
        `nearest_neighbor_backend`, `compatibility_layout`, `optimizer`,
        `negative_sample_scale_adaptation_samples`, `init_rescale`, `recursive_coarsening_ratio`,
        `coarse_layout_weights`, `coarsen_on_layout_weights` and `recursive_init_kwds`.

        These parameters are not supported, and changing one makes :meth:`fit` raise `ValueError`:
        `output_metric_kwds`, `negative_selection_range`, `negative_sample_scale`,
        `exclude_graph_neighbors`, `init_scale_factor`, `umato`, `umato_n_hubs` and
        `umato_global_epochs`.
    """

    _KIND = "UMAP"
    _FIT_ATTRIBUTES = (*Estimator._FIT_ATTRIBUTES, "_map", "_radii", "_is_supervised")

    # None for a combination of models, which has no training rows.
    _map: FittedMap | None
    _radii: Tensor | None
    # None if the fit was stored before format 3.
    _is_supervised: bool | None

    @outside_graph
    def fit_transform(
        self, X: ArrayLike, y: ArrayLike = None, ensure_all_finite: object = True
    ) -> ArrayLike:
        """Fits the model to the rows of `X`, and returns their embedding.

        If `X` is a tensor that needs a gradient, the result has the same values as without. It
        passes back the gradient of :func:`torch_knn.umap.equilibrium`, anchored at those values.
        For a tensor `X`, gradients also reach the tensors in `metric_kwds`, and those that a metric
        function uses. Duplicate rows share one point, and the first of them gets its whole
        gradient.

        The backward pass raises an error after densMAP, a curved layout, a metric of sets or
        categories, or a metric that is a function of NumPy rows. A fit cannot run under
        `torch.func`, and `torch.compile` runs it outside its graph.

        Args:
            X: The training rows, as in :meth:`fit`.
            y: Optional targets that guide the layout, as in :meth:`fit`.
            ensure_all_finite: Accepted for compatibility with umap-learn, and has no effect.

        Returns:
            A copy of `embedding_`, `[n, n_components]`. It is a tensor if `X` is one, and otherwise
            a NumPy array. With `output_dens=True`, the result is a tuple of that copy,
            :attr:`rad_orig_` and :attr:`rad_emb_`. With `transform_mode="graph"`, it is only a copy
            of :attr:`graph_`.
        """
        if self.transform_mode == "graph":
            return self.fit(X, y).graph_.copy()
        if isinstance(X, Tensor) and (
            is_differentiated(X) or callable(self.metric) or self.metric_kwds
        ):
            embedding = self._fit_differentiably(X, y)
        else:
            embedding = copied(self.fit(X, y).embedding_)
        return (embedding, self.rad_orig_, self.rad_emb_) if self.output_dens else embedding

    @outside_graph
    def inverse_transform(self, X: ArrayLike) -> ArrayLike:
        """Maps positions in the embedding back to rows like the training rows.

        Each result is a weighted mean of the 20 training rows that lie nearest to the position in
        the layout. Gradients reach `X` if it is a tensor.

        Args:
            X: The positions, `[n, n_components]`.

        Returns:
            The rows, `[n, d]`. They are a tensor if `X` is one, and otherwise a NumPy array.

        Raises:
            ValueError: If the model was fitted on sparse rows or on precomputed distances.
        """
        with self._applying(X):
            fitted = self._current_map()
            if fitted.metric.name == "precomputed" or fitted.module.rows.is_sparse:
                raise ValueError(
                    "inverse_transform needs a fit on dense rows, not on sparse or precomputed ones"
                )
            positions = read_rows(X, self._device)
            if positions.shape[1] != self.embedding_.shape[1]:
                raise ValueError(
                    f"X must have {self.embedding_.shape[1]} columns, as embedding_ has, got "
                    f"{positions.shape[1]}"
                )
            return like(X, fitted.rows_at(positions))

    @outside_graph
    def update(self, X: ArrayLike, ensure_all_finite: object = True) -> "UMAP":
        """Adds rows to the training rows, and continues the layout from where it is.

        The more rows are new, the more the old ones move. An update may undo a scaling that you
        have applied to `embedding_`.

        Args:
            X: The new rows, `[n, d]`. Their positions follow those of the old rows in `embedding_`.
            ensure_all_finite: Accepted for compatibility with umap-learn, and has no effect.

        Returns:
            The estimator itself.

        Raises:
            ValueError: If the fit had targets, precomputed distances or `precomputed_knn`, or if
                `metric` or `n_components` has changed since the fit.
        """
        fitted = self._current_map()
        if fitted.metric.name == "precomputed" or any(
            part is not None for part in self.precomputed_knn or ()
        ):
            raise ValueError(
                "update must search the rows, so it takes no precomputed distances or "
                "precomputed_knn"
            )
        if self._is_supervised:
            raise ValueError(
                "update would lose the targets of a supervised fit. Fit all rows again."
            )
        if self._is_supervised is None:
            warnings.warn(
                "This model was stored before it could say whether its fit had targets. If it had, "
                "update loses them: fit all rows again.",
                stacklevel=2,
            )
        if (
            name_of(self.metric) != fitted.metric.name
            or self.n_components != self.embedding_.shape[1]
        ):
            raise ValueError(
                "update needs the metric and n_components of the fit. Fit all rows again."
            )
        with self._refitting():
            new = self._read(X.detach() if isinstance(X, Tensor) else X, self._device, is_fit=False)
            old, dtype = (
                fitted.module.rows,
                torch.promote_types(fitted.module.rows.dtype, new.dtype),
            )
            rows = torch.cat([old.to(dtype), new.to(dtype)])
            points = torch.cat([fitted.module.embedding, fitted.points_of(new)[0]])
            earlier = Earlier(
                as_positions(points, fitted.module.output_metric), len(new) / len(rows)
            )
            self._fit_rows(
                rows.coalesce() if rows.is_sparse else rows, None, self.embedding_, earlier
            )
        return self

    def __mul__(self, other: "UMAP") -> "UMAP":
        """Lays out the intersection of two models' graphs, as `self * other`.

        Args:
            other: A model that was fitted on the same rows, for instance on other columns.

        Returns:
            A new model in which rows lie close if they are neighbours in both models. It has
            `embedding_` and :attr:`graph_`, but cannot place new rows.
        """
        return self._combined(other, "intersection")

    def __add__(self, other: "UMAP") -> "UMAP":
        """Lays out the union of two models' graphs, as `self + other`.

        Args:
            other: A model that was fitted on the same rows, for instance on other columns.

        Returns:
            A new model in which rows lie close if they are neighbours in either model. It has
            `embedding_` and :attr:`graph_`, but cannot place new rows.
        """
        return self._combined(other, "union")

    def __sub__(self, other: "UMAP") -> "UMAP":
        """Lays out the difference of two models' graphs, as `self - other`.

        An edge that `other` lacks is kept, whereas umap-learn 0.6 drops it.

        Args:
            other: A model that was fitted on the same rows, for instance on other columns.

        Returns:
            A new model in which rows lie close if they are neighbours in this model but not in
            `other`. It has `embedding_` and :attr:`graph_`, but cannot place new rows.
        """
        return self._combined(other, "difference")

    @property
    def rad_orig_(self) -> ArrayLike:
        """The logarithm of each training row's local radius in the data, `[n]`.

        It exists only after a fit with `output_dens=True`.
        """
        return self._radii_of(0)

    @property
    def rad_emb_(self) -> ArrayLike:
        """The logarithm of each training row's local radius in the embedding, `[n]`.

        It exists only after a fit with `output_dens=True`.
        """
        return self._radii_of(1)

    def to_module(self) -> UMAPTransform:
        """Returns :meth:`transform` as a `torch.nn.Module` that can be scripted and exported.

        Returns:
            A module that maps a tensor of rows `[n, d]` to positions `[n, n_components]`, and is
            differentiable in its input. It has its own copy of the training rows. A row that is not
            finite gets NaN.

        Raises:
            ValueError: If the model's metric is a function.
        """
        fitted = self._current_map()
        if fitted.metric.function is not None:
            raise ValueError("to_module needs a metric that has a name, got a function")
        return copy.deepcopy(fitted.module).eval()

    @classmethod
    def load(
        cls: type[Self],
        path: FilePath,
        device: str | torch.device | None = None,
        metric: Callable[..., Any] | None = None,
    ) -> Self:
        """Reads a model that :meth:`save` wrote, without running any code from the file.

        Args:
            path: The file to read.
            device: The device to put the model on. By default it is the device of the fit, or the
                CPU if that device is absent.
            metric: The model's metric, if that was a function. A file holds no code, so a function
                must be given again.

        Returns:
            The fitted model.

        Raises:
            ValueError: If the file is cut short, altered or of a newer format, or if the model
                needs `metric` and none is given.
        """
        return cls._load(path, device) if metric is None else cls._load(path, device, metric=metric)

    def _fit_differentiably(self, X: Tensor, y: ArrayLike) -> Tensor:
        graph, seed = self._fit(X, y)
        if not (is_differentiated(X) or is_learned(graph.metric, self)):
            return torch.clone(self.embedding_)
        records = torch.is_grad_enabled()
        with self._applying(X), torch.set_grad_enabled(records):
            data = self._read(X, self._device, is_fit=False)
            fitted = self.embedding_.to(self._device)
            return with_gradient(fitted, X, data, graph, self, seed).to(X.device)

    def _read(
        self, data: ArrayLike, device: torch.device, is_fit: bool
    ) -> "Tensor | sparse.csr_matrix":
        rows = None if is_fit else self._fitted_map().module.rows
        name = name_of(self.metric) if is_fit else self._fitted_map().metric.name
        if name == "precomputed":
            matrix = read_distances(data, device)
            if is_fit and matrix.shape[0] != matrix.shape[1]:
                raise ValueError(
                    f"X must be square with metric='precomputed', got shape {list(matrix.shape)}"
                )
            self._check_features(data, is_fit)
            return matrix
        dtype = None if rows is None else torch.promote_types(rows.dtype, torch.float32)
        if (is_sparse(data) and takes_sparse_rows(name)) if rows is None else rows.is_sparse:
            matrix = read_sparse_rows(data, device, dtype)
        else:
            matrix = read_rows(data, device, copy=is_fit, dtype=dtype)
        self._check_features(data, is_fit)
        return rows_for(matrix, name)

    def _embed(self, data: ArrayLike, request: FitRequest) -> tuple[Tensor, TrainingGraph]:
        n, space = data.shape[0], OUTPUT_METRICS[self.output_metric]
        earlier = request.earlier
        init = read_start(self, n, request.device) if earlier is None else earlier.positions
        graph = build_graph(data, request.target, self, request.device)
        is_stray, is_outside = graph.strays(), graph.vertices < 0
        # Asked now, so that the host need not wait for the layout.
        has_strays = bool(is_stray.any())
        has_outsiders = len(graph.rows) < n and bool(is_outside.any())
        if isinstance(init, Tensor) and space != "euclidean":
            start = init[graph.rows].float()
        else:
            start = start_positions(init, graph, int(self.n_components), request.seed)
            start = wrapped(start) if space == "haversine" else start
        radii = None
        if self.densmap or self.output_dens:
            radii = local_radii(graph.neighbors.distances, *plain_graph(graph.neighbors, self))
        points = lay_out(
            start,
            graph.edges,
            is_stray,
            self,
            request.seed,
            radii if self.densmap else None,
            None if earlier is None else earlier.new_share,
        )
        self._map = FittedMap.of(data, graph, points, (request.a, request.b), reach_of(self), space)
        module = self._map.module
        if has_outsiders:
            outsiders = take_rows(module.rows, is_outside.nonzero()[:, 0])
            module.embedding[is_outside] = self._map.points_of(outsiders)[0]
        if has_strays or has_outsiders:
            warn_of_strays(graph, is_stray, "so they are set apart around the others")
        self._is_supervised, self._radii = request.target is not None, None
        if radii is not None and self.output_dens:
            both = torch.stack(
                [radii.float(), radii_in(points, graph.neighbors.indices.shape[1])], 1
            )
            self._radii = gather_neighbors(both, graph.vertices[:, None], math.nan)[:, 0]
        return as_positions(module.embedding, space), graph

    def _combined(self, other: object, operation: str) -> "UMAP":
        if not isinstance(other, UMAP):
            raise TypeError(f"a UMAP can be combined only with another, got {type(other).__name__}")
        check_is_fitted(self)
        check_is_fitted(other)
        n, device = self._graph.n, self._device
        if other._graph.n != n:
            raise ValueError(
                f"both models must be fitted on the same rows, got {n} and {other._graph.n}"
            )
        result: UMAP = clone(self).set_params(densmap=False, output_dens=False)
        if self.target_metric == CALLABLE:
            result.set_params(target_metric=Options.target_metric, target_metric_kwds=None)
        with result._refitting():
            seed = draw_seed(self.random_state)
            first, second = (model._even_graph(device, seed) for model in (self, other))
            edges, positions = lay_out_both(first, second, n, operation, result, seed)
        result._device, result._graph = device, RowGraph(edges, n)
        result.n_features_in_ = self.n_features_in_
        result._map, result._radii, result._is_supervised = None, None, False
        result.embedding_ = like(self.embedding_, positions)
        return result

    def _even_graph(self, device: torch.device, seed: int) -> FuzzyGraph:
        edges = FuzzyGraph(*(part.to(device) for part in self._graph.edges))
        if self._map is None:
            return edges
        is_vertex = self._map.module.is_vertex.to(device)
        return with_copies_linked(edges, is_vertex, int(self.n_neighbors), seed)

    def _radii_of(self, column: int) -> ArrayLike:
        check_is_fitted(self)
        if self._radii is None:
            raise AttributeError("rad_orig_ and rad_emb_ need a fit with output_dens=True")
        return like(self.embedding_, self._radii[:, column].clone())

    def _fitted_map(self) -> FittedMap:
        check_is_fitted(self)
        if self._map is None:
            raise ValueError(
                "a combination of models has no training rows, and only its embedding_ and graph_"
            )
        return self._map

    def _current_map(self) -> FittedMap:
        fitted = self._fitted_map()
        module, space = fitted.module, fitted.module.output_metric
        edited = edited_positions(self.embedding_, as_positions(module.embedding, space))
        return (
            fitted
            if edited is None
            else replace(fitted, module=module._moved_to(as_points(edited, space)))
        )

    def _place(self, data: ArrayLike) -> "Tensor | sparse.csr_matrix":
        fitted = self._current_map()
        if self.transform_mode == "graph":
            return fitted.memberships_of(
                data, int(self.n_neighbors), float(self.local_connectivity)
            )
        points, strays = fitted.points_of(data)
        if strays > 0:
            warnings.warn(
                f"{strays} of the rows have no real neighbour, so they are set apart around the "
                "training rows",
                stacklevel=2,
            )
        positions = as_positions(points, fitted.module.output_metric)
        if is_differentiated(data) and not is_differentiated(positions):
            return without_gradient(positions, data, obstacle_in(fitted.metric, data) or "here")
        return positions

    def _model_state(self, for_file: bool) -> dict[str, Any]:
        state = {} if self._map is None else self._map.state()
        state |= {"radii": self._radii, "is_supervised": self._is_supervised}
        return {
            name: for_storage(value, for_file) if isinstance(value, Tensor) else value
            for name, value in state.items()
        }

    def _restore_model(self, state: dict[str, Any]) -> None:
        is_before_format_3 = "radii" not in state
        self._radii, self._is_supervised = (
            state.pop("radii", None),
            state.pop("is_supervised", None),
        )
        self._map = None
        if not state:
            return
        module = module_from(state).to(self._device)
        metric = Metric(module.metric, module.p, module.whitening)
        if module.metric == CALLABLE:
            if not callable(self.metric):
                raise ValueError("the model's metric was a function: give it to load as `metric`")
            metric = Metric.read(self.metric, self.metric_kwds, module.rows)
        self._map = FittedMap(module, metric)
        if is_before_format_3:
            module._migrate_residuals()
