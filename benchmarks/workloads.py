"""The data of the benchmarks.

Fashion-MNIST (Zalando Research, MIT licence) is Debian's `dataset-fashion-mnist`; set
FASHION_MNIST_DIR if its four .gz files lie elsewhere.
"""

import itertools
import math
import sys
from functools import cache
from pathlib import Path

import torch
from sklearn.datasets import load_sample_image
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, cross_entropy, normalize, unfold

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
from image_data import load_fashion


@cache
def fashion_labels(device: str) -> Tensor:
    return load_fashion()[1].to(device)


@cache
def fashion(device: str) -> Tensor:
    """70,000 x 784 pixels in [0, 1]."""
    return load_fashion()[0].to(device)


def _describe(images: Tensor) -> Tensor:
    """Sixteen SIFT-like windows an image, each 4 x 4 cells of 8 gradient directions."""
    directions = torch.arange(8, device=images.device)[:, None, None] * (math.pi / 4)
    down, across = torch.gradient(images, dim=(2, 3))
    strength = (across * directions.cos() + down * directions.sin()).relu()
    windows = unfold(avg_pool2d(strength, 4), 4).mT.flatten(0, 1)
    return normalize(normalize(windows).clamp_max(0.2))


@cache
def descriptors(device: str) -> tuple[Tensor, Tensor]:
    """10,000 queries and 1,000,000 corpus rows, 128 wide, from different images."""
    rows = torch.cat([_describe(part) for part in fashion(device).view(-1, 1, 28, 28).split(5000)])
    generator = torch.Generator().manual_seed(0)
    corpus, queries = (
        part[torch.randperm(len(part), generator=generator).to(device)]
        for part in rows.split(1_000_000)
    )
    return queries[:10_000].clone(), corpus


def gauss(*shape: int, device: str, seed: int = 0) -> Tensor:
    return torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(seed))


@cache
def embeddings(device: str) -> tuple[Tensor, Tensor]:
    """10,000 queries and 1,000,000 corpus rows, 768 wide, from different images.

    They are the last hidden layer of a small classifier, on each image at sixteen shifts.
    """
    images, labels = fashion(device).view(-1, 28, 28), fashion_labels(device)
    shifts = list(itertools.product(range(-2, 2), repeat=2))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.Flatten(), nn.Linear(784, 1024), nn.GELU(), nn.Linear(1024, 768)
        body = nn.Sequential(*layers, nn.LayerNorm(768)).to(device)
        model = nn.Sequential(body, nn.GELU(), nn.Linear(768, 10)).to(device)
        optimizer = torch.optim.Adam(model.parameters())
        for shift in shifts * 20:
            batch = torch.randint(60_000, (512,), device=device)
            optimizer.zero_grad()
            loss = cross_entropy(model(images[batch].roll(shift, (1, 2))), labels[batch])
            torch.autograd.backward(loss)
            optimizer.step()
        with torch.no_grad():
            queries, corpus = (
                torch.cat([body(part.roll(shift, (1, 2))) for shift in own])
                for part, own in ((images[65_000:], shifts[:2]), (images[:62_500], shifts))
            )
        return queries, corpus[torch.randperm(len(corpus), device=device)]


def blobs(
    rows: int, width: int, spread: float, device: str, seed: int = 0, count: int = 10
) -> Tensor:
    """Tight clusters, like a trained classifier's features. All seeds share the centres."""
    centres = gauss(count, width, device=device, seed=99)
    noise = gauss(rows, width, device=device, seed=seed)
    return centres[torch.arange(rows, device=device) % count] + spread * noise


def half_zero(n: int, width: int, device: str, seed: int = 0) -> Tensor:
    """Gauss rows, half of them multiplied by 0."""
    return gauss(n, width, device=device, seed=seed) * bits(n, 1, 0.5, device, seed)


def manifold(rows: int, width: int, device: str, seed: int = 0) -> Tensor:
    """A smooth surface in many columns, like poses or spectra."""
    return (
        gauss(rows, 2, device=device, seed=seed) @ gauss(2, width, device=device, seed=99)
    ).sin()


def bits(rows: int, width: int, share: float, device: str, seed: int = 0) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.rand(rows, width, device=device, generator=generator) < share


def surface(rows: int, device: str) -> Tensor:
    """Like a scan: points near a bumpy sphere, denser on one side."""
    side = torch.tensor([1.5, 0, 0], device=device)
    directions = normalize(gauss(rows, 3, device=device) + side)
    heights = 10 + (7 * directions).sin().sum(1, keepdim=True)
    return directions * heights + 0.01 * gauss(rows, 3, device=device, seed=1)


def atoms(systems: int, size: int, device: str) -> tuple[Tensor, Tensor]:
    """Random positions and their cubic cell. About 52 atoms lie within 5 of each, as in water."""
    side = (size / 0.1) ** (1 / 3)
    generator = torch.Generator(device).manual_seed(0)
    fractions = torch.rand(systems * size, 3, generator=generator, device=device)
    return side * fractions, side * torch.eye(3, device=device)


def documents(rows: int, device: str) -> Tensor:
    """Sparse counts of a million words: 100 draws a row by Zipf's law, half of them on a topic."""
    vocabulary, topics, draws = 1_000_000, 50, 100
    generator = torch.Generator(device).manual_seed(0)
    words = (vocabulary ** torch.rand(rows, draws, generator=generator, device=device)).long() - 1
    owners = torch.arange(rows, device=device).repeat_interleave(draws)
    words[:, draws // 2 :] += 19_997 * (owners[::draws, None] % topics)
    places = torch.stack([owners, words.flatten() % vocabulary])
    ones = torch.ones(rows * draws, device=device)
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.sparse_coo_tensor(places, ones, (rows, vocabulary)).coalesce().to_sparse_csr()


def patches(device: str) -> Tensor:
    """Every 8 x 8 patch of a sample photo, about 266,000 x 192. Its sky is full of near-ties."""
    photo = torch.tensor(load_sample_image("china.jpg"), device=device, dtype=torch.float32)
    return unfold(photo.permute(2, 0, 1), 8).T.contiguous()
