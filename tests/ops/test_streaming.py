import pytest
import torch
from oracle import P, assert_same

import torch_knn
from torch_knn import knn_streamed

SIZES = [0, 3, 40, 0, 1, 56]


@pytest.mark.parametrize("k", [0, 5, 120])
def test_host_parts_give_what_one_search_does(device, real_metric, k):
    query, corpus = torch.randn(2, 9, 4).round().to(device), torch.randn(100, 4).round()
    corpus[7] = torch.nan
    found = knn_streamed(query, iter(corpus.split(SIZES)), k, real_metric, P)
    assert_same(found, torch_knn.knn(query, corpus.to(device), k, real_metric, P))


@pytest.mark.parametrize("batch", [(), (3,), (2, 1)])
@pytest.mark.parametrize("k", [4, 120])
def test_gradients_reach_the_query_and_the_parts(device, metric, batch, k):
    query = torch.randn(3, 9, 5, dtype=torch.float64, device=device, requires_grad=True)
    corpus = torch.randn(*batch, 100, 5, dtype=torch.float64, requires_grad=True)
    found = knn_streamed(query, corpus.split(SIZES, -2), k, metric)
    expected = torch_knn.knn(query, corpus.to(device), k, metric)
    assert_same(found, expected)
    upstream = torch.randn_like(found.distances)
    torch.testing.assert_close(
        *(
            torch.autograd.grad(each.distances, (query, corpus), upstream)
            for each in (found, expected)
        )
    )


def test_a_later_part_alone_may_want_a_gradient(device):
    query, parts = torch.randn(20, 3, device=device), list(torch.randn(3, 30, 3, device=device))
    parts[1] = parts[1].half().requires_grad_()
    found, expected = knn_streamed(query, parts, 4), torch_knn.knn(query, torch.cat(parts), 4)
    assert_same(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.distances.sum(), parts[1]) for each in (found, expected))
    )


@pytest.mark.parametrize("wants_gradient", [False, True])
def test_the_source_may_refill_its_buffer(device, wants_gradient):
    query = torch.randn(300, 32, device=device, requires_grad=wants_gradient)
    corpus = torch.randn(8, 20_000, 32)
    buffer = torch.empty(20_000, 32, pin_memory=device == "cuda")
    found = knn_streamed(query, (buffer.copy_(part) for part in corpus), 5)
    assert_same(found, torch_knn.knn(query, corpus.flatten(0, 1).to(device), 5))


def test_transposed_parts_with_gaps_are_whole_when_searched(device):
    query, corpus = torch.randn(3, 64, device=device), torch.randn(64, 200_000).T
    expected = torch_knn.knn(query, corpus.to(device), 5)
    for parts in range(2, 8):
        assert_same(knn_streamed(query, corpus.tensor_split(parts), 5), expected)


def test_no_parts_give_padding(device):
    distances, indices = knn_streamed(torch.zeros(3, 2, device=device), [], 2)
    assert distances.isposinf().all()
    assert indices.tolist() == [[-1, -1]] * 3


@pytest.mark.cuda
@pytest.mark.parametrize("wants_gradient", [False, True])
def test_the_device_holds_few_parts_at_a_time(wants_gradient):
    query = torch.randn(2000, 64, device="cuda", requires_grad=wants_gradient)
    part = torch.randn(2**18, 64).pin_memory()

    def peak(parts):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        with torch.cuda.stream(torch.cuda.Stream()):
            knn_streamed(query, [part] * parts, 3, "manhattan")
        # Unlike the allocated bytes, these count a freed part until its stream is done with it.
        return torch.cuda.memory_stats()["active_bytes.all.peak"]

    assert peak(30) - peak(1) < 2.5 * part.nbytes


@pytest.mark.cuda
def test_calls_reuse_the_memory_of_earlier_ones():
    query, part = torch.randn(100, 64, device="cuda"), torch.randn(2**17, 64)

    def reserved_after(calls):
        for _ in range(calls):
            knn_streamed(query, [part] * 3, 3)
            torch.cuda.synchronize()
        return torch.cuda.memory_reserved()

    torch.cuda.empty_cache()
    settled = reserved_after(3)
    assert reserved_after(20) <= settled + part.nbytes


@pytest.mark.cuda
def test_device_parts_serve_a_host_query():
    query, corpus = torch.randn(9, 4), torch.randn(100, 4)
    assert_same(knn_streamed(query, corpus.cuda().split(30), 3), torch_knn.knn(query, corpus, 3))


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        (torch.zeros(4, 2), "chunks must be an iterable of parts"),
        ([torch.zeros(4, 2), [[0, 0]]], "chunks must hold tensors, got list as part 1"),
        ([torch.zeros(4, 2), torch.zeros(4, 3)], "part 1 of chunks.*columns"),
        ([torch.zeros(4, 2), torch.zeros(2, 4, 2)], "one batch shape.*in part 1"),
        ([torch.zeros(4, 2), torch.zeros(4, 2).double()], "working dtype.*float64.*in part 1"),
    ],
)
def test_bad_parts_are_named(chunks, message):
    with pytest.raises(RuntimeError, match=message):
        knn_streamed(torch.zeros(3, 2), chunks, 2)


def test_bad_arguments_use_up_no_part():
    chunks = iter([torch.zeros(4, 2)])
    with pytest.raises(RuntimeError, match="metric must be one of"):
        knn_streamed(torch.zeros(3, 2), chunks, 2, "nearest")
    assert len(list(chunks)) == 1
