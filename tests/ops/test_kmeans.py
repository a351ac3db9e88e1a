import math

import pytest
import torch
from devices import capability
from index_oracle import clustered
from sklearn.cluster import KMeans
from umap_data import digits, islands

import torch_knn
from torch_knn import IVFIndex, diagnostics, kmeans


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_labels_and_inertia_are_those_of_the_centroids(device, metric, dtype):
    x = clustered(1200, 20, device).to(dtype).view(2, 600, 20).requires_grad_()
    centroids, labels, inertia = kmeans(x, 70, 5, metric)
    nearest = torch_knn.knn(x, centroids, 1, "cosine" if metric == "cosine" else "sqeuclidean")
    assert torch.equal(labels, nearest.indices[..., 0])
    torch.testing.assert_close(inertia, nearest.distances.sum((1, 2)))
    assert not centroids.requires_grad
    if metric == "cosine":
        torch.testing.assert_close(centroids.norm(dim=2), torch.ones_like(centroids[..., 0]))


def test_centroids_end_as_means(device):
    x = clustered(500, 5, device) + 1000
    centroids, labels, _ = kmeans(x, 4, 100)
    means = torch.stack([x[labels == i].double().mean(0) for i in range(4)])
    torch.testing.assert_close(centroids, means.float(), rtol=1e-7, atol=0)


@pytest.mark.parametrize("n_clusters", [10, 100])
def test_inertia_on_digits_is_near_scikit_learn_s(device, n_clusters):
    x = digits(device)[0]
    ours = [kmeans(x, n_clusters, seed=seed).inertia.item() for seed in range(5)]
    theirs = [KMeans(n_clusters, random_state=seed).fit(x.cpu()).inertia_ for seed in range(5)]
    assert sum(ours) < 1.03 * sum(theirs)


@pytest.mark.parametrize("sizes", [[200] * 3, [30] * 100, [2000, 500, 100, 20, 5]], ids=len)
@pytest.mark.parametrize("seed", range(3))
def test_separate_clusters_are_recovered_however_uneven(device, sizes, seed):
    x, truth = islands(sizes, device)
    order = torch.randperm(len(x), device=device)
    labels = kmeans(x[order], len(sizes), seed=seed).labels
    pairs = torch.stack([labels, truth[order]]).unique(dim=1)
    assert pairs.shape[1] == len(labels.unique()) == len(sizes)


@pytest.mark.parametrize("path", ["auto", "filter", pytest.param("mma", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("width", [8, 300])
@pytest.mark.parametrize("kind", ["plain", "islands", "outlier"])
def test_rounded_assignment_costs_no_quality(device, path, width, kind):
    if path == "mma" and (device == "cpu" or capability() < (8, 0)):
        pytest.skip("needs sm_80")
    x = clustered(1500, width, device)
    if kind == "islands":
        x += 1e4 * x[:3].repeat(500, 1)
    if kind == "outlier":
        x[:2] *= 1e9
    with diagnostics.force_path(path):
        inertia = kmeans(x, 140, 10).inertia
    with diagnostics.force_path("direct"):
        assert inertia < 1.02 * kmeans(x, 140, 10).inertia


def test_empty_clusters_are_seeded_again(device):
    x = torch.cat([torch.zeros(950, 3), torch.randn(50, 3)]).to(device)
    assert len(kmeans(x, 32).labels.unique()) == 32


def test_sizes_stay_reasonably_even(device):
    x = torch.randn(12_000, 64, device=device)
    assert kmeans(x, 120).labels.bincount().max() < 200
    sizes = IVFIndex.build(x * torch.randn(12_000, 1, device=device).mul(0.3).exp(), 120).lists[1]
    assert sizes.max() < 400


def test_degenerate_input(device):
    x = torch.tensor([[1.0, 2], [3, 4], [0, 0]], device=device)
    assert kmeans(x, 3).inertia == 0
    assert torch.equal(kmeans(x, 1).centroids, x.mean(0, keepdim=True))
    assert kmeans(x, 2, metric="cosine").centroids.isfinite().all()
    equal = kmeans(x[:1].expand(99, 2), 5)
    assert torch.equal(equal.centroids, x[:1].expand(5, 2))
    assert equal.labels.eq(0).all()
    assert kmeans(x[None][:0], 2).centroids.shape == (0, 2, 2)
    assert torch.cdist(kmeans(x, 2, 0).centroids, x).amin(1).eq(0).all()


@pytest.mark.usefixtures("several_threads")
def test_one_seed_gives_one_result_in_any_batch_and_on_any_threads(device):
    x = clustered(9000, 12, device).view(3, 3000, 12)
    first = kmeans(x, 20, seed=5)
    torch.set_num_threads(1)
    torch.testing.assert_close(kmeans(x, 20, seed=5), first, rtol=0, atol=0)
    torch.testing.assert_close(list(kmeans(x[1], 20, seed=5)), [part[1] for part in first])
    assert not torch.equal(kmeans(x, 20, seed=6).centroids, first.centroids)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: (x, 6), r"n_clusters must be .* rows of x \(5\), got 6"),
        (lambda x: (x, 0), "n_clusters must be at least 1"),
        (lambda x: (x, 2, -1), "n_iter must be within"),
        (lambda x: (x, 2, 1, "inner_product"), "metric must be .* for k-means"),
        (lambda x: (x[0, 0], 1), "x must have shape"),
        (lambda x: (x[..., :0], 1), "x must have at least 1 column"),
        (lambda x: (x.bool(), 1), "x must be float32"),
        (lambda x: (x.where(x != 23, math.inf), 2), r"finite.* in row 2 of item \[1\]"),
    ],
)
def test_bad_input(device, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        kmeans(*arguments(torch.arange(30.0, device=device).view(2, 5, 3)))
