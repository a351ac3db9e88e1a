"""Neighbour lists, range searches, and what point-cloud models call."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from training import step
from work import OURS, Case, Scores, Work, is_installed
from workloads import atoms, descriptors, surface

import torch_knn
from torch_knn.compat import pytorch3d

CUTOFF = 5.0


def periodic_pairs(systems: int, size: int, device: str) -> Iterator[Work]:
    """The score is an atom's mean number of neighbours."""
    x, cell = atoms(systems, size, device)
    ptr = size * torch.arange(systems + 1, device=device) if systems > 1 else None
    search = partial(torch_knn.neighbor_list, r=CUTOFF, ptr=ptr)
    count = int(search(x, cell=cell).count)

    def judge(found: tuple[Tensor, ...]) -> Scores:
        return {"neighbours": len(found[0]) / len(x)}

    yield Work(OURS, partial(search, x, cell=cell), judge, "all")
    yield Work(OURS, partial(search, x, cell=cell, capacity=count), judge, "capacity")
    yield Work(OURS, partial(search, x, cell=cell, k=12), judge, "k = 12")
    yield Work(OURS, step(lambda x, cell: search(x, cell=cell).vectors, x, cell), None, "backward")
    if systems == 1 and is_installed("vesin"):
        import vesin

        peer = vesin.NeighborList(cutoff=CUTOFF, full_list=True, n_threads=torch.get_num_threads())
        compute = partial(peer.compute, x.double(), cell.double(), True, "ijSD")
        yield Work("vesin", compute, judge)
        yield Work("vesin", partial(compute, copy=False), judge, "reusing its memory")


def ranges(device: str, hits: int = 100) -> Iterator[Work]:
    query, corpus = descriptors(device)
    # The radius within which a sample of the queries has so many rows on average.
    sample = torch_knn.pairwise_distance(query[:: math.ceil(len(query) / 500)], corpus)
    r = float(sample.flatten().topk(hits * len(sample), largest=False).values[-1])
    del sample

    def judge(found: torch_knn.Ranges) -> Scores:
        counts = found.offsets.diff().double()
        return {
            "mean": float(counts.mean()),
            "median": float(counts.median()),
            "most": float(counts.max()),
        }

    yield Work(OURS, partial(torch_knn.range_search, query, corpus, r), judge, "range_search")
    yield Work(OURS, partial(torch_knn.knn, query, corpus, hits), None, f"knn, k = {hits}")


def clouds_of(count: int, rows: int, device: str) -> Tensor:
    return surface(count * rows, device).view(count, rows, 3)


def farthest(count: int, rows: int, samples: int, device: str) -> Iterator[Work]:
    """The score is the distance from the worst-served point of the first cloud to a sample."""
    clouds = clouds_of(count, rows, device)

    def judge(chosen: list[Tensor]) -> Scores:
        first = clouds[0, torch.as_tensor(chosen[0]).long()]
        return {"gap": float(torch_knn.knn(clouds[0], first, 1).distances.max())}

    yield Work(OURS, partial(torch_knn.farthest_points, clouds, samples, random_start=False), judge)
    if device == "cpu" and is_installed("fpsample"):
        import fpsample

        for height in (3, 5, 7, 9):
            sample = partial(
                fpsample.bucket_fps_kdline_sampling, n_samples=samples, h=height, start_idx=0
            )
            call = partial(lambda sample: [sample(cloud.numpy()) for cloud in clouds], sample)
            yield Work("fpsample", call, judge, f"h = {height}")


def chamfer(device: str) -> Iterator[Work]:
    x, y = clouds_of(64, 2048, device).chunk(2)

    def ours(x: Tensor, y: Tensor) -> Tensor:
        loss, _ = pytorch3d.chamfer_distance(x, y)
        assert isinstance(loss, Tensor)
        return loss

    def plain(x: Tensor, y: Tensor) -> Tensor:
        squares = torch.cdist(x, y).square()
        return squares.amin(1).mean() + squares.amin(2).mean()

    for peer, function in ((OURS, ours), ("PyTorch", plain)):
        yield Work(peer, step(function, x, y), lambda loss: {"loss": float(loss)})


def ball_query(device: str) -> Iterator[Work]:
    clouds = clouds_of(16, 16_384, device)
    call = partial(pytorch3d.ball_query, clouds[:, :4096].contiguous(), clouds, K=32, radius=0.5)
    yield Work(OURS, call, lambda found: {"filled": float(found.idx.ge(0).float().mean())})


CASES: dict[str, Case] = {
    "atoms-1m": partial(periodic_pairs, 1, 1_000_000),
    "atoms": partial(periodic_pairs, 1, 131_072),
    "atoms-batched": partial(periodic_pairs, 512, 64),
    "ranges": ranges,
    "farthest-small": partial(farthest, 32, 2048, 512),
    "farthest": partial(farthest, 16, 16_384, 4096),
    "farthest-1m": partial(farthest, 1, 1_000_000, 16_384),
    "chamfer": chamfer,
    "ball-query": ball_query,
}
