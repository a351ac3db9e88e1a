"""A first use of an installed torch_knn. Arguments: its torch's version, and `cuda` or `cpu`."""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

import torch_knn
from torch_knn._library import BUILD, PACKAGE

version, kernels = sys.argv[1:]
assert PACKAGE.is_relative_to(Path(sys.prefix).resolve()), PACKAGE
assert torch.__version__.split("+")[0] == version, torch.__version__
assert bool(BUILD.cuda) == (kernels == "cuda"), BUILD
for name in ("py.typed", "_C.pyi", "include/torch_knn/torch_knn.h"):
    assert (PACKAGE / name).is_file(), name
assert Path(torch_knn.cmake_prefix_path, "torch_knn/torch_knnConfig.cmake").is_file()

device = "cuda" if torch_knn.diagnostics.can_use_cuda() else "cpu"
query, corpus = torch.randn(1100, 24, dtype=torch.float64, device=device).split([100, 1000])
found = torch_knn.knn(query.requires_grad_(), corpus, 5)
assert torch.equal(found.indices, torch.cdist(query, corpus).topk(5, largest=False).indices)
found.distances.sum().backward()
assert query.grad.norm(dim=1).min() > 0
edges = torch_knn.compat.torch_cluster.knn(corpus, query, 5)
assert torch.equal(edges[1], found.indices.flatten())

digits = load_digits().data
assert trustworthiness(digits, torch_knn.UMAP(random_state=0).fit_transform(digits)) > 0.97
print(f"Works with torch {torch.__version__} on {device}, built for {BUILD.architectures or 'cpu'}")
