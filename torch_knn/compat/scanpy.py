"""scanpy's `tl.umap`: the layout of the graph that `scanpy.pp.neighbors` built."""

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
    """Writes `obsm["X_umap"]` and `uns["umap"]`, with scanpy's parameters and defaults.

    With `copy` it writes to a copy, and returns that. `device` is by default the GPU, if any.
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
