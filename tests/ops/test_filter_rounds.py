"""Each round of the CUDA filter, held to the direct search.

That search would give the right answer too, and so hide a broken round. So where a round should
serve its queries, the tests also ask that none was redone.
"""

import pytest
import torch
from devices import capability, posing_as
from hard_rows import KINDS, check_knn_path, check_path, clusters

import torch_knn

pytestmark = pytest.mark.cuda


@pytest.fixture(params=[None, "A100"], ids=["own", "mma"], autouse=True)
def _back_end(request):
    if capability() < (8, 0):
        pytest.skip("needs sm_80")
    with posing_as(request.param):
        yield


def rows_of(kind, width, queries=270, rows=6000):
    return KINDS[kind](queries, width).cuda(), KINDS[kind](rows, width).cuda()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("width", "k"), [(50, 10), (128, 1), (300, 40)])
def test_int8_is_exact(metric, kind, width, k):
    record = check_knn_path("int8", *rows_of(kind, width), k, metric)
    if kind == "plain":
        assert record[:2] == ("int8", 0)


@pytest.mark.sanitizer
@pytest.mark.parametrize("width", [7, 96, 530])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("path", ["filter", "int8"])
def test_every_dtype_is_filtered(path, dtype, width):
    query, corpus = ((20 * x + 128).to(dtype) for x in rows_of("plain", width, 40, 3000))
    for metric, k in (("euclidean", 5), ("cosine", 200), ("inner_product", 3)):
        record = check_knn_path(path, query, corpus, k, metric)
        assert record.path != "direct"
        assert record.redone_queries == 0


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("kind", ["outliers", "zeros and ones", "clusters"])
def test_float64_is_exact(metric, kind, largest):
    query, corpus = (x.double() for x in rows_of(kind, 40))
    query[20], corpus[20], query[21], corpus[21] = 1e200, 1e200, 1e-200, 1e-200
    check_knn_path("filter", query, corpus, 10, metric, largest=largest)
    check_knn_path("int8", query, corpus + 1e-12, 10, metric, largest=largest)


def test_float64_is_centred_before_it_is_rounded():
    query, corpus = (1e9 + x.double() for x in rows_of("plain", 64))
    assert check_knn_path("filter", query, corpus, 10).redone_queries == 0


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_int8_cuts_the_ties_of_whole_numbers(metric):
    """No two rows are equal, and thousands tie for every query."""
    ones = torch.combinations(torch.arange(100), 2)[torch.randperm(4950)]
    corpus = torch.zeros(4950, 128).scatter_(1, ones, 1).cuda()
    query = torch.zeros(280, 128).scatter_(1, torch.randint(100, 128, (280, 1)), 1).cuda()
    assert check_knn_path("int8", query, corpus, 10, metric)[:2] == ("int8", 0)


@pytest.mark.sanitizer
@pytest.mark.parametrize(("bits", "share"), [(9, 0.5), (300, 0.02), (1024, 0.5), (5000, 0.3)])
@pytest.mark.parametrize("k", [1, 10, 150])
@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_bits_are_filtered(metric, k, bits, share):
    query, corpus = (torch.rand(rows, bits).cuda() < share for rows in (70, 5000))
    query[0], corpus[:3], query[1], corpus[3] = False, False, True, True
    record = check_knn_path("filter", query, corpus, k, metric)
    assert record.path != "direct"
    # Under Jaccard, a query without bits ties with every row.
    assert record.redone_queries <= (metric == "jaccard") * (query.sum(1) == 0).sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("width", "k"), [(12, 10), (70, 1), (70, 140), (260, 10)])
@pytest.mark.parametrize("spread", [1e-2, 1e-4])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_tight_clusters_are_searched_around_their_own_centres(metric, spread, width, k, dtype):
    query, corpus = (clusters(rows, width, spread, 4, dtype).cuda() for rows in (300, 12_000))
    record = check_knn_path("filter", query, corpus, k, metric)
    assert record.redone_queries <= 32


@pytest.mark.sanitizer
@pytest.mark.parametrize("path", ["filter", "int8"])
def test_nested_clusters_take_further_rounds(path):
    def nested(rows):
        inner = 1e-3 * clusters(rows, 24, 1e-4, 3, torch.float64).flip(1)
        return (clusters(rows, 24, 0, 4, torch.float64) + inner).cuda()

    assert check_knn_path(path, nested(600), nested(18_000), 5).redone_queries == 0


@pytest.mark.parametrize("case", ["dense", "broadcast", "ragged", "labels"])
def test_clusters_in_batches_and_under_labels(case):
    query, corpus = (clusters(rows, 32, 1e-4, 3).cuda() for rows in (600, 12_000))
    options = {}
    if case == "dense":
        query, corpus = query.view(2, 300, 32), corpus.view(2, 6000, 32)
    elif case == "broadcast":
        query, corpus = query.view(2, 1, 300, 32), corpus.view(2, 6000, 32)
    elif case == "ragged":
        options = {
            "query_ptr": torch.tensor([3, 200, 200, 210, 590]).cuda(),
            "corpus_ptr": torch.tensor([5, 5000, 5100, 5100, 11_900]).cuda(),
        }
    else:
        options = {
            "query_mask": torch.rand(600).cuda() < 0.9,
            "corpus_mask": torch.rand(12_000).cuda() < 0.7,
            "query_group": torch.arange(600).cuda() % 7 - 1,
            "corpus_group": torch.arange(12_000).cuda() % 7 - 1,
        }
    assert check_knn_path("filter", query, corpus, 10, **options).redone_queries == 0


@pytest.mark.parametrize("largest", [False, True])
def test_copies_of_a_row_are_measured_once(metric, largest):
    query, corpus = rows_of("plain", 48)
    corpus[torch.rand(6000).cuda() < 0.5] = {"inner_product": 9, "cosine": 1}.get(
        metric, 50 * largest
    )
    query = query + (metric in ("inner_product", "cosine")) * (-2 if largest else 2)
    assert check_knn_path("filter", query, corpus, 10, metric, largest=largest).redone_queries == 0


@pytest.mark.parametrize("path", ["filter", "nearest", "pruned", "skip", "int8"])
@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("outlier", [1, 30, 1e4])
@pytest.mark.parametrize("size", [1e-1, 1e-2, 1e-3, 1e-4, 1e-6])
def test_queries_far_outside_a_new_codebook(path, size, outlier, largest):
    """The smallest codes differ by less than the distance function can tell."""
    query, codes = torch.randn(300, 96).cuda() + 1, size * (2 * torch.rand(4096, 96).cuda() - 1)
    codes[77] *= outlier
    for metric, k in (("euclidean", 1), ("sqeuclidean", 5)):
        record = check_knn_path(path, query, codes, k, metric, largest=largest)
        if path == "filter" and size >= 1e-4 and outlier == 1:
            assert record.redone_queries < 30


def test_rows_that_were_multiplied_by_zero_are_copies():
    assert check_knn_path("filter", *rows_of("zero rows", 48), 10).redone_queries == 0


@pytest.mark.parametrize("same_group", [False, True])
def test_copies_in_other_groups_and_items_stay(same_group):
    x = torch.randn(2, 2500, 20).cuda()
    x[:, 200:] = 0.5
    group = (torch.arange(2500).cuda() // 900 - 1).expand(2, -1)
    mask = torch.arange(2500).cuda() % 900 > 300
    check_path("filter", torch_knn.knn_graph, x, 7, group=group, same_group=same_group, mask=mask)


@pytest.mark.parametrize("same_group", [False, True])
@pytest.mark.parametrize("share", [0, 0.001, 0.05, 0.9])
def test_int8_under_masks_and_groups(share, same_group):
    query, corpus = rows_of("plain", 64)
    options = {
        "query_mask": torch.rand(270).cuda() < 0.8,
        "corpus_mask": torch.rand(6000).cuda() < share,
        "query_group": torch.arange(270).cuda() % 5 - 1,
        "corpus_group": torch.arange(6000).cuda() % 5 - 1,
    }
    record = check_knn_path("int8", query, corpus, 10, same_group=same_group, **options)
    assert record.redone_queries == 0


def test_an_int8_graph_leaves_out_each_row_itself(metric):
    for kind in ("plain", "zeros and ones"):
        check_path("int8", torch_knn.knn_graph, KINDS[kind](1500, 64).cuda(), 9, metric)


@pytest.mark.parametrize("k", [1, 20, 200, 2100])
def test_a_ragged_batch_with_one_huge_item(k):
    sizes = torch.cat([torch.randint(30, (40,)), torch.tensor([2500]), torch.randint(300, (5,))])
    ptr = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).cuda()
    x = torch.randn(int(sizes.sum()), 24).cuda()
    assert check_path("filter", torch_knn.knn_graph, x, k, ptr=ptr).redone_queries == 0


@pytest.mark.sanitizer
@pytest.mark.parametrize(("dtype", "k"), [(torch.float32, 2049), (torch.float64, 3500)])
@pytest.mark.parametrize("kind", ["plain", "outliers", "counts"])
def test_more_neighbours_than_a_block_sorts_at_once(metric, kind, dtype, k):
    query, corpus = (x.to(dtype) for x in rows_of(kind, 24, 14, 100_000))
    record = check_knn_path("filter", query, corpus, k, metric)
    if kind == "plain":
        assert record.redone_queries == 0


@pytest.mark.parametrize("groups", [1, 3, 40, 2000])
@pytest.mark.parametrize("k", [1, 30])
def test_queries_meet_only_the_tiles_of_their_own_groups(groups, k):
    query, corpus = rows_of("plain", 20, queries=700)
    options = {
        "query_group": torch.randint(-1, groups + 1, (700,)).cuda() * 2**33,
        "corpus_group": torch.randint(-2, groups, (6000,)).cuda() * 2**33,
        "corpus_mask": torch.rand(6000).cuda() < 0.9,
    }
    record = check_knn_path("filter", query, corpus, k, same_group=True, **options)
    assert record.redone_queries == 0


@pytest.mark.parametrize("k", [1, 10])
def test_fp16_has_two_phases_where_int8_cannot_serve(metric, k):
    query, corpus = rows_of("outliers", 40, rows=9000)
    assert check_knn_path("int8", query, corpus, k, metric, largest=True).path != "int8"
