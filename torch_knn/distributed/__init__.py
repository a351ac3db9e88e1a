"""Searches of a corpus that is sharded over the ranks of a `torch.distributed` group.

Each rank holds one shard of the corpus, and gets the results for its own queries. Shards and
queries may be uneven or empty. Global indices count through the shards in rank order.

All ranks of the group must call each function together. If any rank needs a gradient, all ranks
must call backward.
"""

from torch_knn.distributed.gather import gather_neighbors
from torch_knn.distributed.searches import knn, knn_graph, search

__all__ = ["gather_neighbors", "knn", "knn_graph", "search"]
