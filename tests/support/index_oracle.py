"""An index as a plain dict of rows, and checks of the real one against it."""

import torch
from oracle import all_pairs, assert_same, eligible_pairs, full_sort

import torch_knn

STORAGES = ["float32", "float16", "pq"]


def clustered(rows, width, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    centres = 2 * torch.randn(12, width, generator=torch.Generator().manual_seed(width))
    picks = torch.randint(12, (rows,), generator=generator)
    return (centres[picks] + torch.randn(rows, width, generator=generator)).to(device)


def nearest_lists(index, rows, count, is_query):
    metric = index.metric if index.metric == "cosine" else "sqeuclidean"
    if is_query and index.metric == "inner_product":
        metric = "inner_product"
    return torch_knn.knn(rows, index.centroids, count, metric).indices


def expected_search(index, ids, rows, query, k, n_probe, lists=None, **rules):
    """A full sort of the rows in the probed lists. `ids` ascend; labels in `rules` are by id."""
    if lists is None:
        lists = nearest_lists(index, rows, 1, is_query=False)[:, 0]
    probes = nearest_lists(index, query, min(n_probe, index.n_lists), is_query=True)
    is_probed = (probes[..., None] == lists).any(-2)
    stored = rows if index.storage == "float32" else index.reconstruct(ids)
    matrix = all_pairs(query, stored, index.metric)
    by_row = {name: rule[ids] if "corpus" in name else rule for name, rule in rules.items()}
    is_eligible = is_probed & eligible_pairs(matrix, **by_row)
    distances, places = full_sort(matrix.where(is_eligible, torch.nan), k, query=query)
    return torch_knn.Neighbors(distances, torch_knn.gather_neighbors(ids, places, -1))


def check_search(index, rows, query, k, n_probe, ids=None, **rules):
    ids, order = (torch.arange(len(rows), device=rows.device) if ids is None else ids).sort()
    found = index.search(query, k, n_probe, **rules)
    assert_same(found, expected_search(index, ids, rows[order], query, k, n_probe, **rules))
    return found


def snapshot(index):
    """All but the spare slots and the id table, which even an edit that fails may fill in."""
    parts = index.tensors()
    if isinstance(index, torch_knn.IVFIndex):
        parts = torch.ops.torch_knn.ivf_compact(parts, index.metric, index.storage)
    return dict(zip(index.state_dict(), [part.clone() for part in parts], strict=True))


def assert_unchanged(index, before):
    torch.testing.assert_close(snapshot(index), before, rtol=0, atol=0)
