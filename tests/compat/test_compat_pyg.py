"""PyTorch Geometric as a client. CI also runs 2.7, which is hooked in another way."""

import pytest
import torch

from torch_knn.compat import torch_cluster as cluster

# PyG scripts a class as it is imported.
pytestmark = pytest.mark.torchscript


@pytest.fixture(scope="module")
def pyg():
    package = pytest.importorskip("torch_geometric")
    cluster.install()
    cluster.install()
    return package


def shapes(count, device):
    """Clouds of uneven size, on a sphere or on a disc."""
    labels = torch.arange(count) % 2
    batch = torch.arange(count).repeat_interleave(torch.randint(40, 70, (count,)))
    points = torch.nn.functional.normalize(torch.randn(len(batch), 3))
    points[:, 2] *= labels[batch]
    return points.to(device), batch.to(device), labels.to(device)


def perceptron(inputs, outputs):
    return torch.nn.Sequential(
        torch.nn.Linear(inputs, 16), torch.nn.ReLU(), torch.nn.Linear(16, outputs)
    )


def accuracy_after_training(layers, classify, device):
    optimizer = torch.optim.Adam(layers.to(device).parameters(), lr=0.02)
    for _ in range(40):
        points, batch, labels = shapes(8, device)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(classify(points, batch), labels).backward()
        optimizer.step()
    assert all(parameter.grad is not None for parameter in layers.parameters())
    points, batch, labels = shapes(40, device)
    return (classify(points, batch).argmax(1) == labels).float().mean()


def test_dynamic_edge_conv_trains(pyg, device):
    layers = torch.nn.ModuleList(
        [pyg.nn.DynamicEdgeConv(perceptron(6, 8), 6), pyg.nn.DynamicEdgeConv(perceptron(16, 2), 6)]
    )

    def classify(points, batch):
        return pyg.nn.global_mean_pool(layers[1](layers[0](points, batch), batch), batch)

    assert accuracy_after_training(layers, classify, device) > 0.95


def test_set_abstraction_trains(pyg, device):
    layer = pyg.nn.PointNetConv(perceptron(3, 2), add_self_loops=False)

    def classify(points, batch):
        centres = pyg.nn.fps(points, batch, ratio=0.25)
        edges = pyg.nn.radius(points, points[centres], 0.8, batch, batch[centres], 16).flip(0)
        return pyg.nn.global_mean_pool(
            layer(None, (points, points[centres]), edges), batch[centres]
        )

    assert accuracy_after_training(layer, classify, device) > 0.95


def test_its_functions_give_our_results(pyg, device):
    x, batch, _ = shapes(3, device)
    y, of_y = x[:70:3] + 0.1, batch[:70:3].contiguous()
    for name, arguments in {
        "knn": (x, y, 3, batch, of_y),
        "knn_graph": (x, 3, batch),
        "radius": (x, y, 0.7, batch, of_y, 4),
        "radius_graph": (x, 0.7, batch, False, 4),
        "nearest": (y, x, of_y, batch),
        "fps": (x, batch, 0.3, False),
    }.items():
        assert torch.equal(getattr(pyg.nn, name)(*arguments), getattr(cluster, name)(*arguments))


def test_its_other_users_of_neighbours_run(pyg, device):
    x, batch, _ = shapes(2, device)
    gravnet, xconv = (
        pyg.nn.GravNetConv(3, 5, 2, 4, k=3),
        pyg.nn.XConv(3, 5, 3, 4, hidden_channels=2),
    )
    assert gravnet.to(device)(x, batch).shape == xconv.to(device)(x, x, batch).shape == (len(x), 5)
    torch.testing.assert_close(pyg.nn.knn_interpolate(x, x, x, batch, batch, k=1), x)
    assert pyg.transforms.KNNGraph(4)(pyg.data.Data(pos=x)).num_edges == 4 * len(x)


def test_its_layers_compile(pyg, device):
    x, batch, _ = shapes(2, device)
    layer = pyg.nn.DynamicEdgeConv(perceptron(6, 2), 4).to(device)
    torch.testing.assert_close(torch.compile(layer, backend="aot_eager")(x, batch), layer(x, batch))
