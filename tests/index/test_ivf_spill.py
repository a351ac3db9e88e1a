"""Rows that belong to a second list too."""

import pytest
import torch
from devices import on_cuda
from index_oracle import assert_unchanged, check_search, clustered, snapshot
from oracle import assert_same

import torch_knn
from torch_knn import IVFIndex, diagnostics, knn, recall


@pytest.fixture(params=["cpu-direct", "cpu-filter", on_cuda("cuda-direct"), on_cuda("cuda-filter")])
def searcher(request):
    device, path = request.param.split("-")
    with diagnostics.force_path(path):
        yield device


@pytest.mark.parametrize(("width", "k"), [(3, 5), (37, 1), (72, 150)])
def test_a_search_finds_each_row_of_either_list_once(searcher, metric, width, k):
    rows, labels = clustered(1500, width, searcher), torch.arange(1500, device=searcher) % 5
    index = IVFIndex.build(rows, 9, metric, spill=True)
    query = clustered(150, width, searcher, seed=1)
    assert index.spills
    check_search(index, rows, query, k, 3)
    rules = {"corpus_mask": labels > 0, "query_group": labels[:150], "corpus_group": labels}
    check_search(index, rows, query, k, 3, **rules)
    assert_same(index.search(query, k, 9), knn(query, rows, k, metric))


def test_one_list_may_have_nearly_every_row_as_a_guest(searcher):
    rows = clustered(200, 8, searcher)
    rows = torch.cat([rows, rows[:1].expand(20_000, 8)])
    index = IVFIndex.build(rows, 100, spill=True)
    assert index.factor_bits[-1].bincount().max() > 19_000
    check_search(index, rows, rows[:220], 3, 2)


def test_the_second_list_is_near_and_lies_across_the_first(device):
    rows = clustered(2000, 16, device)
    index = IVFIndex.build(rows, 20, spill=True)
    first, second = index.factor_bits[:, index.slot_ids.argsort()].long()
    residuals = (rows[:, None] - index.centroids).double()
    own = torch.nn.functional.normalize(residuals[torch.arange(2000), first])
    losses = residuals.square().sum(2) + 2 * torch.einsum("nld,nd->nl", residuals, own).square()
    losses = losses.scatter(1, first[:, None], torch.inf)
    assert (losses.gather(1, second[:, None])[:, 0] <= 1.0001 * losses.amin(1)).all()


@pytest.mark.cuda
def test_rows_spill_by_default_only_where_that_pays():
    generator = torch.Generator().manual_seed(0)
    factors = torch.randn(2**20 + 500, 14, generator=generator).cuda()
    mixing = torch.linalg.qr(torch.randn(256, 14, generator=generator)).Q.T.cuda()
    query, rows = (factors @ mixing).split([500, 2**20])
    index, plain = IVFIndex.build(rows), IVFIndex.build(rows, spill=False)
    assert (index.spills, index.n_lists) == (True, 4 * plain.n_lists)
    exact = knn(query, rows, 10)
    # Each reads as many rows.
    assert recall(index.search(query, 10, 16), exact) > recall(plain.search(query, 10, 8), exact)
    plain.rebuild()
    assert not plain.spills
    assert not IVFIndex.build(rows, 300).spills
    for others in (rows[:150_000], factors[:, :3], torch.randn_like(rows)):
        assert not IVFIndex.build(others).spills


def test_a_large_index_keeps_its_recall(device):
    """Its calibration has more trial queries than that of any other index."""
    generator = torch.Generator().manual_seed(0)
    query, rows = torch.randn(2**17 + 2000, 32, generator=generator).to(device).split([2000, 2**17])
    index, exact = IVFIndex.build(rows, 500, "cosine", spill=True), knn(query, rows, 10, "cosine")
    with diagnostics.force_path("filter"):
        assert 0.9 <= recall(index.search(query, 10, recall=0.9), exact) < 0.96
        assert 0.99 <= recall(index.search(query, 10, recall=0.99), exact) < 1


def test_an_index_spills_once_it_has_two_lists(device):
    rows = clustered(300, 4, device)
    index = IVFIndex.build(rows[:1], spill=True)
    assert not index.spills
    index.add(rows[1:])
    assert index.spills
    check_search(index, rows, rows, 3, 2)


def test_a_file_keeps_the_second_lists(device, tmp_path):
    rows = clustered(900, 6, device)
    index = IVFIndex.build(rows[:800], spill=True)
    index.add(rows[800:])
    index.remove(torch.arange(50, device=device))
    torch_knn.save_index(index, tmp_path / "index")
    loaded = torch_knn.load_index(tmp_path / "index", device)
    assert_unchanged(loaded, snapshot(index))
    assert_same(loaded.search(rows, 5, 2), index.search(rows, 5, 2))


@pytest.mark.parametrize(
    ("part", "place", "value", "message"),
    [
        ("factor_bits", (0, 0), 3, "a row names a wrong list"),
        ("factor_bits", (1, 0), 0, "a row names a wrong list"),
        ("factor_bits", (1, 0), 5, "a row names a wrong list"),
        ("lists", (4, 0), 301, "its lists name wrong guests"),
        ("lists", (5, 0), 301, "its lists name wrong guests"),
        ("header", 104, 3, "its header holds a value out of range"),
    ],
)
def test_an_inconsistent_state_raises(device, part, place, value, message):
    state = IVFIndex.build(clustered(300, 6, device), 5, spill=True).state_dict()
    state[part][place] = value
    with pytest.raises(RuntimeError, match=message):
        IVFIndex(6).to(device).load_state_dict(state)


def test_a_compiled_search_follows_an_index_as_it_grows(device):
    torch.compiler.reset()
    rows = clustered(3000, 8, device)
    index = IVFIndex.build(rows[:500], spill=True)
    search = torch.compile(lambda x: index(x, 3, 2), fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=4):
        for part in rows[500:].split(250):
            index.add(part)
            assert_same(search(part), index(part, 3, 2))
