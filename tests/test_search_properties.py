"""Random shapes, strides, dtypes, data and options, down every path."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_same, check_graph, check_knn
from strategies import (
    BATCHES,
    KINDS,
    draw_mask,
    draw_rows,
    ks,
    metrics,
    random_groups,
    random_ptr,
    row_counts,
    values_of,
    widths,
)

import torch_knn


@given(st.data())
def test_knn_equals_a_full_sort(backend, data):
    draw = data.draw
    metric = draw(metrics)
    torch.manual_seed(draw(st.integers(0, 2**31)))
    batches, kind, width = (
        draw(st.sampled_from(BATCHES)),
        draw(st.sampled_from(KINDS)),
        draw(widths),
    )
    query, corpus = (
        draw_rows(draw, kind, (*b, draw(row_counts), width), backend, metric) for b in batches
    )
    options = {
        "query_mask": draw_mask(draw, query),
        "corpus_mask": draw_mask(draw, corpus),
        "largest": draw(st.booleans()),
    }
    if draw(st.booleans()):
        options["query_group"], options["corpus_group"] = (
            random_groups(query),
            random_groups(corpus),
        )
        options["same_group"] = draw(st.booleans())
    if batches == ((), ()) and draw(st.booleans()):
        items = draw(st.integers(0, 6))
        options["query_ptr"], options["corpus_ptr"] = (
            random_ptr(items, query),
            random_ptr(items, corpus),
        )
    check_knn(query, corpus, draw(ks), metric, **options)


@given(st.data())
def test_knn_graph_equals_a_full_sort(backend, data):
    draw = data.draw
    metric = draw(metrics)
    torch.manual_seed(draw(st.integers(0, 2**31)))
    batch = draw(st.sampled_from([(), (), (1,), (2,), (2, 2)]))
    x = draw_rows(
        draw,
        draw(st.sampled_from(KINDS)),
        (*batch, draw(row_counts), draw(widths)),
        backend,
        metric,
    )
    options = {"mask": draw_mask(draw, x), "include_self": draw(st.booleans())}
    if draw(st.booleans()):
        options |= {"group": random_groups(x), "same_group": draw(st.booleans())}
    if not batch and draw(st.booleans()):
        options["ptr"] = random_ptr(draw(st.integers(0, 6)), x)
    check_graph(x, draw(ks), metric, **options)


def test_a_smaller_k_is_a_prefix(backend, metric):
    query, corpus = (values_of("ties", (rows, 6)).float().to(backend) for rows in (70, 900))
    whole = torch_knn.knn(query, corpus, 200, metric)
    for k in (1, 7, 33):
        assert_same(torch_knn.knn(query, corpus, k, metric), [part[:, :k] for part in whole])
