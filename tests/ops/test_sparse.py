"""Searches of sparse rows."""

import math

import pytest
import torch
from oracle import assert_same

import torch_knn
from torch_knn import knn, knn_graph, neighbor_distance

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse .* tensor support", "ignore:Sparse invariant"
)

SMOOTH = ["euclidean", "sqeuclidean", "cosine", "inner_product", "manhattan", "hellinger"]


@pytest.fixture(params=[*SMOOTH, "jaccard"])
def name(request):
    return request.param


def lopsided(rows, columns, name, device, dtype=torch.float32):
    """Dense, with some columns in most rows and most in few; and an empty row and a full one."""
    values = torch.randn(rows, columns, dtype=dtype)
    is_stored = torch.rand(rows, columns) < 0.9 / (1 + torch.arange(columns))
    is_stored[rows // 2], is_stored[rows // 3] = False, True
    return ((values.abs() if name == "hellinger" else values) * is_stored).to(device)


def dense_distances(query, corpus, name):
    query, corpus = query.double(), corpus.double()
    if name == "hellinger":
        return dense_distances(query.sqrt(), corpus.sqrt(), "cosine").sqrt()
    if name == "jaccard":
        return torch_knn.pairwise_distance(query != 0, corpus != 0, name).double()
    return torch_knn.pairwise_distance(query, corpus, name)


def every_pair(query, corpus, name):
    every = torch.arange(corpus.shape[0], device=query.device).expand(query.shape[0], -1)
    return neighbor_distance(query, corpus, every, name)


@pytest.mark.sanitizer
@pytest.mark.parametrize("queries", [3, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_is_a_full_sort_of_accurate_distances(device, name, queries, dtype):
    corpus = lopsided(4200, 150, name, device, dtype)
    query = lopsided(queries, 150, name, device, dtype)
    corpus[100:110], corpus[4100] = query[-1], query[-1] * (1 + 1e-5 * torch.rand_like(query[0]))
    sparse = query.to_sparse_csr(), corpus.to_sparse_csr()
    matrix = every_pair(*sparse, name)
    tolerance = 2e-7 if dtype == torch.float32 or name == "jaccard" else 1e-12
    torch.testing.assert_close(
        matrix.double(), dense_distances(query, corpus, name), rtol=tolerance, atol=1e-14
    )
    for k, largest in [(1, False), (12, False), (12, True), (4200, False)]:
        expected = matrix.sort(stable=True, descending=largest)
        assert_same(knn(*sparse, k, name, largest=largest), [part[:, :k] for part in expected])


@pytest.mark.parametrize("name", ["euclidean", "manhattan"])
@pytest.mark.parametrize(("offset", "scale"), [(1.7e9, 1), (0, 1e200), (0, 1e-100)])
def test_rows_far_from_the_origin_or_of_any_size(device, name, offset, scale):
    rows = lopsided(60, 20, name, device, torch.float64) * scale
    rows[:, 0] += offset
    found, expected = knn_graph(rows.to_sparse_csr(), 5, name), knn_graph(rows, 5, name)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0)


def test_masks_groups_self_and_radius_act_as_for_dense_rows(device):
    # Small integers, so that both give the same bits and the same ties.
    rows = (3 * lopsided(1500, 30, "", device)).round()
    rows[7, 2], rows[8, 1] = math.nan, math.inf
    mask, group = (
        torch.rand(1500, device=device) < 0.7,
        torch.randint(-1, 400, (1500,), device=device),
    )
    mask[7], mask[8] = True, False
    for search in [
        lambda x: knn_graph(x, 9, mask=mask),
        lambda x: knn_graph(x, 9, include_self=True, method="auto", metric="manhattan"),
        lambda x: knn_graph(x, 9, group=group % 3),
        lambda x: knn_graph(x, 9, group=group, same_group=True),
        lambda x: knn(x, x, 2000, corpus_mask=mask, largest=True),
        lambda x: torch_knn.radius(x, x, 2.0, 9, query_mask=mask),
        lambda x: torch_knn.radius_graph(x, 2.0, 9),
    ]:
        torch.testing.assert_close(
            search(rows.to_sparse_csr()), search(rows), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.sanitizer
@pytest.mark.torch_version
@pytest.mark.parametrize("name", SMOOTH)
def test_gradients_reach_the_stored_values(device, name):
    sides = [lopsided(n, 12, name, device, torch.float64).to_sparse_csr() for n in (7, 9)]

    def distances(*values):
        query, corpus = (
            torch.sparse_csr_tensor(side.crow_indices(), side.col_indices(), stored, side.shape)
            for side, stored in zip(sides, values, strict=True)
        )
        graph = knn_graph(corpus, 8, name).distances
        return knn(query, corpus, 11, name).distances.nan_to_num(posinf=0).sin().sum(1), graph.sum(
            1
        )

    assert torch.autograd.gradcheck(distances, [side.values().requires_grad_() for side in sides])


@pytest.mark.torch_version
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_a_sparse_leaf_gets_a_sparse_gradient(device, layout):
    rows = lopsided(30, 12, "", device).requires_grad_()
    leaf = rows.detach().to_sparse(layout=layout).requires_grad_()
    for x in (rows, leaf):
        knn_graph(x, 29).distances.sum().backward()
    assert leaf.grad.layout == layout
    torch.testing.assert_close(leaf.grad.to_dense(), rows.grad * (rows != 0))


def test_any_layout_dtype_and_order_gives_one_result(device, name):
    rows = (3 * lopsided(40, 15, "hellinger", device)).round()
    csr = rows.to_sparse_csr()
    expected = knn_graph(csr, 6, name)
    # Each value as two parts, in reverse order of the columns, and with a stored 0.
    flipped = rows.flip(1).to_sparse_csr()
    halves = flipped.values()[:, None] * torch.tensor([0.25, 0.75, 0], device=device)
    columns = (14 - flipped.col_indices()).repeat_interleave(3).int()
    messy = torch.sparse_csr_tensor(
        3 * flipped.crow_indices().int(), columns, halves.flatten(), rows.shape
    )
    for given in (messy, rows.to_sparse(), rows.to_sparse_csc(), csr.half(), csr.long()):
        assert_same(knn_graph(given, 6, name), expected)


def test_memory_does_not_follow_the_width(device):
    rows = lopsided(50, 9, "", device).to_sparse_csr()
    wide = torch.sparse_csr_tensor(
        rows.crow_indices(), rows.col_indices() << 50, rows.values(), (50, 2**54)
    )
    assert_same(knn_graph(wide, 4), knn_graph(rows, 4))


@pytest.mark.parametrize(("n", "m", "k"), [(0, 5, 2), (6, 0, 2), (6, 5, 0), (6, 5, 7)])
def test_empty_input(device, n, m, k):
    query, corpus = torch.zeros(n, 3, device=device), torch.zeros(m, 3, device=device)
    assert_same(knn(query.to_sparse_csr(), corpus.to_sparse_csr(), k), knn(query, corpus, k))


@pytest.mark.torchscript
def test_a_script_takes_sparse_rows(device):
    rows = lopsided(20, 9, "", device).to_sparse_csr()
    assert_same(torch.jit.script(knn_graph)(rows, 3), knn_graph(rows, 3))


@pytest.mark.torch_version
def test_compiled_code_takes_sparse_rows(device):
    rows = lopsided(20, 9, "", device).to_sparse_csr()
    assert_same(torch.compile(knn_graph, backend="aot_eager")(rows, 3), knn_graph(rows, 3))


def csr(offsets, columns, values, device):
    parts = (torch.tensor(part, device=device) for part in (offsets, columns, values))
    return torch.sparse_csr_tensor(*parts, (2, 3), check_invariants=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: knn(x, x.to_dense(), 1), "corpus must be sparse if the other"),
        (lambda x: knn(x, x.to_dense()[:, :2].to_sparse_csr(), 1), "corpus must be as wide"),
        (lambda x: knn_graph(x.to_dense()[None].to_sparse(), 1), "x must be a matrix"),
        (lambda x: knn_graph(x, 1, "chebyshev"), "for sparse rows, got 'chebyshev'"),
        (lambda x: knn_graph(-x, 1, "hellinger"), "x must not be negative"),
        (lambda x: knn_graph(x.to_dense(), 1, "hellinger"), "to_sparse_csr"),
        (lambda x: knn_graph(x, -1), "k must be at least 0"),
        (lambda x: knn_graph(x, 1, ptr=x.crow_indices()), "ptr must be None"),
        (lambda x: knn_graph(x, 1, mask=x.crow_indices() > 0), "mask must have one entry"),
        (lambda x: knn_graph(x, 1, method="nndescent"), "x must be a dense tensor"),
        (
            lambda x: neighbor_distance(x, x, x.col_indices()[:, None]),
            "indices must be -1 or below",
        ),
        (lambda x: knn_graph(csr([0, 3, 2], [0, 1], [1.0, 1], x.device), 1), "crow_indices"),
        (lambda x: knn_graph(csr([0, 1, 2], [0, 3], [1.0, 1], x.device), 1), "col_indices.* got 3"),
    ],
)
def test_bad_input(device, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(csr([0, 1, 2], [0, 2], [1.0, 2.0], device))


def test_a_second_derivative_is_refused(device):
    rows = lopsided(9, 12, "", device).requires_grad_()
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.autograd.grad(knn_graph(rows.to_sparse(), 2).distances.sum(), rows, create_graph=True)
