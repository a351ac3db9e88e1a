"""Global modes, threads and instruction sets change nothing."""

import os
import subprocess
import sys

import pytest
import torch
from oracle import assert_same, check_knn

import torch_knn
from torch_knn import diagnostics

pytestmark = pytest.mark.torch_version


def test_autocast_and_reduced_matmul_precision(backend, metric):
    x, temperature = torch.randn(400, 48, device=backend), torch.tensor(3.0)
    expected = torch_knn.knn_graph(x, 5, metric)
    weights = torch_knn.neighbor_weights(expected.distances, temperature)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(backend, torch.bfloat16):
            assert_same(torch_knn.knn_graph(x, 5, metric), expected)
            assert torch.equal(torch_knn.neighbor_weights(expected.distances, temperature), weights)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("rows", [2049, 2700, 3100])
@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.usefixtures("several_threads")
def test_a_cpu_self_search_shares_pairs_between_threads(metric, rows, largest):
    x = torch.randint(0, 3, (rows, 40)).float().cumsum(0).div(50).floor()
    x[5], x[700], x[-1] = 0, torch.nan, 1e30
    mask, group = torch.rand(rows) < 0.9, torch.arange(rows) % 7
    labels = {"query_mask": mask, "corpus_mask": mask, "query_group": group, "corpus_group": group}
    with diagnostics.force_path("filter"):
        shared = torch_knn.knn(x, x, 9, metric, largest=largest, **labels)
    assert_same(shared, torch_knn.knn(x, x.clone(), 9, metric, largest=largest, **labels))


def test_inference_mode(device):
    with torch.inference_mode():
        x = torch.randn(50, 4, device=device)
        inside = check_knn(x, x, 3)
    assert_same(torch_knn.knn(x, x, 3), inside)


def test_the_global_generator_is_left_alone(device):
    x, generator = torch.randn(300, 4, device=device), torch.get_device_module(device)
    state = torch.get_rng_state if device == "cpu" else generator.get_rng_state
    before = state()
    torch_knn.knn_graph(x, 3)
    assert torch.equal(state(), before)


def test_lazily_negated_input(device):
    x = torch.randn(20, 4, device=device)
    negated = torch.complex(x, x).conj().imag
    assert_same(torch_knn.knn(negated, x, 3), torch_knn.knn(-x, x, 3))


@pytest.mark.parametrize("queries", [3, 40, 700])
def test_the_thread_count_changes_no_bit(metric, queries):
    query, corpus = (
        torch.randn(queries, 40, requires_grad=True),
        torch.randn(9000, 40, requires_grad=True),
    )
    results = []
    for threads in (1, 3, 8):
        torch.set_num_threads(threads)
        found = torch_knn.knn(query, corpus, 20, metric)
        results.append([*found, *torch.autograd.grad(found.distances.sum(), (query, corpus))])
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


SEARCH_SAVED_ROWS = """
import sys, torch, torch_knn
x = torch.load(sys.argv[1])
metrics = "euclidean", "cosine", "inner_product"
results = [tuple(torch_knn.knn_graph(y, 7, m)) for m in metrics for y in (x, x.double())]
torch.save(results, sys.argv[2])
"""


def test_every_instruction_set_gives_the_same_bits(tmp_path):
    names = ["default", "avx2", "avx512"]
    best = torch.backends.cpu.get_cpu_capability().lower()
    if best not in names[1:]:
        pytest.skip("this CPU has one instruction set")
    torch.save(torch.randn(500, 301), tmp_path / "x")
    results = []
    for name in names[: names.index(best) + 1]:
        command = [sys.executable, "-c", SEARCH_SAVED_ROWS, tmp_path / "x", tmp_path / name]
        subprocess.run(command, env=os.environ | {"ATEN_CPU_CAPABILITY": name}, check=True)
        results.append(torch.load(tmp_path / name))
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


@pytest.mark.parametrize(("queries", "expected"), [(1, "direct"), (100, "filter")])
def test_the_cpu_filters_when_it_pays(queries, expected):
    with diagnostics.force_path("auto"):
        torch_knn.knn(torch.randn(queries, 8), torch.randn(2000, 8), 3)
    assert diagnostics.last_search().path == expected
