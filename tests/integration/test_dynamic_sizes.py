"""Results whose sizes depend on the data, under TorchScript, compilers and torch.func."""

import pytest
import torch
from programs import reloaded

import torch_knn
from torch_knn.compat import pytorch3d, torch_cluster

pytestmark = [
    pytest.mark.torch_version,
    pytest.mark.filterwarnings("ignore:A radius graph lost edges"),
]


class Potential(torch.nn.Module):
    def __init__(self, capacity: int | None = None):
        super().__init__()
        self.capacity = capacity
        self.cells = torch.nn.Parameter(2 * torch.eye(3) + 0.1 * torch.randn(3, 3, 3))

    def forward(self, x: torch.Tensor, batch: torch.Tensor):
        ptr = torch_knn.batch_to_ptr(batch, 3)
        found = torch_knn.neighbor_list(x, 1.5, ptr, self.cells, capacity=self.capacity)
        return found.vectors.sin().square().sum(1), found.j


class Ranges(torch.nn.Module):
    def forward(self, x: torch.Tensor, batch: torch.Tensor):
        ptr = torch_knn.batch_to_ptr(batch)
        found = torch_knn.range_search(x, x + 0.3, 1.5, query_ptr=ptr, corpus_ptr=ptr)
        return found.distances, found.indices


class DropIns(torch.nn.Module):
    def forward(self, x: torch.Tensor, batch: torch.Tensor):
        centres = torch_cluster.fps(x, batch, 0.4, False)
        y, batch_y = x[centres], batch[centres]
        edges = [
            torch_cluster.knn(x, y, 2, batch, batch_y),
            torch_cluster.knn_graph(x, 2, batch),
            torch_cluster.radius(x, y, 1.5, batch, batch_y, 3, ignore_same_index=True),
            torch_cluster.radius_graph(x, 1.5, batch),
        ]
        return x - y[torch_cluster.nearest(x, y, batch, batch_y)], torch.cat(edges, 1)


MODELS = {
    "pairs": Potential,
    "padded pairs": lambda: Potential(2000),
    "ranges": Ranges,
    "drop-ins": DropIns,
}


def inputs_of(rows, device):
    batch = torch.arange(rows, device=device) * (2 + rows % 2) // rows
    return torch.randn(rows, 3, device=device), batch


def results_of(model, x, batch):
    x = x.clone().requires_grad_()
    values, indices = model(x, batch)
    return values, indices, torch.autograd.grad(values.square().sum(), [x, *model.parameters()])


def exported(model, device):
    rows = torch.export.Dim.DYNAMIC
    return torch.export.export(model, inputs_of(11, device), dynamic_shapes=({0: rows}, {0: rows}))


def transformed(how, model, device):
    if how == "script":
        return reloaded(torch.jit.save, torch.jit.load, torch.jit.script(model))
    if how in ("aot_eager", "inductor"):
        torch.compiler.reset()
        return torch.compile(model, backend=how, fullgraph=True, dynamic=True)
    program = exported(model, device)
    program = program.run_decompositions() if how == "decomposed" else program
    return reloaded(torch.export.save, torch.export.load, program).module()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "how",
    [pytest.param("script", marks=pytest.mark.torchscript), "inductor", "export", "decomposed"],
)
@torch._dynamo.config.patch(error_on_recompile=True)
@torch.compiler.config.patch(force_disable_caches=True)
def test_they_give_eager_s_results(device, name, how):
    model = MODELS[name]().to(device)
    other = transformed(how, model, device)
    for rows in (13, 24):
        inputs = inputs_of(rows, device)
        torch.testing.assert_close(
            results_of(other, *inputs), results_of(model, *inputs), rtol=1e-4, atol=1e-4
        )


def test_aot_inductor(device, tmp_path):
    model, inputs = Potential().to(device), inputs_of(20, device)
    package = torch._inductor.aoti_compile_and_package(
        exported(model, device), package_path=str(tmp_path / "model.pt2")
    )
    torch.testing.assert_close(torch._inductor.aoti_load_package(package)(*inputs), model(*inputs))


@pytest.mark.parametrize("how", ["aot_eager", "export"])
def test_a_compiled_drop_in_still_refuses_an_unsorted_batch(device, how):
    x, batch = inputs_of(13, device)
    with pytest.raises(ValueError, match="batch must be sorted"):
        transformed(how, DropIns(), device)(x, batch.flip(0))


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("traced_items", [1, 2])
def test_a_traced_drop_in_takes_other_numbers_of_items(device, traced_items):
    def search(x, batch):
        y, batch_y = x[::2] + 0.1, batch[::2]
        return (
            torch_cluster.knn(x, y, 3, batch, batch_y),
            torch_cluster.radius(x, y, 1.0, batch, batch_y),
            torch_cluster.nearest(x, y, batch, batch_y),
        )

    x, rows = torch.randn(40, 3, device=device), torch.arange(40, device=device)
    traced = torch.jit.trace(search, (x[:20], rows[:20] * traced_items // 20))
    torch.testing.assert_close(traced(x, rows // 10), search(x, rows // 10))


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(("traced_rows", "rows"), [(4, 20), (20, 4)])
def test_a_traced_drop_in_takes_more_or_fewer_rows_than_k(device, traced_rows, rows):
    def search(x):
        nearest = pytorch3d.knn_points(x[None], -x[None], K=6)
        return torch_cluster.knn(x, -x, 6), torch_cluster.knn_graph(x, 6), *nearest[:2]

    x = torch.randn(20, 3, device=device)
    traced = torch.jit.trace(search, (x[:traced_rows],))
    torch.testing.assert_close(traced(x[:rows]), search(x[:rows]))


def test_a_batch_without_its_partner_compiles(device):
    x, batch = inputs_of(13, device)
    search = torch.compile(torch_cluster.knn, backend="aot_eager", fullgraph=True)
    assert torch.equal(search(x, -x, 2, 0 * batch), torch_cluster.knn(x, -x, 2))
    with pytest.raises(ValueError, match="must be given together"):
        search(x, -x, 2, batch)


class Clouds(torch.nn.Module):
    def forward(self, x, counts):
        samples, _ = pytorch3d.sample_farthest_points(x, None, counts)
        nearest = pytorch3d.knn_points(x, -x, K=4, return_nn=True)
        return samples, *nearest, pytorch3d.chamfer_distance(x, -x, weights=counts / 2)[0]


def test_exported_clouds_take_any_size(device):
    items, points = torch.export.Dim("items"), torch.export.Dim("points", min=2)
    inputs = [
        (torch.randn(*shape, 3, device=device), torch.arange(shape[0], device=device) + 2)
        for shape in ((2, 9), (5, 3))
    ]
    shapes = {0: items, 1: points}, {0: items}
    program = torch.export.export(Clouds(), inputs[0], dynamic_shapes=shapes)
    torch.testing.assert_close(program.module()(*inputs[1]), Clouds()(*inputs[1]))


def test_forces_compile_whole_with_a_capacity(device):
    model, (x, batch) = Potential(2000).to(device), inputs_of(13, device)

    def loss(x):
        return torch.func.grad(lambda x: model(x, batch)[0].sum())(x).square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    got, expected = (torch.autograd.grad(each(x), model.cells) for each in (compiled, loss))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_clouds_with_lengths_compile(device):
    def loss(x, lengths):
        samples, _ = pytorch3d.sample_farthest_points(x, lengths, 4)
        near = pytorch3d.ball_query(samples, x, None, lengths, 3, 1.0).dists.sum()
        return near + pytorch3d.chamfer_distance(samples, x, None, lengths)[0]

    inputs = torch.randn(2, 9, 3, device=device), torch.tensor([5, 9], device=device)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), loss(*inputs))


@pytest.mark.parametrize("name", ["pairs", "ranges"])
def test_hessians(device, name):
    model = MODELS[name]().to(device, torch.float64)
    x, batch = inputs_of(7, device)

    def energy(x):
        return model(x, batch)[0].sum()

    expected = torch.autograd.functional.hessian(energy, x.double())
    assert expected.abs().max() > 0.1
    torch.testing.assert_close(torch.func.hessian(energy)(x.double()), expected)
    torch.testing.assert_close(torch.func.jacrev(torch.func.grad(energy))(x.double()), expected)


def test_vmap_needs_a_capacity(device):
    x = torch.randn(3, 8, 2, device=device)
    got = torch.vmap(lambda x: torch_knn.neighbor_list(x, 1.0, capacity=60).vectors)(x)
    expected = [torch_knn.neighbor_list(item, 1.0, capacity=60).vectors for item in x]
    assert torch.equal(got, torch.stack(expected))
    with pytest.raises(RuntimeError, match="neighbor_list needs a capacity under vmap"):
        torch.vmap(lambda x: torch_knn.neighbor_list(x, 1.0).vectors)(x)
