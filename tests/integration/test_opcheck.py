"""Every operator passes torch.library.opcheck."""

import pytest
import torch

import torch_knn

pytestmark = [pytest.mark.torch_version, pytest.mark.usefixtures("compile_afresh")]

ops = torch.ops.torch_knn


def umap_samples(device, leaf):
    near, indices = torch_knn.knn_graph(leaf(9, 4).detach(), 3)
    edges, weights = ops.umap_fuzzy_graph(near, indices)
    graph, curve = (edges, weights.clone().requires_grad_()), (1.5, 0.9)
    objective = (leaf(9, 2).detach(), edges, weights, *curve, 2, 1.0)
    _, totals, key = ops._umap_loss(*objective, 7, None)
    live, anchor = near.clone().requires_grad_(), objective[0]
    balance = (edges, weights, [*curve, 1.0, 5.0, 1e-4], 7)
    layout = ops._umap_equilibrium(anchor, *balance)
    return {
        "umap_equilibrium": (leaf(9, 2), *graph, *curve),
        "umap_embed": (leaf(9, 4), 4, 2, "cosine", 0.1, 1.0, leaf(9, 2)),
        "umap_combine": (edges, weights, edges.flip(1), weights, 9),
        "umap_local_radii": (live, *graph),
        "_umap_equilibrium": (leaf(9, 2), *graph, *balance[2:]),
        "_umap_equilibrium_backward": (anchor, layout, *balance),
        "_umap_equilibrium_tangent": (anchor, weights, layout, *balance),
        "_umap_column_search": (near[:4], near, 3, "canberra", None),
        # opcheck cannot differentiate an operator whose first output is an integer.
        "umap_fuzzy_graph": (near, indices),
        "umap_supervise": (*graph, indices[:, 0] % 3 - 1),
        "umap_curve_parameters": (0.2, 1.5),
        "umap_loss": (leaf(9, 2), *graph, *curve, 2, 1.0, 7),
        "umap_edge_loss": (leaf(6, 2), leaf(6, 2), *curve, 2, 1.0, 7),
        "umap_sample_edges": (*graph, 5, 7),
        "umap_spectral_init": (edges, weights, 9),
        "umap_optimize_layout": (*objective[:5], 10),
        "umap_transform": (live, indices, leaf(9, 2), *curve, leaf(9, 2)),
        "_umap_fit": (edges, weights, 9, 2, *curve, 7),
        "_umap_memberships": (live, 1.0),
        "_umap_memberships_backward": (near + 1, near, 1.0),
        "_umap_mirrors": (near, indices),
        "_umap_sample_edges": (edges, weights, 5, 0, key),
        "_umap_loss": (leaf(9, 2), *graph, *curve, 2, 1.0, 0, key),
        "_umap_loss_backward": (weights.sum(), *objective, totals, key),
        "_umap_loss_pairs": (edges, weights, 9, 2, key),
    }


def index_samples(device, leaf):
    rows = leaf(30, 4).detach()
    index = ops.ivf_build(rows, 3, "cosine", "pq"), "cosine", "pq"
    graph = ops.graph_index_build(rows, 4, "cosine"), "cosine"
    ids = torch.arange(30, device=device)
    return {
        "kmeans": (leaf(2, 9, 4).detach(), 3),
        "ivf_search": (*index, leaf(5, 4), 3, 2, leaf(30, 4), ids > 3),
        "_ivf_search": (leaf(2, 5, 4), *index, 3, None, 30, None, ids[:5], ids, False),
        "_nearest_listed": (leaf(2, 5, 4), leaf(30, 4), ids.view(5, 6) - 1, 3, "cosine"),
        "_ivf_choose_on_host": (rows[:5], *index, 3, rows.cpu(), None, None, None, False, 0.9),
        "_ivf_choose": (rows[:5], *index, 3, rows + 1, ids > 3, None, None, False, 0.9),
        "_graph_index_choose": (rows[:5], *graph, 3, rows + 1, None, ids[:5], ids, False, None),
        "_index_snapshot": index[:1],
        "_index_header": index[:1],
        "_index_assign": (index[0], ops.ivf_compact(*index)),
        "ivf_rebuild_": (*index, rows),
        "_ivf_rows": (ids.view(6, 5)[:2] - 1, *index),
        "_approximate_graph": (
            leaf(2, 9, 4),
            3,
            "cosine",
            None,
            None,
            None,
            False,
            False,
            "ivf",
            1,
        ),
        "forest_graph": (leaf(40, 4), 3, "cosine", 2, 8),
        "nn_descent": (leaf(30, 4), 3, "euclidean", ids[:, None].flip(0)),
        "graph_index_search": (*graph, leaf(5, 4), 3, 2, leaf(30, 4), ids > 3),
        "_graph_index_search": (leaf(2, 5, 4), *graph, 3, None, 30, None),
        "graph_index_empty": (4,),
        "graph_index_build": (rows,),
        "graph_index_restore": (*graph, 4),
        "ivf_empty": (4,),
        "ivf_build": (rows, 3),
        "ivf_rebuild": (*index, rows),
        "ivf_add": (*index, rows),
        "ivf_remove": (*index, ids[:4]),
        "ivf_reconstruct": (*index, ids[:4]),
        "ivf_ids": index,
        "ivf_centroids": index,
        "ivf_contains": (*index, ids[:4]),
        "ivf_compact": index,
        "ivf_restore": (*index, 4),
    }


def reduction_samples(device, leaf):
    indices = torch.randint(-1, 7, (2, 5, 3), device=device)
    choices = torch.randint(0, 3, (2, 5, 4), device=device, dtype=torch.int32)
    temperature = torch.tensor(2.0, device=device, requires_grad=True)
    call = (
        leaf(2, 5, 4),
        leaf(2, 7, 4),
        leaf(2, 7),
        temperature,
        "cosine",
        *[None] * 6,
        False,
        True,
    )
    return {
        "aggregate_neighbors": (leaf(7, 4), indices, leaf(5, 3), "mean"),
        "_sum_neighbors": (leaf(2, 7, 4), indices, leaf(2, 5, 3), None),
        "_average_neighbors": (leaf(2, 7, 4), indices, leaf(2, 5, 3)),
        "_choose_neighbors": (leaf(2, 7, 4), indices, leaf(2, 5, 3), True),
        "_dot_neighbors": (leaf(2, 7, 4), indices, leaf(2, 5, 4), choices),
        "_sum_choosers": (leaf(2, 5, 4), indices, leaf(2, 5, 3), choices, 7),
        "softmin": (leaf(2, 5, 4), leaf(7, 4), temperature, "euclidean", leaf(7)),
        "_softmin": call,
        "_softmin_backward": (*call, leaf(2, 5), ops._softmin(*call)[1], 15),
    }


def point_samples(device, leaf):
    ptr, cell = torch.tensor([0, 4, 9], device=device), 2 * torch.eye(3, device=device)
    rows, bound = leaf(9, 3).detach(), torch.tensor(2.0, dtype=torch.float64)
    atoms = rows, cell, ptr, None, 1.5, None, None, False
    return {
        # opcheck cannot differentiate an operator whose first output is an integer.
        "neighbor_list": (rows, 1.5, ptr, cell, None, 3, True),
        "_all_pairs": (*atoms, None),
        "_padded_pairs": (*atoms, 200),
        "range_search": (rows, rows + 1, 0.5, "correlation", 2.0, ptr, ptr),
        "_range_search": (rows, rows + 1, "manhattan", 2.0, 0.0, bound, ptr, ptr, None, None),
        "_radius_edges": (rows, rows, bound, 9, ptr, ptr, True, True),
        "_farthest_by_counts": (rows, ptr, ptr.diff() - 1, None),
        "_unless": (ptr, ptr < 0, "never"),
    }


def operator_samples(device):
    def leaf(*shape):
        return torch.randn(*shape, device=device, requires_grad=True)

    indices = torch.randint(0, 7, (2, 5, 3), device=device)
    ptr, group = torch.tensor([0, 4, 9], device=device), torch.arange(9, device=device) % 3
    pairs = (leaf(5, 4), leaf(2, 7, 4), indices)
    distances = ops.neighbor_distance(*pairs, "cosine").detach()
    search = (leaf(5, 4), leaf(7, 4), 3, "cosine", 2.0)
    features = umap_samples(device, leaf) | index_samples(device, leaf)
    features |= reduction_samples(device, leaf) | point_samples(device, leaf)
    return features | {
        "knn": (leaf(2, 4, 5).mT, leaf(7, 4), 3),
        "knn_graph": (leaf(9, 4), 2, "cosine", 2.0, ptr, None, group),
        "neighbor_distance": pairs,
        "neighbor_weights": (leaf(5, 3), leaf(())),
        "gather_neighbors": (leaf(2, 7, 4), indices - 1),
        "_knn_search": (*search, *[None] * 6, False, True, False),
        "_neighbor_distance": (*pairs, "cosine", 2.0),
        "_neighbor_distance_backward": (
            leaf(2, 5, 3),
            *pairs,
            distances,
            "cosine",
            2.0,
            2,
        ),
        "_valid_indices": (indices.mT.int(), 7),
        "radius": (leaf(5, 4), leaf(7, 4), 99.0, 3, "manhattan"),
        "radius_graph": (leaf(9, 4), 99.0, 2, "correlation", 2.0, ptr),
        "pairwise_distance": (leaf(5, 4), leaf(2, 7, 4), "minkowski", 3.0),
        "select_k": (leaf(2, 9, 9), 3, True, True, group + 5),
        "merge_neighbors": ([leaf(2, 5, 3), leaf(2, 5, 3)], [indices, indices + 7], 4),
        "farthest_points": (leaf(9, 4), 3, ptr, None, 1),
        "to_edge_index": (indices - 1, 7),
        "batch_to_ptr": (ptr,),
        "_select_rows": (leaf(7, 4), indices.flatten()),
        "_scalar_as_tensor": (0.5,),
        "_centre_rows": (leaf(5, 4),),
        "_select_k": (leaf(5, 4).detach(), 3, False, False, None),
        "_farthest_points": (leaf(2, 9, 4).detach(), 3, None, None, 1, None),
        "_first_within": (leaf(5, 4).detach(), leaf(9, 4).detach(), 6.0, 3, None, None),
        "_edge_indices": (indices, 7),
        "_batch_to_ptr": (ptr, 12),
    }


@pytest.mark.parametrize("name", operator_samples("cpu"))
def test_opcheck(device, name):
    operator = getattr(ops, name).default
    # Results whose shapes depend on the data cannot be traced; torch.compile runs those outside.
    is_eager = name.startswith(("ivf_", "graph_index_", "_index_")) and not name.endswith("_search")
    assert (torch.Tag.pt2_compliant_tag in operator.tags) != is_eager
    checks = {"test_utils": ("test_schema", "test_autograd_registration")} if is_eager else {}
    results = torch.library.opcheck(operator, operator_samples(device)[name], **checks)
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_has_a_sample_for_every_operator():
    overloads = torch._C._dispatch_get_all_op_names()
    registered = {name.partition(".")[0] for name in overloads if name.startswith("torch_knn::")}
    assert registered == {f"torch_knn::{name}" for name in operator_samples("cpu")}
