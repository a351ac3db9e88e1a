"""What only a GPU can get wrong in an index."""

import functools
from functools import partial

import pytest
import torch
from index_oracle import STORAGES, assert_unchanged, clustered, snapshot
from oracle import assert_same
from scarce_memory import run_with_growing_room

import torch_knn
from torch_knn import GraphIndex, IVFIndex, diagnostics

pytestmark = pytest.mark.cuda


def test_many_queries_take_tensor_cores_and_few_do_not():
    rows = clustered(100_000, 64, "cuda")
    index = IVFIndex.build(rows)
    has_scan = torch.cuda.get_device_capability() >= (8, 0)
    with diagnostics.force_path("auto"):
        many = index.search(rows[:5000], 10)
        assert diagnostics.last_search().path == ("mma" if has_scan else "direct")
        assert_same(index.search(rows[:2], 10), [part[:2] for part in many])
        assert diagnostics.last_search().path == "direct"


@pytest.mark.parametrize("storage", ["float32", "float16"])
@pytest.mark.parametrize("width", [30, 128])
@pytest.mark.parametrize("rule", ["plain", "mask", "group"])
def test_the_scan_rules_out_most_rows(metric, storage, width, rule):
    """Measuring whole sets would give the right answer too, and so hide a broken scan."""
    rows, query = clustered(60_000, width, "cuda"), clustered(2000, width, "cuda", seed=1) / 2
    labels = torch.arange(len(rows), device="cuda") % 5
    options = {
        "mask": {"corpus_mask": labels == 0},
        "group": {"query_group": labels[:2000], "corpus_group": labels, "same_group": True},
    }.get(rule, {})
    index = IVFIndex.build(rows, 40, metric, storage)
    with diagnostics.force_path("filter"):
        for queries in (query, index.centroids.repeat(50, 1)):
            index.search(queries, 2, 5, **options)
            assert diagnostics.last_search().redone_queries < 400


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(("width", "k"), [(128, 10), (50, 100), (768, 300)])
def test_both_paths_agree_at_size(metric, storage, width, k):
    rows, query = clustered(60_000, width, "cuda"), clustered(3000, width, "cuda", seed=1)
    index = IVFIndex.build(rows, 40, metric, storage)
    with diagnostics.force_path("filter"):
        found = index.search(query, k, 5)
    with diagnostics.force_path("direct"):
        assert_same(found, index.search(query, k, 5))


@pytest.mark.parametrize("storage", [*STORAGES, "graph"])
@pytest.mark.parametrize("count", [1, 4000])
@pytest.mark.parametrize("is_live", [False, True])
def test_graph_replay(storage, count, is_live):
    """Capture fails if anything synchronises."""
    rows = clustered(50_000, 32, "cuda").requires_grad_()
    build = GraphIndex.build if storage == "graph" else partial(IVFIndex.build, storage=storage)
    index, mask = build(rows, metric="cosine"), rows[:, 0] > -2
    query = clustered(count, 32, "cuda", seed=1).requires_grad_()

    def step():
        found = index.search(query, 5, None, rows if is_live else None, mask)
        return found.indices, torch.autograd.grad(found.distances.sum(), query)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    query.detach().copy_(clustered(count, 32, "cuda", seed=2))
    graph.replay()
    torch.testing.assert_close(captured, step())


def test_scratch_is_bounded_however_skewed_the_lists_and_many_the_probes():
    rows = clustered(300_000, 16, "cuda")
    index = IVFIndex.build(rows[:2000] + 100, 500)
    index.add(rows, torch.arange(len(rows), device="cuda"))
    assert index.lists[1].max() > len(rows) / 4
    query, group = rows[:100_000], torch.arange(len(rows), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = index.search(query, 4, 500, query_group=group[:100_000], corpus_group=group)
    assert torch.cuda.max_memory_allocated() - before < 2**30
    assert_same(found, [part[:100_000] for part in torch_knn.knn_graph(rows, 4)])


@pytest.mark.parametrize("edit", ["add", "rebuild", "remove"])
def test_running_out_of_memory_leaves_the_index_as_it_was(edit):
    rows = clustered(200_000, 256, "cuda")
    index, ids = IVFIndex.build(rows), torch.arange(140_000, device="cuda")
    arguments = (ids,) if edit == "remove" else (rows[:50_000], ids[:50_000] * 7)
    before = snapshot(index)
    call = functools.partial(getattr(index, edit), *arguments)
    run_with_growing_room(call, 16 << 20, lambda: assert_unchanged(index, before))
    assert len(index) != len(rows)


@pytest.mark.parametrize("method", ["search", "add", "rebuild", "remove"])
def test_arguments_on_another_device_raise(method):
    rows = clustered(50, 4, "cpu")
    arguments = {"search": (rows, 1), "remove": (torch.arange(3),)}.get(method, (rows,))
    with pytest.raises(
        RuntimeError, match=r"must be on the device of the index \(cuda:0\), got cpu"
    ):
        getattr(IVFIndex.build(rows.cuda()), method)(*arguments)
