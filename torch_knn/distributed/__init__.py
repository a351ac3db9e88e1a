"""Searches of a corpus that is sharded over the ranks of a `torch.distributed` group.

Every rank calls each function together, with queries of its own, and where a gradient is wanted
every rank calls backward. Shards may be uneven or empty, and global indices follow rank order.
"""

from torch_knn.distributed.gather import gather_neighbors
from torch_knn.distributed.searches import knn, knn_graph, search

__all__ = ["gather_neighbors", "knn", "knn_graph", "search"]
