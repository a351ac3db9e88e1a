"""TorchScript, torch.compile, export and torch.func give eager's results."""

import pytest
import torch
from oracle import P, assert_same, pair_distances
from programs import reloaded

import torch_knn
from torch_knn.compat import pytorch3d, torch_cluster

pytestmark = [pytest.mark.torch_version, pytest.mark.usefixtures("compile_afresh")]


class Regressor(torch.nn.Module):
    """Uses every differentiable operator."""

    def __init__(self):
        super().__init__()
        self.keys = torch.nn.Parameter(torch.randn(40, 6))
        self.values = torch.nn.Parameter(torch.randn(40, 2))
        self.temperature = torch.nn.Parameter(torch.tensor(0.7))
        self.search = torch_knn.nn.KNN(4)
        self.graph = torch_knn.nn.KNNGraph(3, "cosine")
        self.umap_loss = torch_knn.nn.UMAPLoss(4, seed=3)
        self.index = torch_knn.IVFIndex.build(self.keys, 4)
        self.walk = torch_knn.GraphIndex.build(self.keys, 4)

    def forward(self, x):
        found = self.search(x, self.keys, corpus_mask=self.keys[:, 0] > -1)
        weights = torch_knn.neighbor_weights(found.distances, self.temperature)
        values = torch_knn.gather_neighbors(self.values, found.indices)
        labels = torch_knn.gather_neighbors(self.values[:, 0], found.indices, 0.5)
        spread = torch_knn.neighbor_distance(x, x, self.graph(x).indices, "sqeuclidean")
        placed = torch_knn.umap.transform(found.distances, found.indices, self.values, 1.5, 0.9)
        losses = self.umap_loss(x, x[:, :3]) + torch_knn.umap.edge_loss(x, -x, 1.5, 0.9, seed=1)
        voted = (weights[..., None] * values).sum((-1, -2)) + labels.sum(-1)
        matrix = torch_knn.pairwise_distance(x, self.keys, "minkowski", 3.0)
        near = torch_knn.radius(x, self.keys[:20], 1.5, 3, "correlation")
        far = torch_knn.select_k(matrix[:, 20:], 2)
        merged = torch_knn.merge_neighbors(
            [near.distances, far.distances], [near.indices, far.indices + 20], 2
        )
        placed = placed + torch_knn.umap.embed(x.double(), 4, anchor=x[:, :2].double()).float()
        losses = losses + x[torch_knn.farthest_points(x, 2, seed=0)].sum()
        voted = voted + self.index(x, 2, 2).distances.sum(-1) + torch_knn.kmeans(x, 2).labels
        voted = voted + (torch_knn.nn_descent(x, 2).distances + self.walk(x, 2).distances).sum(-1)
        voted = voted + torch_knn.softmin(x, self.keys, self.temperature, bias=self.values[:, 0])
        placed = placed + torch_knn.aggregate_neighbors(self.values, found.indices, weights, "mean")
        placed = placed + torch_knn.aggregate_neighbors(self.values, found.indices, None, "max")
        return voted + spread.mean(-1) + placed.sum(-1) + merged.distances.sum(-1) + losses


def outputs_and_gradients(model, x):
    x = x.clone().requires_grad_()
    output = model(x)
    parameters = [value for _, value in sorted(model.named_parameters())]
    return [output, *torch.autograd.grad(output.square().sum(), [x, *parameters])]


def assert_acts_alike(transformed, model, device, sizes=(9, 17, 30)):
    for rows in sizes:
        x = torch.randn(rows, 6, device=device)
        torch.testing.assert_close(
            outputs_and_gradients(transformed, x),
            outputs_and_gradients(model, x),
            rtol=1e-4,
            atol=1e-4,
        )


@pytest.fixture
def model(device):
    return Regressor().to(device)


@pytest.mark.torchscript
def test_script(model, device):
    assert_acts_alike(
        reloaded(torch.jit.save, torch.jit.load, torch.jit.script(model)), model, device
    )


@pytest.mark.torchscript
def test_trace(model, device):
    traced = torch.jit.trace(model, torch.randn(5, 6, device=device))
    assert_acts_alike(reloaded(torch.jit.save, torch.jit.load, traced), model, device)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_compile(model, device):
    assert_acts_alike(torch.compile(model, fullgraph=True, dynamic=True), model, device)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_changing_k_or_seed_does_not_recompile(device):
    compiled = torch.compile(torch_knn.knn_graph, backend="aot_eager", fullgraph=True, dynamic=True)
    for items, rows, k in [(3, 20, 7), (4, 31, 9), (2, 6, 40)]:
        x = torch.randn(items, rows, 5, device=device)
        mask = x[..., 0] > -1
        assert_same(compiled(x, k, mask=mask, seed=k + 50), torch_knn.knn_graph(x, k, mask=mask))


@pytest.mark.parametrize(
    "search",
    [
        lambda x, r: torch_knn.radius(x, -x, r, 6),
        lambda x, r: torch_knn.radius_graph(x, r, 6),
        lambda x, r: torch_knn.range_search(x, -x, r),
        lambda x, r: torch_knn.neighbor_list(x, r),
        lambda x, r: torch_cluster.radius(x, -x, r),
        lambda x, r: torch_cluster.radius_graph(x, r),
        lambda x, r: pytorch3d.ball_query(x[None], x[None], K=6, radius=r),
    ],
    ids=[
        "radius",
        "radius_graph",
        "range_search",
        "neighbor_list",
        "cluster-radius",
        "cluster-radius_graph",
        "ball_query",
    ],
)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True)
def test_a_changing_radius_recompiles_once(device, search, backend):
    x = torch.randn(40, 3, device=device)
    compiled = torch.compile(search, backend=backend, fullgraph=True)
    for step in range(12):
        r = 0.3 + step / 7
        torch.testing.assert_close(compiled(x, r), search(x, r), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("columns", [slice(None), 0], ids=["rows", "values"])
def test_a_memory_bank_may_be_overwritten_after_a_gather(device, backend, is_inside, columns):
    def step(x, bank):
        indices = torch_knn.knn(x.detach(), bank, 3).indices
        loss = (torch_knn.gather_neighbors(bank[:, columns], indices) * x[:, None, columns]).sum()
        if is_inside:
            bank[: len(x)] = x.detach()
        return loss

    x, start = torch.randn(8, 4, device=device), torch.randn(10, 4, device=device)
    gradients = []
    for function in (step, torch.compile(step, backend=backend, fullgraph=True)):
        live, bank = x.clone().requires_grad_(), start.clone()
        loss = function(live, bank)
        bank.normal_()
        gradients.append(torch.autograd.grad(loss, live))
    torch.testing.assert_close(*gradients)


def test_compiled_autograd(model, device):
    x = torch.randn(9, 6, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    loss = model(x).sum()
    captures = torch._dynamo.utils.counters["compiled_autograd"]["captures"]
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    assert torch._dynamo.utils.counters["compiled_autograd"]["captures"] > captures
    torch.testing.assert_close(x.grad, expected)


def exported(model, device):
    shapes = ({0: torch.export.Dim("rows")},)
    return torch.export.export(model, (torch.randn(5, 6, device=device),), dynamic_shapes=shapes)


@pytest.mark.parametrize("decomposed", [False, True])
def test_export(model, device, decomposed):
    program = exported(model, device)
    if decomposed:
        program = program.run_decompositions()
    assert_acts_alike(
        reloaded(torch.export.save, torch.export.load, program).module(), model, device
    )


class Returning(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "function",
    [
        torch_knn.nn.KNNGraph(3),
        lambda x: torch_knn.kmeans(x, 2),
        lambda x: torch_knn.umap.fuzzy_graph(*torch_knn.knn_graph(x, 3)),
        lambda x: pytorch3d.knn_points(x[None], x[None], K=2),
    ],
    ids=["Neighbors", "KMeans", "FuzzyGraph", "KNN"],
)
def test_a_program_that_returns_a_named_tuple_is_saved(function):
    program, x = exported(Returning(function), "cpu"), torch.randn(9, 6)
    got = reloaded(torch.export.save, torch.export.load, program).module()(x)
    assert type(got) is type(function(x))
    torch.testing.assert_close(got, function(x))


class Lookup(torch.nn.Module):
    def forward(self, query, bank):
        return torch_knn.gather_neighbors(bank, torch_knn.knn(query, bank, 2).indices, 7)


def test_a_symbolic_corpus_may_turn_out_empty(device):
    query, bank = torch.randn(4, 3, device=device), torch.randn(6, 3, device=device)
    expected = torch.full((4, 2, 3), 7.0, device=device)
    program = torch.export.export(
        Lookup(), (query, bank), dynamic_shapes=(None, {0: torch.export.Dim("rows")})
    )
    assert torch.equal(program.run_decompositions().module()(query, bank[:0]), expected)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(lambda live: Lookup()(query, bank[live]), fullgraph=True)
        assert torch.equal(compiled(bank[:, 0] > 99), expected)


def test_aot_inductor(model, device, tmp_path):
    package = torch._inductor.aoti_compile_and_package(
        exported(model, device), package_path=str(tmp_path / "model.pt2")
    )
    x = torch.randn(13, 6, device=device)
    torch.testing.assert_close(torch._inductor.aoti_load_package(package)(x), model(x))


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.grad,
        torch.func.jacrev,
        torch.func.jacfwd,
        torch.func.hessian,
        lambda f: torch.func.jacrev(torch.func.jacrev(f)),
        lambda f: torch.func.jacfwd(torch.func.jacfwd(f)),
        lambda f: torch.func.jacrev(torch.func.jacfwd(f)),
    ],
    ids=["grad", "jacrev", "jacfwd", "hessian", "rev-rev", "fwd-fwd", "rev-fwd"],
)
def test_func_derivatives(device, real_metric, transform):
    metric = real_metric

    def ours(x):
        matrix = torch_knn.pairwise_distance(x[:2], x[2:], metric, P)
        searched = torch_knn.knn(x[:2], x[2:], 3, metric, P).distances
        return (searched.sin() + torch_knn.select_k(matrix, 3).distances.sin()).sum() / 2

    def plain(x):
        indices = torch_knn.knn(x[:2], x[2:], 3, metric, P).indices
        return pair_distances(x[:2], x[2:], indices, metric).sin().sum()

    batch = torch.randn(2, 7, 4, device=device, dtype=torch.float64)
    expected = torch.stack([transform(plain)(x) for x in batch])
    torch.testing.assert_close(transform(ours)(batch[0]), expected[0])
    torch.testing.assert_close(torch.vmap(transform(ours))(batch), expected)


def assert_maps_like_a_loop(function, arguments, mapped):
    """Maps over each argument in `mapped`, along its last dimension."""
    given = [a if i in mapped else a[..., 0] for i, a in enumerate(arguments)]
    got = torch.vmap(function, tuple(-1 if i in mapped else None for i in range(len(given))))(
        *given
    )
    loop = [
        function(*[a[..., j if i in mapped else 0] for i, a in enumerate(arguments)])
        for j in range(3)
    ]
    torch.testing.assert_close(list(got), [torch.stack(parts) for parts in zip(*loop, strict=True)])


@pytest.mark.parametrize("mapped", [{0}, {1}, {0, 1}, {2}, {3}, {0, 1, 2, 3}], ids=str)
@pytest.mark.parametrize("ragged", [False, True])
def test_vmap_over_any_argument(device, mapped, ragged):
    batch = () if ragged else (2,)
    ptr = torch.tensor([0, 2, 5], device=device) if ragged else None

    def function(query, corpus, mask, group):
        def loss(query, corpus):
            found = torch_knn.knn(
                query, corpus, 2, "euclidean", 2.0, ptr, ptr, None, mask, group[:5], group
            )
            weights = torch_knn.neighbor_weights(found.distances, torch.tensor(2.0))
            again = torch_knn.neighbor_distance(query, corpus, found.indices).nan_to_num(posinf=0)
            return (weights * again * torch_knn.gather_neighbors(group, found.indices)).sum()

        graph = torch_knn.knn_graph(corpus, 2, mask=mask, group=group)
        spread = torch.func.grad(lambda x: torch_knn.knn_graph(x, 2, group=group).distances.sum())
        return *graph, spread(corpus), *torch.func.grad(loss, (0, 1))(query, corpus)

    arguments = [
        torch.randn(*batch, 5, 4, 3, device=device),
        torch.randn(8, 4, 3, device=device),
        torch.rand(8, 3, device=device) < 0.8,
        torch.randint(0, 4, (8, 3), device=device),
    ]
    assert_maps_like_a_loop(function, arguments, mapped)


def test_vmap_over_no_items(device):
    ptr, x = torch.tensor([0, 2, 5], device=device), torch.randn(0, 5, 3, device=device)
    found = torch.vmap(lambda item: torch_knn.knn_graph(item, 2, ptr=ptr))(x)
    assert found.distances.shape == found.indices.shape == (0, 5, 2)
