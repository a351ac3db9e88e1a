"""Times exact search beside the peers that are installed, with recall and peak GPU memory."""

import argparse
import math

import torch
from cases import CPU_CASES, CUDA_CASES, Case
from peers import PEERS, UnsupportedError
from timing import describe_machine, print_kernels, timed_with_memory
from torch import Tensor
from torch.nn.functional import normalize

RECALL_QUERIES = 1000


def recall(case: Case, indices: Tensor) -> float:
    """The share of neighbours within the k-th float64 distance, over a sample of the first item."""
    query, corpus, indices = (t if t.dim() == 2 else t[0] for t in (case.query, case.rows, indices))
    query, corpus = query.double(), corpus.double()
    if case.metric == "cosine":
        query, corpus = normalize(query), normalize(corpus)
    centre = corpus.median(0).values
    query, corpus = query - centre, corpus - centre
    sample = torch.linspace(0, len(query) - 1, RECALL_QUERIES, device=query.device).long()
    hits = []
    for rows in sample.split(100):
        # A product would lose the digits that tell near points of a cloud apart.
        is_cloud = corpus.shape[1] <= 8
        matrix = (
            (query[rows, None] - corpus).norm(dim=2)
            if is_cloud
            else torch.cdist(query[rows], corpus)
        )
        if case.corpus is None:
            matrix.scatter_(1, rows[:, None], math.inf)
        if case.corpus_mask is not None:
            matrix.masked_fill_(~case.corpus_mask, math.inf)
        kth = matrix.topk(case.k, largest=False).values[:, -1:]
        # Pairs that float32 cannot tell apart count as ties.
        hits.append(matrix.gather(1, indices[rows]) <= kth * (1 + 1e-6))
    return torch.cat(hits).double().mean().item()


def run_case(name: str, case: Case, arguments: argparse.Namespace) -> None:
    on_gpu = case.query.is_cuda
    for peer in arguments.peers:
        try:
            call = PEERS[peer](case)
        except UnsupportedError:
            continue
        milliseconds, memory, indices = timed_with_memory(call, on_gpu, arguments.seconds)
        print(f"{name:<19}{peer:<13}{milliseconds:10.3f}{recall(case, indices):9.4f}{memory:>9}")
        if arguments.kernels and on_gpu and peer == "torch_knn":
            print_kernels(call)


def main() -> None:
    cases = (CUDA_CASES if torch.cuda.is_available() else {}) | CPU_CASES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent on each figure")
    parser.add_argument("--kernels", action="store_true", help="also list our kernels' times")
    arguments = parser.parse_args()

    print(describe_machine())
    print(f"{'case':<19}{'search':<13}{'ms':>10}{'recall':>9}{'MiB':>9}")
    for name in arguments.cases:
        run_case(name, cases[name](), arguments)


if __name__ == "__main__":
    main()
