"""Trains an encoder under DDP, with each row's neighbours taken from the batches of all ranks.

torchrun --standalone --nproc-per-node 2 examples/train_distributed.py
"""

import argparse
import gc
import os

import image_data
import torch
import torch.distributed as dist
from torch import Tensor

import torch_knn
from torch_knn import distributed


def agreement(found: torch_knn.Neighbors, labels: Tensor, labels_shard: Tensor) -> Tensor:
    """For each query, the weight of the neighbours that share its label."""
    weights = torch_knn.neighbor_weights(found.distances, found.distances.new_tensor(0.5))
    neighbor_labels = distributed.gather_neighbors(labels_shard, found.indices, fill_value=-1)
    return (weights * (neighbor_labels == labels.unsqueeze(1))).sum(1)


def start_rank(device_type: str) -> torch.device:
    if device_type == "cpu":
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def train_encoder(device: torch.device, steps: int) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()

    images, labels = (part.to(device) for part in image_data.load_digits())
    train, held_out = slice(rank, 1500, ranks), slice(1500 + rank, None, ranks)
    torch.manual_seed(rank)
    encoder = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
    model = torch.nn.parallel.DistributedDataParallel(encoder.to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    @torch.no_grad()
    def report(when: str) -> None:
        found = distributed.knn(encoder(images[held_out]), encoder(images[train]), 1)
        hits = agreement(found, labels[held_out], labels[train]).sum()
        dist.all_reduce(hits)
        if rank == 0:
            print(f"held-out accuracy {when}: {hits / (len(images) - 1500):.4f}")

    report("before training")
    for _ in range(steps):
        batch = torch.randperm(len(images[train]), device=device)[:128]
        found = distributed.knn_graph(model(images[train][batch]), 16)
        own_labels = labels[train][batch]
        loss = -(agreement(found, own_labels, own_labels) + 1e-3).log().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    report("after training")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch_knn.diagnostics.can_use_cuda() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default)
    parser.add_argument("--steps", type=int, default=150)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    train_encoder(start_rank(arguments.device), arguments.steps)
    # Free the DDP model first. One that outlives a Gloo group can deadlock as it is freed.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
