"""Indexes for approximate search, and their files."""

from torch_knn.index.files import load_index, save_index
from torch_knn.index.graph import GraphIndex
from torch_knn.index.ivf import IVFIndex
from torch_knn.index.quality import recall

__all__ = [
    "GraphIndex",
    "IVFIndex",
    "load_index",
    "recall",
    "save_index",
]
