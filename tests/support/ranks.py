"""Runs a function on every rank of a new process group."""

import datetime
import gc
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

# A collective that hangs becomes an error.
PATIENCE = datetime.timedelta(seconds=120)


def run_on_ranks(work, size, folder, backend="gloo"):
    torch.multiprocessing.spawn(run_rank, (work, size, folder, backend), nprocs=size)


def run_rank(rank, work, size, folder, backend):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{folder}/rendezvous", PATIENCE, size, rank)
    work()
    # A DDP model that outlives the group joins Gloo's threads while it holds the GIL, and they may
    # be waiting for the GIL to free a tensor.
    gc.collect()
    assert not any(type(item) is DistributedDataParallel for item in gc.get_objects())
    dist.destroy_process_group()
