"""Huge tensors, many threads and streams, scarce memory, long runs and damaged files."""

import contextlib
import ctypes
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from devices import cuda_paths
from index_oracle import STORAGES, clustered
from oracle import assert_same
from scarce_memory import run_with_growing_room

import torch_knn
from torch_knn import UMAP, GraphIndex, IVFIndex, _storage, diagnostics
from torch_knn.umap._base import FORMAT as UMAP_FORMAT


@pytest.mark.cuda
@pytest.mark.gpu_memory(70)
class TestPast2To31Elements:
    def test_a_corpus(self):
        corpus = torch.randn(2**24 + 1000, 128, device="cuda", requires_grad=True)
        query = corpus.detach()[-32:] + 0.01
        for path in set(cuda_paths()) - {"spatial", "sweep"}:
            with diagnostics.force_path(path):
                found = torch_knn.knn(query, corpus, 1)
            assert found.indices.flatten().tolist() == list(range(len(corpus) - 32, len(corpus)))
        found.distances.sum().backward()
        assert corpus.grad[-32:].lt(0).all()

    def test_queries(self):
        query, corpus = (torch.randn(rows, 128, device="cuda") for rows in (2**24 + 1000, 200))
        expected = torch_knn.knn(query[-2000:], corpus, 2)
        for path in ("auto", "direct", "matrix"):
            with diagnostics.force_path(path):
                assert_same([part[-2000:] for part in torch_knn.knn(query, corpus, 2)], expected)

    @pytest.mark.parametrize("path", ["filter", "matrix"])
    def test_results(self, path):
        query, corpus = (torch.randn(rows, 9, device="cuda") for rows in (2**22 + 100, 600))
        with diagnostics.force_path(path):
            last = [part[-200:].clone() for part in torch_knn.knn(query, corpus, 512)]
        assert_same(last, torch_knn.knn(query[-200:], corpus, 512))

    @pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
    def test_a_matrix_and_selections_from_it(self, metric):
        x = torch.randn(47_000, 24, device="cuda")
        matrix = torch_knn.pairwise_distance(x, x, metric)
        p = 1 if metric == "manhattan" else 2
        torch.testing.assert_close(matrix[-9:], (x[-9:, None] - x).norm(p, 2), rtol=1e-4, atol=0)
        for k in (3, 200):
            found = torch_knn.select_k(matrix, k)
            assert_same([part[-9:] for part in found], torch_knn.select_k(matrix[-9:].clone(), k))

    def test_gathered_rows(self):
        values = torch.randn(1000, 64, device="cuda", dtype=torch.float16)
        indices = torch.randint(1000, (2**21 + 9, 16), device="cuda")
        assert torch.equal(torch_knn.gather_neighbors(values, indices)[-20:], values[indices[-20:]])

    def test_an_index(self):
        rows = torch.randn(2**24 + 100_000, 128, device="cuda")
        index = IVFIndex.build(rows, 256)
        ids = index.slot_ids[-300:]
        for path in ("direct", "filter"):
            with diagnostics.force_path(path):
                assert torch.equal(index.search(rows[ids], 1, 1).indices[:, 0], ids)


def search_with_gradient(x):
    x = x.detach().requires_grad_()
    found = torch_knn.knn_graph(x, 5)
    return [*found, *torch.autograd.grad(found.distances.sum(), x)]


WORK = {
    "exact": search_with_gradient,
    "many": lambda x: torch_knn.knn(x[: len(x) // 8], x, 200),
    "cloud": lambda x: torch_knn.knn_graph(x[:, :3], 40),
    "pairwise": lambda x: torch_knn.select_k(torch_knn.pairwise_distance(x[:1000], x), 9),
    "kmeans": lambda x: torch_knn.kmeans(x, 20, 3),
    "ivf": lambda x: IVFIndex.build(x).search(x, 5),
    "nn_descent": lambda x: torch_knn.nn_descent(x, 5, max_iter=2),
    "graph_index": lambda x: GraphIndex.build(x, 8).search(x[:50], 5),
    "umap": lambda x: [UMAP(n_epochs=5, random_state=0).fit_transform(x)],
}


@pytest.mark.usefixtures("deterministic")
def test_many_threads_and_streams_at_once(device):
    def run(job):
        work, x = job
        with torch.cuda.stream(torch.cuda.Stream() if x.is_cuda else None):
            return [part.detach().cpu() for part in work(x)]

    rows, rounds = (1200, 2) if device == "cpu" else (20_000, 6)
    jobs = [(work, clustered(rows + i, 32, device)) for i, work in enumerate(WORK.values())]
    expected = [run(job) for job in jobs]
    with ThreadPoolExecutor(16) as pool:
        torch.testing.assert_close(
            list(pool.map(run, jobs * rounds)), expected * rounds, rtol=0, atol=0
        )


@pytest.mark.cuda
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("name", WORK)
def test_running_out_of_memory_raises_and_leaves_nothing_behind(name):
    x = clustered(60_000, 64, "cuda")
    torch.cuda.reset_peak_memory_stats()
    expected = list(WORK[name](x))
    held = torch.cuda.memory_allocated()

    def check_nothing_is_held():
        assert torch.cuda.memory_allocated() == held

    step = (torch.cuda.max_memory_allocated() - held) // 8
    got = run_with_growing_room(lambda: WORK[name](x), step, check_nothing_is_held)
    torch.testing.assert_close(list(got), expected, rtol=0, atol=0)


def test_running_out_of_host_memory_raises():
    x = torch.randn(4, 2)
    for too_much in (
        lambda: torch_knn.knn(x, x, 2**50),
        lambda: torch_knn.pairwise_distance(x[:1].expand(2**26, 2)),
    ):
        with pytest.raises(RuntimeError, match="can't allocate memory"):
            too_much()
    assert torch_knn.knn(x, x, 1).indices.flatten().tolist() == [0, 1, 2, 3]


def host_bytes_in_use():
    """What malloc has handed out, in its heaps and as mappings."""
    library = ctypes.CDLL(None)
    if not hasattr(library, "mallinfo2"):
        pytest.skip("needs glibc 2.33")

    class Counts(ctypes.Structure):
        _fields_ = [("values", ctypes.c_size_t * 10)]

    library.mallinfo2.restype = Counts
    gc.collect()
    values = library.mallinfo2().values
    return values[4] + values[7]


def test_ten_thousand_training_steps_keep_memory_flat(device):
    x = clustered(64 if device == "cpu" else 1024, 8, device)
    encoder, index = torch.nn.Linear(8, 16).to(device), IVFIndex.build(clustered(200, 16, device))
    optimizer = torch.optim.SGD(encoder.parameters(), 1e-4)
    losses = [
        lambda z: torch_knn.knn_graph(z, 4).distances.mean(),
        lambda z: index.search(z, 4).distances.mean(),
        lambda z: torch_knn.select_k(torch_knn.pairwise_distance(z), 4).distances.mean(),
        lambda z: torch_knn.nn.UMAPLoss(5)(z, z[:, :2]),
    ]

    def memory_after(steps):
        for step in range(steps):
            optimizer.zero_grad()
            losses[step % len(losses)](encoder(x)).backward()
            optimizer.step()
        return host_bytes_in_use(), torch.cuda.memory_reserved() if x.is_cuda else 0

    settled, last = memory_after(400), memory_after(10_000)
    assert encoder.weight.isfinite().all()
    # One small block lost in each step of one loss would be more.
    assert last[0] - settled[0] < 64 << 10
    assert last[1] == settled[1]


def with_one_tensor_damaged(values, generator):
    """Changes a tensor of a file's values in place, or replaces it by one of another form."""
    places = [(values, name) for name in values]
    for holder, name in places:
        if isinstance(holder[name], dict):
            places += [(holder[name], inner) for inner in holder[name]]
    holder, name = generator.choice([p for p in places if isinstance(p[0][p[1]], torch.Tensor)])
    tensor, harm = holder[name], generator.randrange(8)
    if harm < 3 or tensor.numel() == 0:
        holder[name] = (tensor[1:], tensor.double(), tensor.flatten())[harm % 3]
        return values
    octets = tensor.view(-1).view(torch.uint8)
    for _ in range(generator.choice([1, 1, 20])):
        octets[generator.randrange(len(octets))] = generator.randrange(256)
    return values


def check_it_finds_only_its_own_rows(index, query):
    ids = index.slot_ids.tolist() if isinstance(index, IVFIndex) else range(len(index))
    assert set(index.search(query, 5).indices.flatten().tolist()) <= {-1, *ids}


@pytest.mark.parametrize("kind", [*STORAGES, "graph", "umap"])
def test_a_file_that_was_damaged_before_its_checksum_is_refused_or_harmless(device, kind, tmp_path):
    x, whole, damaged = clustered(300, 6, device), tmp_path / "whole", tmp_path / "damaged"
    if kind == "umap":
        UMAP(n_epochs=2).fit(x).save(whole)
    else:
        torch_knn.save_index(
            GraphIndex.build(x, 8) if kind == "graph" else IVFIndex.build(x, storage=kind), whole
        )
    label, generator, refused = "UMAP" if kind == "umap" else "torch_knn index", random.Random(0), 0
    version = UMAP_FORMAT if kind == "umap" else IVFIndex.FORMAT
    for _ in range(120):
        values = with_one_tensor_damaged(_storage.read(whole, label, version), generator)
        _storage.write(damaged, label, version, values)
        try:
            loaded = UMAP.load(damaged) if kind == "umap" else torch_knn.load_index(damaged, device)
        except ValueError:
            refused += 1
            continue
        if kind == "umap":
            assert loaded.transform(x[:9] + 0.1).shape == (9, 2)
            continue
        check_it_finds_only_its_own_rows(loaded, x[:40])
        if kind != "graph":
            with contextlib.suppress(RuntimeError):
                loaded.remove(loaded.add(x[:9]))
            check_it_finds_only_its_own_rows(loaded, x[:2])
    assert 0 < refused < 120
