"""An index is one value: no tool, signal, thread or copy sees a mixture of two."""

import contextlib
import copy
import io
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from index_oracle import STORAGES, assert_unchanged, clustered, snapshot
from oracle import assert_same
from ranks import run_on_ranks
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from torch_knn import GraphIndex, IVFIndex

pytestmark = pytest.mark.torch_version


class Retriever(torch.nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.encode = index, torch.nn.Linear(6, 6)
        self.norm = torch.nn.BatchNorm1d(2, affine=False)

    def forward(self, x):
        return self.index(self.encode(x), 3).distances


def edited(device, count=700, seed=0, storage="float32"):
    """With spare slots, so that the next edits are small."""
    rows = clustered(count, 6, device, seed)
    index = IVFIndex.build(rows[:-1], storage=storage)
    index.add(rows[-1:])
    return index


def train_on_rank():
    rank = dist.get_rank()
    for index in (edited("cpu", seed=rank), GraphIndex.build(clustered(99, 6, "cpu", rank))):
        model = Retriever(index)
        model.norm.running_mean += rank
        before = snapshot(index)
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(3):
            wrapped(torch.randn(4, 6)).sum().backward()
            assert_unchanged(index, before)
            if isinstance(index, IVFIndex):
                index.add(torch.randn(1 + 400 * rank, 6))
                before = snapshot(index)
        assert model.norm.running_mean.eq(0).all()


def test_ddp_leaves_each_rank_its_index(tmp_path):
    run_on_ranks(train_on_rank, 2, tmp_path)


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_model_keeps_the_index_that_it_was_made_with(device, use_buffers):
    model = Retriever(edited(device)).to(device)
    # On CUDA, torch cannot average its count of batches.
    del model.norm
    before = snapshot(model.index)
    averaged = torch.optim.swa_utils.AveragedModel(model, use_buffers=use_buffers)
    for step in range(3):
        model.index.add(clustered(300, 6, device, step))
        averaged.update_parameters(model)
    assert_unchanged(averaged.module.index, before)


def test_a_functional_call_may_swap_the_index(device):
    model, other = (Retriever(edited(device, seed=seed)).to(device) for seed in (0, 1))
    x = clustered(5, 6, device)
    own = model(x)
    assert torch.equal(torch.func.functional_call(model, other.state_dict(), x), other(x))
    assert torch.equal(model(x), own)
    assert not list(model.index.buffers())


def test_ctrl_c_leaves_an_edit_done_or_undone():
    index, generator = edited("cpu", 3000), random.Random(0)
    held = dict(zip(range(3000), index.reconstruct(torch.arange(3000)), strict=True))
    handler_before, interrupts = signal.signal(signal.SIGALRM, signal.default_int_handler), 0
    for step in range(300):
        rows = clustered(generator.choice([1, 30, 300]), 6, "cpu", step)
        ids = torch.randperm(4000)[: len(rows)]
        try:
            signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-5, 2e-3))
            index.add(rows, ids)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            interrupts += 1
        if index.contains(ids[:1]) and index.reconstruct(ids[:1]).equal(rows[:1]):
            held.update(zip(ids.tolist(), rows, strict=True))
        assert index.ids().tolist() == sorted(held)
        assert index.reconstruct(torch.tensor([*held])).equal(torch.stack([*held.values()]))
    signal.signal(signal.SIGALRM, handler_before)
    IVFIndex(6).load_state_dict(index.state_dict())
    assert interrupts > 30


@pytest.mark.parametrize("form", ["eager", pytest.param("script", marks=pytest.mark.torchscript)])
@pytest.mark.parametrize("effort", [None, 1000])
def test_readers_see_the_index_before_or_after_an_edit(device, form, effort):
    """Two threads each add and remove groups of rows, which must be found whole or not at all."""
    index, ids = edited(device, 3000), torch.arange(3000, device=device)
    rows, is_done = index.reconstruct(ids), threading.Event()
    index = torch.jit.script(index) if form == "script" else index
    sizes = [7, 300]
    groups = [50 * (i + 1) + torch.rand(size, 6, device=device) for i, size in enumerate(sizes)]
    centres = torch.stack([group[0] for group in groups])
    if device == "cuda":
        torch.cuda.synchronize()

    def on_own_stream(work, *arguments):
        with torch.Stream(device) if device == "cuda" else contextlib.nullcontext():
            return work(*arguments)

    def edit(group):
        for step in range(40):
            added = index.add(group)
            if step % 10 == 9:
                index.rebuild()
            assert index.remove(added) == len(group)

    def read():
        while not is_done.is_set():
            assert index.search(rows[:200], 1, effort)[1].flatten().equal(ids[:200])
            counts = index.search(centres, 301, 1000)[0].lt(10).sum(1).tolist()
            assert all(count in (0, size) for count, size in zip(counts, sizes, strict=True))
            assert index.reconstruct(ids).equal(rows)

    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(on_own_stream, read) for _ in range(2)]
        try:
            list(pool.map(on_own_stream, [edit] * 2, groups))
        finally:
            is_done.set()
        for reader in readers:
            reader.result()
    assert index.ids().equal(ids)


def edit_in_every_way(index, device):
    index.add(clustered(2, 6, device, seed=5))
    index.remove(torch.arange(3, device=device))
    yield
    index.add(clustered(3, 6, device, seed=6), torch.arange(3, 6, device=device))
    yield
    index.add(clustered(400, 6, device, seed=7))
    index.remove(torch.arange(10, 20, device=device))
    yield


@pytest.mark.parametrize("storage", STORAGES)
def test_no_edit_changes_a_byte_of_a_state_dict(device, storage):
    index = edited(device, storage=storage)
    states = [(index.state_dict(), copy.deepcopy(index.state_dict()))]
    for _ in edit_in_every_way(index, device):
        states.append((index.state_dict(), copy.deepcopy(index.state_dict())))
    for state, copied in states:
        torch.testing.assert_close(state, copied, rtol=0, atol=0)


@pytest.mark.parametrize(
    "twin_of",
    [copy.copy, pytest.param(lambda index: torch.jit.script(index), marks=pytest.mark.torchscript)],
)
@pytest.mark.parametrize("twin_is_first", [False, True])
def test_copies_that_share_memory_go_their_own_ways(device, twin_of, twin_is_first):
    index = edited(device)
    pair = [index, twin_of(index)][:: -1 if twin_is_first else 1]
    models = [copy.deepcopy(index) for _ in pair]
    for step in range(6):
        rows = clustered(1, 6, device) + step / 100
        for each in (pair[step % 2], models[step % 2]):
            each.add(rows)
            each.remove(torch.tensor([step], device=device))
    for own, model in zip(pair, models, strict=True):
        assert torch.equal(own.ids(), model.ids())
        assert torch.equal(own.reconstruct(own.ids()), model.reconstruct(own.ids()))


@pytest.mark.parametrize("how", ["export", pytest.param("trace", marks=pytest.mark.torchscript)])
def test_a_captured_model_follows_no_edit(device, how):
    model, x = Retriever(edited(device)).to(device), clustered(700, 6, device)
    captured = (
        torch.jit.trace(model, x) if how == "trace" else torch.export.export(model, (x,)).module()
    )
    expected = model(x)
    for _ in edit_in_every_way(model.index, device):
        assert torch.equal(captured(x), expected)


def test_a_compiled_search_keeps_its_rows_for_backward(device):
    torch.compiler.reset()
    index, x = edited(device), clustered(5, 6, device, seed=1).requires_grad_()
    expected = torch.autograd.grad(index(x, 3).distances.sum(), x)
    found = torch.compile(index, backend="aot_eager", fullgraph=True)(x, 3)
    list(edit_in_every_way(index, device))
    index.rebuild()
    torch.testing.assert_close(torch.autograd.grad(found.distances.sum(), x), expected)


def test_small_edits_between_a_search_and_its_backward_copy_no_rows(device):
    index, x = edited(device, 5000), clustered(5, 6, device, seed=1).requires_grad_()
    address = index.codes.data_ptr()
    index.add(x)
    for _ in range(5):
        found = index(x, 3)
        index.remove(index.add(x))
        found.distances.sum().backward()
    assert index.codes.data_ptr() == address


@pytest.mark.torchscript
def test_a_trace_refuses_an_edit_and_moves_with_its_index(device):
    class Bank(Retriever):
        def forward(self, x):
            return self.index.add(x)

    x = clustered(5, 6, "cpu")
    with pytest.raises(RuntimeError, match="cannot record an edit"):
        torch.jit.trace(Bank(edited("cpu")), x)
    model = Retriever(edited("cpu"))
    traced = torch.jit.trace(model, x)
    assert "Tensor = prim::Constant" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced.to(device)(x.to(device)), model.to(device)(x.to(device)))


@pytest.mark.torchscript
def test_a_scripted_index_loads_whole_or_not_at_all(device):
    scripted, other = torch.jit.script(Retriever(edited(device))), Retriever(edited(device, 710, 1))
    before, x = copy.deepcopy(scripted.index.state_dict()), clustered(9, 6, device)
    with pytest.raises(RuntimeError, match="must have dim 6, got 7"):
        scripted.load_state_dict(Retriever(IVFIndex(7)).state_dict())
    torch.testing.assert_close(scripted.index.state_dict(), before, rtol=0, atol=0)
    scripted.load_state_dict(other.state_dict())
    assert_same(scripted.index.search(x, 3), other.index.search(x, 3))


@pytest.mark.torchscript
@pytest.mark.parametrize("build", [IVFIndex.build, GraphIndex.build])
def test_a_reloaded_script_that_refused_a_state_gives_no_wrong_answer(device, build):
    file, rows = io.BytesIO(), clustered(705, 6, device)
    index = build(rows[:700])
    torch.jit.save(torch.jit.script(index), file)
    reloaded = torch.jit.load(io.BytesIO(file.getvalue()))
    reloaded.search(rows, 3)
    with pytest.raises(RuntimeError, match="size mismatch"):
        reloaded.load_state_dict(build(rows).state_dict())
    with pytest.raises(RuntimeError, match="If load_state_dict has failed"):
        reloaded.search(rows, 3)
    reloaded.load_state_dict(index.state_dict())
    assert_same(reloaded.search(rows, 3), index.search(rows, 3))


@pytest.mark.filterwarnings("ignore:torch.distributed is .*unavailable or uninitialized")
@pytest.mark.parametrize("kind", [*STORAGES, "graph"])
@pytest.mark.parametrize("is_empty", [False, True])
def test_a_distributed_checkpoint_loads_into_any_index(device, kind, is_empty, tmp_path):
    rows = clustered(90, 6, device, seed=3)
    if kind == "graph":
        saved, fresh = GraphIndex.build(rows), GraphIndex.build(rows[: 0 if is_empty else 9])
    else:
        saved = edited(device, storage=kind)
        fresh = IVFIndex(6, storage=kind).to(device) if is_empty else edited(device, 700, 1, kind)
    dcp.save({"model": Retriever(saved).state_dict()}, checkpoint_id=tmp_path)
    model, before = Retriever(fresh), snapshot(fresh)
    state = {"model": model.state_dict()}
    dcp.load(state, checkpoint_id=tmp_path)
    assert_unchanged(fresh, before)
    model.load_state_dict(state["model"])
    assert_unchanged(fresh, snapshot(saved))


def test_a_state_dict_is_stored_as_plain_tensors(tmp_path):
    state = edited("cpu").state_dict()
    torch.save(state, tmp_path / "pickle")
    safetensors.torch.save_file(state, tmp_path / "safetensors")
    for stored in (
        torch.load(tmp_path / "pickle", weights_only=True),
        safetensors.torch.load_file(tmp_path / "safetensors"),
        copy.deepcopy(state),
    ):
        assert {type(part) for part in stored.values()} == {torch.Tensor}
        torch.testing.assert_close(stored, state, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is .*unavailable or uninitialized")
def test_a_distributed_checkpoint_loads_into_a_wrapped_model(tmp_path):
    saved, model = Retriever(edited("cpu")), Retriever(IVFIndex(6))
    dcp.save(get_model_state_dict(torch.compile(saved)), checkpoint_id=tmp_path)
    wrapped = torch.compile(model)
    state = get_model_state_dict(wrapped)
    dcp.load(state, checkpoint_id=tmp_path)
    set_model_state_dict(wrapped, state)
    assert_unchanged(model.index, snapshot(saved.index))


def test_a_moving_average_over_a_state_dict_leaves_the_index_alone(device):
    index = edited(device, storage="pq")
    before = snapshot(index)
    for part in index.state_dict().values():
        part.copy_(0.999 * part + 0.001 * part)
    assert_unchanged(index, before)
