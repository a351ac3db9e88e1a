"""select_k and merge_neighbors."""

import math
import weakref

import pytest
import torch
from oracle import assert_same, check_select

import torch_knn


@pytest.mark.sanitizer
@pytest.mark.parametrize("k", [1, 32, 33, 256, 500, 1024, 2048, 3000])
@pytest.mark.parametrize("kind", ["ascending", "descending", "equal", "normal"])
def test_a_long_row(device, k, kind):
    values = torch.randn(
        1, 300_001, device=device, dtype=torch.float64 if k in (32, 1024) else torch.float32
    )
    if kind != "normal":
        values = values.sort(descending=kind == "descending").values * (kind != "equal")
    check_select(values, k)


SPREADS = {
    "few ties": lambda values: (values * 200).round(),
    "many ties": lambda values: values.round(),
    "signed zeros": lambda values: values * (values.abs() > 0.01),
    "a few far ahead": lambda values: (values + 1000) * (values > -2.5),
    "one far behind": lambda values: values.index_fill(1, values.new_zeros(1).long(), 1e30),
    "wider than the dtype": lambda values: values * (torch.finfo(values.dtype).max / 6),
    "subnormal": lambda values: values * (torch.finfo(values.dtype).tiny / 64),
    "mostly missing": lambda values: values.masked_fill(values > -2, math.nan),
}


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("spread", SPREADS)
def test_a_large_k_however_the_values_are_spread(device, spread, dtype):
    for k, columns in [
        (33, 40),
        (100, 500),
        (1000, 1000),
        (1024, 5000),
        (2048, 4096),
        (2049, 2049),
        (5000, 9000),
    ]:
        values = SPREADS[spread](torch.randn(5, columns, device=device, dtype=dtype))
        check_select(values, k)
        check_select(values, k, largest=True)


@pytest.mark.parametrize(("dtype", "k"), [(torch.float32, 98_304), (torch.float64, 49_152)])
def test_the_largest_k_that_is_sorted_in_bands(device, dtype, k):
    check_select(torch.randn(20, 110_000, device=device, dtype=dtype), k)


def splitmix(state):
    """`mix_bits` of csrc/kernels/common/random.h."""
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


@pytest.mark.sanitizer
@pytest.mark.parametrize("shift", [-10, 10, math.nan])
def test_bands_do_not_trust_their_sample(device, shift):
    """The sampled columns are all ahead of the others, all behind, or missing."""
    values = torch.randn(5, 32 * 700, device=device)
    values[:, [32 * run + splitmix(run) % 32 for run in range(700)]] += shift
    check_select(values, 5000)


@pytest.mark.parametrize("k", [7, 40, 600, 2100])
def test_infinities_count_and_nan_does_not(device, k):
    values = torch.full((2300,), -math.nan, device=device)
    values[:5] = torch.tensor([math.inf, 0.0, -0.0, -math.inf, math.nan])
    assert torch_knn.select_k(values, k).indices[:5].tolist() == [3, 1, 2, 0, -1]
    assert torch_knn.select_k(values, k, largest=True).indices[:5].tolist() == [0, 1, 2, 3, -1]


def test_backward_scatters_without_keeping_the_matrix(device):
    source = torch.tensor([[3.0, 1, 2], [0, 5, 4]], device=device, requires_grad=True)
    matrix = source + 0
    storage = weakref.ref(matrix.untyped_storage())
    found = torch_knn.select_k(matrix, 3, exclude_diagonal=True)
    del matrix
    assert storage() is None
    upstream = torch.tensor([[1, 2, math.nan]] * 2, device=device)
    assert torch.autograd.grad(found.distances, source, upstream)[0].tolist() == [
        [0, 1, 2],
        [1, 0, 2],
    ]


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("k", [3, 200, 2100])
def test_lengths_out_of_range_give_nan(k):
    values = torch.randn(3, 2300, device="cuda")
    chosen = torch_knn.select_k(values, k, lengths=torch.tensor([-5, 2**40, 2300], device="cuda"))
    assert chosen.distances[:2].isnan().all()
    assert_same([part[2] for part in chosen], torch_knn.select_k(values[2], k))


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("k", [1, 9, 80])
def test_merged_searches_equal_one(device, k, largest):
    query, corpus = (torch.randint(0, 3, (2, n, 4), device=device).float() for n in (20, 60))
    query.requires_grad_()
    owner = torch.randint(0, 3, (60,), device=device)
    parts = [
        torch_knn.knn(query, corpus, k + i, corpus_mask=owner == i, largest=largest)
        for i in range(4)
    ]
    merged = torch_knn.merge_neighbors(*map(list, zip(*parts, strict=True)), k, largest)
    whole = torch_knn.knn(query, corpus, k, largest=largest)
    assert_same(merged, whole)
    torch.testing.assert_close(
        *(torch.autograd.grad(f.distances.sum(), query) for f in (merged, whole))
    )
