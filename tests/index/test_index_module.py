"""An index inside a model: casts, TorchScript, compile, export, and torch.func."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from index_oracle import STORAGES, assert_unchanged, clustered, snapshot
from oracle import assert_same, pair_distances
from programs import reloaded

from torch_knn import GraphIndex, IVFIndex

pytestmark = pytest.mark.torch_version


class Retriever(torch.nn.Module):
    def __init__(self, rows, kind="float32"):
        super().__init__()
        self.kind = kind
        self.rows = torch.nn.Parameter(rows.clone())
        is_graph = kind == "graph"
        self.index = (
            GraphIndex.build(rows, 5) if is_graph else IVFIndex.build(rows, 5, storage=kind)
        )

    def forward(self, x):
        live = self.index.search(x, 3, 2, self.rows, self.rows[:, 0] > -2)
        live = live.distances.sum(-1) + self.index(x, 3, corpus=self.rows).distances.sum(-1)
        stored = self.index(x, 2, recall=0.9)
        return live + stored.distances.sum(-1) + stored.indices.sum(-1)


@pytest.fixture(params=[*STORAGES, "graph"])
def model(request, device):
    torch.compiler.reset()
    return Retriever(clustered(120, 6, device), request.param)


def assert_acts_alike(transformed, model, device):
    def results(module, x):
        output = module(x)
        return output, torch.autograd.grad(output.sum(), [x, *module.parameters()])

    for count in (9, 70):
        x = clustered(count, 6, device, seed=count).requires_grad_()
        torch.testing.assert_close(results(transformed, x), results(model, x))


@pytest.mark.parametrize(
    "cast",
    [
        lambda model: model.half(),
        lambda model: model.double(),
        lambda model: model.to(torch.bfloat16),
        lambda model: model.type(torch.half),
    ],
)
def test_casting_a_model_leaves_its_index(model, cast):
    before = snapshot(model.index)
    assert cast(model).rows.dtype != torch.float32
    assert_unchanged(model.index, before)


@pytest.mark.torchscript
def test_a_scripted_model_searches_and_edits(model, device):
    assert len(torch.jit.script(model.index)) == 120
    scripted = reloaded(torch.jit.save, torch.jit.load, torch.jit.script(model))
    assert_acts_alike(scripted, model, device)
    rows = clustered(300, 6, device, seed=2)
    for index in () if model.kind == "graph" else (scripted.index, model.index):
        assert index.add(rows).tolist() == list(range(120, 420))
        assert index.remove(torch.arange(100, 200, device=device)) == 100
        index.rebuild()
        assert index.contains(index.ids()).tolist() == [True] * 320
    scripted = reloaded(torch.jit.save, torch.jit.load, scripted.half().cpu()).to(device)

    assert_same(scripted.index.search(rows, 4), model.index.search(rows, 4))
    model.index.load_state_dict(scripted.index.state_dict())
    assert len(model.index) == (120 if model.kind == "graph" else 320)


class Bank(torch.nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.index = IVFIndex.build(rows)

    def forward(self, x):
        before = self.index.search(x, 1).distances
        ids = self.index.add(x)
        after = self.index.search(x, 1).distances
        self.index.remove(ids)
        return before, after, self.index.search(x, 1).distances


@pytest.mark.parametrize("how", [pytest.param("script", marks=pytest.mark.torchscript), "compile"])
def test_edits_keep_their_place_among_searches(device, how):
    bank = Bank(clustered(100, 6, device))
    bank = torch.jit.script(bank) if how == "script" else torch.compile(bank, backend="aot_eager")
    for seed in range(1, 6):
        before, after, again = bank(clustered(4, 6, device, seed))
        assert before.gt(0).all()
        assert after.eq(0).all()
        assert torch.equal(again, before)


@pytest.mark.torchscript
def test_trace(model, device):
    traced = torch.jit.trace(model, torch.randn(5, 6, device=device))
    assert_acts_alike(reloaded(torch.jit.save, torch.jit.load, traced), model, device)


def test_compile(model, device):
    backend = "inductor" if model.kind == "float32" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    assert_acts_alike(compiled, model, device)


def test_a_growing_index_and_a_changing_k_do_not_recompile(device):
    torch.compiler.reset()
    index, query = IVFIndex.build(clustered(50, 6, device)), clustered(11, 6, device, seed=1)
    search = torch.compile(index, fullgraph=True, dynamic=True, backend="aot_eager")
    for step in range(4):
        index.add(clustered(100 * 2**step, 6, device, seed=step))
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same(search(query, 13 + step, 2 + step), index(query, 13 + step, 2 + step))


@pytest.mark.parametrize("form", ["plain", "strict", "decomposed"])
def test_export(model, device, form):
    shapes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(
        model, (torch.randn(5, 6, device=device),), dynamic_shapes=shapes, strict=form == "strict"
    )
    program = program.run_decompositions() if form == "decomposed" else program
    module = reloaded(torch.export.save, torch.export.load, program).module()
    assert_acts_alike(module, model, device)


@pytest.mark.parametrize("model", ["float32", "graph"], indirect=True)
def test_export_and_compile_may_take_turns(model, device):
    x = clustered(5, 6, device, seed=1)
    compiled, expected = torch.compile(model, backend="aot_eager", fullgraph=True), model(x)
    for strict in (False, True, False):
        assert torch.equal(compiled(x), expected)
        program = torch.export.export(model, (x,), strict=strict)
        assert torch.equal(program.module()(x), expected)
    assert torch.equal(compiled(x), expected)


def test_a_subclass_may_have_state_of_its_own():
    class Tagged(IVFIndex):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.tags, self.head = torch.nn.Buffer(torch.randn(3)), torch.nn.Linear(2, 2)

    rows = clustered(50, 6, "cpu")
    built, loaded = Tagged.build(rows), Tagged(6)
    loaded.load_state_dict(built.state_dict())
    torch.testing.assert_close(loaded.state_dict(), built.state_dict())
    assert_same(loaded(rows, 2), built(rows, 2))


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd, torch.func.hessian])
def test_func(model, device, transform):
    ids = torch.arange(120, device=device)
    stored = model.rows.detach() if model.kind == "graph" else model.index.reconstruct(ids)

    def ours(x):
        return model.index(x, 3).distances.sin().sum()

    def plain(x):
        return pair_distances(x, stored, model.index(x, 3).indices, "euclidean").sin().sum()

    batch = clustered(6, 6, device, seed=1).view(3, 2, 6)
    expected = torch.stack([transform(plain)(x) for x in batch])
    torch.testing.assert_close(torch.vmap(transform(ours))(batch), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mapped", range(3))
@pytest.mark.parametrize("effort", [None, 2])
def test_vmap_over_any_argument(model, device, mapped, effort):
    labels = torch.arange(120, device=device) % 3

    def search(query, group, mask):
        groups = {"query_group": group, "corpus_group": labels}
        return model.index(query, 3, effort, model.rows, mask, **groups).indices

    batches = [
        clustered(16, 6, device, seed=1).view(4, 4, 6),
        torch.randint(3, (4, 4), device=device),
        torch.rand(4, 120, device=device) < 0.5,
    ]

    def of_one(argument):
        return search(*[argument if i == mapped else batch[0] for i, batch in enumerate(batches)])

    expected = torch.stack([of_one(argument) for argument in batches[mapped]])
    assert torch.equal(torch.vmap(of_one)(batches[mapped]), expected)


@pytest.mark.usefixtures("several_threads")
def test_threads_may_search_at_once(device):
    rows = clustered(5000, 16, device)
    index = IVFIndex.build(rows)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda part: index.search(part, 5, 8).indices, rows.split(500)))
    assert torch.equal(torch.cat(parts), index.search(rows, 5, 8).indices)
