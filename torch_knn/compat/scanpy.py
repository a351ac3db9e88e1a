"""A drop-in replacement for `scanpy.tl.umap`."""

from typing import Any

import torch
from scipy import sparse

from torch_knn._inputs import ArrayLike, choose_device
from torch_knn.umap._layout import lay_out
from torch_knn.umap._options import Options, check_options, curve_of, draw_seed
from torch_knn.umap._start import placed_start, read_start
from torch_knn.umap._strays import strays_of
from torch_knn.umap.functional import FuzzyGraph
from torch_knn.umap.sparse import from_scipy

__all__ = ["umap"]

AnnData = Any


def _initial_positions(
    adata: AnnData, init_pos: ArrayLike, neighbors_key: str, seed: int
) -> ArrayLike:
    if not isinstance(init_pos, str):
        return "spectral" if init_pos is None else init_pos
    if init_pos in adata.obsm:
        return adata.obsm[init_pos]
    if init_pos == "paga":
        from scanpy.tools._utils import get_init_pos_from_paga

        return get_init_pos_from_paga(adata, random_state=seed % 2**32, neighbors_key=neighbors_key)
    if init_pos not in ("spectral", "random"):
        raise ValueError(
            "init_pos must be 'spectral', 'random', 'paga', a key of obsm or an array, got "
            f"{init_pos!r}"
        )
    return init_pos


def umap(
    adata: AnnData,
    *,
    min_dist: float = 0.5,
    spread: float = 1.0,
    n_components: int = 2,
    maxiter: int | None = None,
    alpha: float = 1.0,
    gamma: float = 1.0,
    negative_sample_rate: int = 5,
    init_pos: ArrayLike = "spectral",
    random_state: Any = 0,  # noqa: ANN401
    a: float | None = None,
    b: float | None = None,
    key_added: str | None = None,
    neighbors_key: str | None = "neighbors",
    copy: bool = False,
    device: str | torch.device | None = None,
) -> AnnData:
    """Computes the UMAP layout of the graph that `scanpy.pp.neighbors` built.

    It has the parameters and defaults of `scanpy.tl.umap`, without `method` and with `device`. It
    writes the positions to `adata.obsm["X_umap"]`, and the parameters to `adata.uns["umap"]`.

    Args:
        adata: An `AnnData` object that holds a graph of neighbours.
        min_dist: How closely neighbours may pack in the embedding, as in :class:`~torch_knn.UMAP`.
        spread: The scale of the embedding, as in :class:`~torch_knn.UMAP`.
        n_components: The number of dimensions of the embedding.
        maxiter: The number of epochs. By default it is 500 for up to 10,000 observations, and 200
            for more.
        alpha: The initial step size, which :class:`~torch_knn.UMAP` calls `learning_rate`.
        gamma: The weight of the repulsion, which :class:`~torch_knn.UMAP` calls
            `repulsion_strength`.
        negative_sample_rate: The number of random points that repel a point each time that one of
            its edges attracts it.
        init_pos: Where the layout starts, which is `"spectral"`, `"random"`, `"paga"`, a key of
            `adata.obsm`, or an array `[n_obs, n_components]`.
        random_state: An integer, a NumPy generator, or `None` to draw a seed from PyTorch's
            generator.
        a: The first parameter of the similarity curve, as in :class:`~torch_knn.UMAP`. By default
            `a` and `b` are fitted to `min_dist` and `spread`.
        b: The second parameter of that curve.
        key_added: If given, the key under which the results are written, in both `obsm` and `uns`.
        neighbors_key: The key in `adata.uns` under which `scanpy.pp.neighbors` stored its settings.
        copy: If true, writes to a copy of `adata` and leaves the original unchanged.
        device: Where the layout is computed. By default it is the GPU if there is one.

    Returns:
        The copy of `adata` if `copy` is true, and otherwise `None`.

    Raises:
        ValueError: If `adata` holds no graph under `neighbors_key`.
    """
    neighbors_key = neighbors_key or "neighbors"
    if neighbors_key not in adata.uns:
        raise ValueError(f"adata has no uns[{neighbors_key!r}]. Run scanpy.pp.neighbors first.")
    seed, place = draw_seed(random_state), choose_device(device, None)
    options = Options(
        n_components=n_components,
        n_epochs=maxiter,
        learning_rate=alpha,
        init=_initial_positions(adata, init_pos, neighbors_key, seed),
        min_dist=min_dist,
        spread=spread,
        repulsion_strength=gamma,
        negative_sample_rate=negative_sample_rate,
        a=a,
        b=b,
    )
    check_options(options)
    matrix = adata.obsp[adata.uns[neighbors_key].get("connectivities_key", "connectivities")]
    edges, n = (
        FuzzyGraph(*(part.to(place) for part in from_scipy(sparse.csr_matrix(matrix)))),
        adata.n_obs,
    )
    start = placed_start(read_start(options, n, place), edges, n, n_components, seed)
    layout = lay_out(start, edges, strays_of(edges, n), options, seed)

    adata = adata.copy() if copy else adata
    parameters = dict(zip("ab", curve_of(options), strict=True))
    adata.uns[key_added or "umap"] = {
        "params": parameters | ({"random_state": seed} if seed else {})
    }
    adata.obsm[key_added or "X_umap"] = layout.cpu().numpy()
    return adata if copy else None
