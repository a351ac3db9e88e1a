"""What a compiler is told of results whose sizes depend on the data. C++ cannot name those."""

import torch
from torch import Tensor


def _all_pairs(x: Tensor, *_: object) -> tuple[Tensor, ...]:
    size = torch.library.get_ctx().new_dynamic_size()
    return (
        x.new_empty(size, dtype=torch.int64),
        x.new_empty(size, dtype=torch.int64),
        x.new_empty(size, x.size(1), dtype=torch.int32),
        x.new_empty(size, x.size(1)),
        x.new_empty((), dtype=torch.int64),
    )


def _range_search(query: Tensor, *_: object) -> tuple[Tensor, ...]:
    size = torch.library.get_ctx().new_dynamic_size()
    dtype = torch.float64 if query.dtype == torch.float64 else torch.float32
    return (
        query.new_empty(query.size(0) + 1, dtype=torch.int64),
        query.new_empty(size, dtype=dtype),
        query.new_empty(size, dtype=torch.int64),
    )


def _radius_edges(query: Tensor, *_: object) -> Tensor:
    return query.new_empty(2, torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _farthest_by_counts(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def register_shapes() -> None:
    for shapes in (_all_pairs, _range_search, _radius_edges, _farthest_by_counts):
        torch.library.register_fake(f"torch_knn::{shapes.__name__}", shapes)
