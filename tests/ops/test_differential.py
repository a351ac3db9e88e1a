"""Seeded random cases against the oracle: operator, shape, strides, dtype, metric, masks, kind of
data and forced path. TORCH_KNN_TEST_CASES sets how many run on each device."""

import math
import os
import random

import pytest
import torch
from devices import cuda_paths
from index_oracle import STORAGES, check_search
from oracle import (
    BINARY_METRICS,
    METRICS,
    PRODUCT_METRICS,
    SPATIAL_METRICS,
    P,
    all_pairs,
    assert_accurate,
    assert_same,
    check_graph,
    check_knn,
    check_select,
    full_sort,
    greedy,
    pair_distances,
)
from random_data import BATCHES, DTYPES, KINDS, LAYOUTS, random_groups, random_ptr, rows_of

import torch_knn
from torch_knn import diagnostics

CASES = int(os.environ.get("TORCH_KNN_TEST_CASES", "1500"))
RUN = 100


class Case(random.Random):
    def __init__(self, seed, device):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.device, self.kind = device, self.choice(KINDS)
        self.path = self.choice(
            ["auto", "direct", "filter", "spatial"] if device == "cpu" else cuda_paths()
        )
        if self.path in ("spatial", "sweep"):
            self.metric, self.width = self.choice(SPATIAL_METRICS), self.randint(0, 8)
        else:
            is_filter = self.path in ("filter", "mma", "wgmma", "skip", "nearest", "pruned")
            self.metric = self.choice(
                PRODUCT_METRICS * (1 + 6 * is_filter) + METRICS + BINARY_METRICS
            )
            wide = [64, 100, 128, 129, 250, 256, 260, 400, 1030]
            self.width = self.randint(0, 40) if self.chance(0.7) else self.choice(wide)

    def chance(self, share):
        return self.random() < share

    def count(self):
        return self.choice(
            [self.randint(0, 40), self.randint(41, 700), self.choice([128, 256, 257])]
        )

    def sizes(self):
        """Of queries and corpus. Now and then the corpus is large, and then queries are few."""
        if self.chance(0.2):
            return self.randint(1, 20), self.randint(700, 9000 if self.width < 100 else 2500)
        return self.count(), self.count()

    def k(self):
        if self.path == "nearest":
            return 1
        few = self.path in ("stream", "sweep")
        return self.randint(0, self.choice([12, 33] if few else [3, 12, 12, 40, 150, 600, 2600]))

    def rows(self, *shape, dtype=None):
        dtype, layout = dtype or self.choice(DTYPES), self.choice(LAYOUTS)
        return rows_of(self.kind, shape, dtype, layout, self.device, self.metric)

    def pair(self, batches=None):
        sides = zip(batches or self.choice(BATCHES), self.sizes(), strict=True)
        return [self.rows(*batch, count, self.width) for batch, count in sides]

    def rules(self, has_groups=True, **sides):
        """Masks, groups and offsets for rows, under their prefixes."""
        rules = {}
        for side, rows in sides.items():
            if share := self.choice([0, 0, 0.05, 0.7]):
                rules[f"{side}mask"] = (torch.rand(rows.shape[:-1]) < share).to(self.device)
        if has_groups and self.chance(0.25):
            rules |= {f"{side}group": random_groups(rows) for side, rows in sides.items()}
            rules["same_group"] = self.chance(0.5)
        if all(rows.dim() == 2 for rows in sides.values()) and self.chance(0.3):
            items = self.randint(0, 6)
            rules |= {f"{side}ptr": random_ptr(items, rows) for side, rows in sides.items()}
        return rules


def knn(case):
    query, corpus = case.pair()
    rules = case.rules(query_=query, corpus_=corpus)
    check_knn(query, corpus, case.k(), case.metric, largest=case.chance(0.25), **rules)


def knn_graph(case):
    x = case.rows(*case.choice([(), (), (1,), (2,), (2, 2)]), case.count(), case.width)
    check_graph(x, case.k(), case.metric, include_self=case.chance(0.5), **case.rules(**{"": x}))


def radius(case):
    query, corpus = case.pair()
    rules, k = case.rules(False, query_=query, corpus_=corpus), case.k()
    distances, indices = full_sort(all_pairs(query, corpus, case.metric), k, query=query, **rules)
    # One that a pair lies on.
    found = distances[distances.isfinite() & (distances >= 0)]
    r = found[case.randrange(len(found))].item() if len(found) > 0 else 1.0
    expected = distances.masked_fill(distances > r, math.inf), indices.where(distances <= r, -1)
    assert_same(torch_knn.radius(query, corpus, r, k, case.metric, P, **rules), expected)


def knn_streamed(case):
    (query, corpus), k = case.pair(), case.k()
    parts = corpus.cpu().tensor_split(case.randint(1, 4), -2)
    found = torch_knn.knn_streamed(query, parts, k, case.metric, P)
    assert_same(found, full_sort(all_pairs(query, corpus, case.metric), k, query=query))


def pairwise_distance(case):
    x, y = case.pair()
    is_one = case.chance(0.3)
    got = torch_knn.pairwise_distance(x, None if is_one else y, case.metric, P)
    assert_accurate(got, x, x if is_one else y, case.metric, allowance=10)


def select_k(case):
    case.metric = "euclidean"
    rows = case.choice([(1,), (0,), (5,), (70,), (2, 9)])
    columns = case.randint(0, case.choice([70, 6000, 6000, 60_000 if rows < (6,) else 9]))
    lengths = torch.randint(0, columns + 1, case.choice([rows, rows[-1:]]), device=case.device)
    flags = case.chance(0.5), case.chance(0.5)
    check_select(case.rows(*rows, columns), case.k(), *flags, case.choice([None, lengths]))


def gradients(case):
    case.metric, case.kind = case.choice(METRICS), case.choice(["normal", "clusters", "spread"])
    sizes, width = (case.randint(1, 60), case.randint(9, 300)), case.width + 3
    inputs = [case.rows(size, width, dtype=torch.float64).requires_grad_() for size in sizes]
    distances, indices = torch_knn.knn(*inputs, case.randint(1, 9), case.metric, P)
    upstream = torch.randn_like(distances)
    torch.testing.assert_close(
        torch.autograd.grad(distances, inputs, upstream),
        torch.autograd.grad(pair_distances(*inputs, indices, case.metric), inputs, upstream),
    )


def farthest_points(case):
    case.metric, case.kind = "euclidean", "ties"
    x, count = case.rows(case.count() + 1, case.width + 1), case.randint(1, 30)
    mask = torch.rand(len(x), device=case.device) < 0.8
    mask[0] = True
    got = torch_knn.farthest_points(x, count, mask=mask).tolist()
    assert mask[got[0]]
    assert got == greedy(x.double(), got[0], count, mask)


def ivf_search(case):
    case.metric, case.kind = case.choice(PRODUCT_METRICS), case.choice(KINDS[:-1])
    n, m = case.sizes()
    query, rows = (case.rows(size + 1, case.width + 1, dtype=torch.float32) for size in (n, m))
    lists, storage = case.randint(1, min(len(rows), 20)), case.choice(STORAGES)
    index = torch_knn.IVFIndex.build(rows, lists, case.metric, storage, seed=case.randrange(99))
    rules = (
        {"corpus_mask": torch.rand(len(rows), device=case.device) < 0.6} if case.chance(0.3) else {}
    )
    check_search(index, rows, query, case.k(), case.randint(1, lists), **rules)


OPERATORS = [knn] * 7 + [knn_graph] * 4 + [radius] * 2 + [pairwise_distance] * 2
OPERATORS += [knn_streamed, select_k, gradients, farthest_points, ivf_search]


@pytest.mark.parametrize("first", range(0, CASES, RUN))
def test_random_cases_match_the_oracle(device, first):
    failures = []
    for seed in range(first, first + RUN):
        case = Case(seed, device)
        operator = case.choice(OPERATORS)
        try:
            with diagnostics.force_path(case.path):
                operator(case)
        except (AssertionError, RuntimeError) as error:
            failures.append(f"Seed {seed}, {operator.__name__} with {vars(case)}: {error}")
    assert not failures, "\n".join(failures)
