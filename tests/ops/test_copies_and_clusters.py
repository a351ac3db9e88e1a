"""The CPU masks copies of a row, and puts queries of one tight cluster together."""

import pytest
import torch
from hard_rows import KINDS, check_knn_path, check_path, clusters

import torch_knn


@pytest.mark.parametrize("kind", ["zero rows", "zeros and ones", "clusters"])
@pytest.mark.parametrize("largest", [False, True])
def test_a_search_equals_the_direct_one(metric, kind, largest):
    query, corpus = (KINDS[kind](rows, 24) for rows in (300, 2500))
    query[7], corpus[9] = torch.nan, torch.inf
    assert check_knn_path("auto", query, corpus, 12, metric, largest=largest).path == "filter"


@pytest.mark.usefixtures("several_threads")
@pytest.mark.parametrize("kind", ["copies", "clusters"])
@pytest.mark.parametrize("same_group", [False, True])
def test_a_graph_keeps_its_labels(kind, same_group):
    x = clusters(2700, 40, 1e-4 * (kind == "clusters"))
    group, mask = torch.arange(2700) // 900 - 1, torch.arange(2700) % 900 > 300
    check_path("auto", torch_knn.knn_graph, x, 7, group=group, same_group=same_group, mask=mask)


def test_a_word_of_bits_that_looks_like_minus_zero_is_no_copy_of_zero():
    corpus = torch.zeros(3000, 64, dtype=torch.bool)
    corpus[2000:, 31] = True
    found = torch_knn.knn(corpus[-40:], corpus, 3, "hamming")
    assert found.indices.eq(torch.arange(2000, 2003)).all()


def test_each_item_keeps_its_own_copies():
    x = torch.zeros(3, 1000, 20)
    found = torch_knn.knn_graph(x, 5).indices
    assert found[:, 6:].eq(torch.arange(5)).all()
    assert found[:, 0].eq(torch.arange(1, 6)).all()
