"""Through torch.ops, which no Python check can guard."""

import pytest
import torch

import torch_knn

ops = torch.ops.torch_knn


def rows(*shape, dtype=torch.float32):
    return torch.zeros(*shape, dtype=dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int64)


VALID = {
    "knn": {"query": rows(4, 3), "corpus": rows(5, 3), "k": 2},
    "knn_graph": {"x": rows(4, 3), "k": 2},
    "neighbor_distance": {"query": rows(1, 3), "corpus": rows(5, 3), "indices": ints([0, 1])},
    "gather_neighbors": {"values": rows(5, 3), "indices": ints([0, 1])},
    "aggregate_neighbors": {"values": rows(5, 3), "indices": ints([0, 1])},
    "softmin": {"query": rows(4, 3), "corpus": rows(5, 3), "temperature": torch.tensor(1.0)},
    "neighbor_weights": {"distances": rows(4, 2), "temperature": torch.tensor(1.0)},
}
PAIRS = VALID["neighbor_distance"] | {"metric": "euclidean", "p": 2.0}
VALID["_neighbor_distance"] = PAIRS
VALID["_neighbor_distance_backward"] = PAIRS | {
    "upstream": rows(1, 2),
    "distances": rows(1, 2),
    "wanted": 2,
}
PTRS = {"query_ptr": ints(0, 4), "corpus_ptr": ints(0, 5)}
GROUPS = {"query_group": ints(0, 0, 0, 0), "corpus_group": ints(0, 0, 0, 0, 0)}

ANYWHERE = [
    ("knn", {"query": rows(3)}, r"query must have shape \[..., rows, columns\], got \[3\]"),
    ("knn", {"corpus": rows(5, 2)}, r"corpus must have as many columns as query \(3\), got 2"),
    ("knn", {"k": -1}, "k must be at least 0, got -1"),
    ("knn", {"metric": "taxi"}, "metric must be one of euclidean, .*jaccard, got 'taxi'"),
    ("knn", {"query": rows(4, 3, dtype=torch.int64)}, "query must be float32, .* got Long"),
    ("knn", {"corpus": rows(5, 3, dtype=torch.complex64)}, "corpus must be float32, .*Complex"),
    ("knn", {"corpus": rows(5, 3).to_sparse()}, "query must be sparse if the other"),
    ("knn", {"query": rows(2, 4, 3), "corpus": rows(3, 5, 3)}, r"corpus .*\(\[2\]\), got \[3\]"),
    ("knn", {"query_ptr": ints(0, 4)}, "given together, got only query_ptr"),
    ("knn", PTRS | {"corpus_ptr": ints(0, 2, 5)}, r"corpus_ptr .* query_ptr \(2\), got 3"),
    ("knn", PTRS | {"query_ptr": ints()}, r"query_ptr must have shape \[items \+ 1\], got \[0\]"),
    ("knn", PTRS | {"query_ptr": rows(2)}, "query_ptr must be int64 or int32, got Float"),
    ("knn", PTRS | {"query": rows(1, 4, 3)}, r"query must have shape \[rows, columns\] when"),
    ("knn", {"corpus_mask": rows(5)}, "corpus_mask must be bool, got Float"),
    (
        "knn",
        {"corpus_mask": rows(4).bool()},
        r"corpus_mask .* of corpus \(shape \[5\]\), got \[4\]",
    ),
    ("knn", {"query_mask": rows(1).bool()}, "query_mask must have one entry for each row"),
    ("knn", {"query_mask": rows(2, 4).bool()}, "query_mask must have one entry for each row"),
    ("knn", {"corpus_group": GROUPS["corpus_group"]}, "given together, got only corpus_group"),
    ("knn", GROUPS | {"query_group": rows(4)}, "query_group must be int64 or int32, got Float"),
    ("knn", GROUPS | {"corpus_group": ints(0, 1)}, "corpus_group must have one entry for each"),
    ("knn", {"same_group": True}, "same_group needs query_group, got None"),
    ("knn_graph", {"x": rows(3)}, "^x must have shape"),
    ("knn_graph", {"mask": rows(3).bool()}, "^mask must have one entry for each row of x"),
    ("knn_graph", {"method": "quick"}, "method must be 'exact', .* got 'quick'"),
    (
        "neighbor_distance",
        {"indices": ints(0)},
        r"indices must have shape \[..., n, k\], got \[1\]",
    ),
    ("neighbor_distance", {"indices": ints([0], [0])}, r"as many rows as query \(1\), got 2"),
    ("neighbor_distance", {"indices": rows(1, 2)}, "indices must be int64 or int32, got Float"),
    ("neighbor_distance", {"metric": ""}, "metric must be one of"),
    ("gather_neighbors", {"values": torch.tensor(1.0)}, "values must have shape"),
    ("gather_neighbors", {"indices": rows(1, 2)}, "indices must be int64 or int32, got Float"),
    ("gather_neighbors", {"values": rows(2, 5, 3), "indices": rows(3, 1, 1).long()}, "broadcast"),
    (
        "gather_neighbors",
        {"values": rows(5).byte(), "fill_value": 256},
        r"fill_value .*Byte.* got 256",
    ),
    ("gather_neighbors", {"values": rows(5).byte(), "fill_value": -1}, "fill_value .* got -1"),
    ("gather_neighbors", {"values": rows(5).long(), "fill_value": 0.5}, "fill_value .* got 0.5"),
    (
        "gather_neighbors",
        {"values": rows(5).long(), "fill_value": float("nan")},
        "fill_value .* got nan",
    ),
    ("aggregate_neighbors", {"values": torch.tensor(1.0)}, "values must have shape"),
    ("aggregate_neighbors", {"values": ints(1, 2)}, "values must be float32, .* got Long"),
    ("aggregate_neighbors", {"indices": ints(0, 1)}, r"indices must have shape .* got \[2\]"),
    ("aggregate_neighbors", {"indices": rows(1, 2)}, "indices must be int64 or int32, got Float"),
    ("aggregate_neighbors", {"weights": ints([1, 1])}, "weights must be float32, .* got Long"),
    ("aggregate_neighbors", {"weights": rows(1, 3)}, r"weights must have one .* got \[1, 3\]"),
    (
        "aggregate_neighbors",
        {"weights": rows(3, 1, 2), "values": rows(2, 5, 3)},
        "^weights .*broad",
    ),
    ("aggregate_neighbors", {"reduce": "add"}, "reduce must be one of sum, .* got 'add'"),
    ("softmin", {"metric": "manhattan"}, "metric must be one of sqeuclidean, .* got 'manhattan'"),
    ("softmin", {"corpus": rows(5, 2)}, r"corpus must have as many columns as query \(3\), got 2"),
    ("softmin", {"query": rows(4, 3).to_sparse()}, "query must be a dense tensor"),
    ("softmin", {"temperature": rows(4)}, r"temperature must be a single number, got shape \[4\]"),
    ("softmin", {"temperature": torch.tensor(True)}, "temperature must be real, got Bool"),
    ("softmin", {"bias": rows(4)}, r"bias must have one entry for each of the 5 .* \[4\]"),
    ("softmin", {"bias": rows(5).long()}, "bias must be of a floating-point dtype, got Long"),
    ("softmin", {"bias": rows(3, 5), "query": rows(2, 4, 3)}, "^bias must have batch dimensions"),
    ("softmin", PTRS | {"bias": rows(2, 5)}, r"bias must have shape \[rows\] when corpus_ptr"),
    ("softmin", {"corpus_ptr": ints(0, 5)}, "given together, got only corpus_ptr"),
    ("softmin", {"same_group": True}, "same_group needs query_group, got None"),
    ("neighbor_weights", {"temperature": rows(3)}, r"temperature must broadcast .* got \[3\]"),
    ("neighbor_weights", {"distances": ints([1, 2])}, "distances must be float32, .* got Long"),
    ("_neighbor_distance", {"corpus": rows(5, 3).double()}, "both be float32 or both float64"),
    ("_neighbor_distance_backward", {"wanted": 4}, r"wanted must be within \[0, 3\], got 4"),
    ("_neighbor_distance_backward", {"wanted": 3}, "corpus must have the shape of query"),
    ("_neighbor_distance_backward", {"upstream": rows(1, 1)}, r"upstream must have shape \[1, 2\]"),
    ("_neighbor_distance_backward", {"distances": rows(1, 2).double()}, "distances must be Float"),
]

ON_THE_CPU = [
    (
        "knn",
        PTRS | {"corpus_ptr": ints(0, 6)},
        r"corpus_ptr .* within \[0, 5\], got 6 at position 1",
    ),
    ("knn", PTRS | {"query_ptr": ints(-1, 4)}, "query_ptr .* got -1 at position 0"),
    ("knn_graph", {"ptr": ints(0, 3, 2, 4)}, "^ptr must be non-decreasing .* got 2 at position 2"),
    ("neighbor_distance", {"indices": ints([0, 5])}, r"indices .* within \[0, 5\), got 5"),
    ("neighbor_distance", {"indices": ints([-2, 0])}, "indices must be -1 .* got -2"),
    ("gather_neighbors", {"indices": ints([5, 0])}, r"indices .* within \[0, 5\), got 5"),
    ("aggregate_neighbors", {"indices": ints([5, 0])}, r"indices .* within \[0, 5\), got 5"),
    ("softmin", {"temperature": torch.tensor(0.0)}, "temperature must be positive .* got 0"),
    ("softmin", {"temperature": torch.tensor(torch.nan)}, "temperature must be .* got nan"),
    ("softmin", PTRS | {"corpus_ptr": ints(0, 6)}, r"corpus_ptr .* within \[0, 5\], got 6"),
    ("_neighbor_distance_backward", {"indices": ints([0, 9])}, "indices .* got 9"),
]


def call(name, changes, device):
    arguments = VALID[name] | changes
    return getattr(ops, name)(
        **{
            key: value.to(device) if torch.is_tensor(value) else value
            for key, value in arguments.items()
        }
    )


@pytest.mark.parametrize(("name", "changes", "message"), ANYWHERE)
def test_bad_arguments(device, name, changes, message):
    call(name, {}, device)
    with pytest.raises(RuntimeError, match=message):
        call(name, changes, device)


@pytest.mark.parametrize(("name", "changes", "message"), ON_THE_CPU)
def test_bad_offsets_and_indices_on_the_cpu(name, changes, message):
    with pytest.raises(RuntimeError, match=message):
        call(name, changes, "cpu")


def test_too_many_corpus_rows(device):
    row = torch.zeros(1, 1, device=device, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="at most 2147483647 rows, got 2147483648"):
        ops.knn(row, row.expand(2**31, 1), 1)


@pytest.mark.parametrize("other", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_mixed_devices(other):
    x = rows(4, 3)
    with pytest.raises(
        RuntimeError, match=rf"corpus must be on the device of query \(cpu\), got {other}"
    ):
        ops.knn(x, x.to(other), 1)
    with pytest.raises(RuntimeError, match=r"ptr must be on the device of x .* got cpu"):
        ops.knn_graph(x.to(other), 1, ptr=ints(0, 4))


def test_modules_refuse_bad_arguments_when_built():
    with pytest.raises(RuntimeError, match="metric must be one of"):
        torch_knn.nn.KNN(3, "taxi")
    with pytest.raises(RuntimeError, match="k must be at least 0"):
        torch_knn.nn.KNNGraph(-3)


def test_an_unknown_path_is_refused():
    with pytest.raises(RuntimeError, match="path must be one of"):
        torch_knn.diagnostics.force_path("scenic").__enter__()


def other_good_arguments(device):
    x = torch.randn(6, 3, device=device)
    distances, indices = torch.ops.torch_knn.knn_graph(x, 2)
    return {
        "radius": {"query": x, "corpus": x, "r": 1.0, "k": 2},
        "radius_graph": {"x": x, "r": 1.0, "k": 2, "metric": "minkowski"},
        "pairwise_distance": {"x": x, "y": x},
        "knn": {"query": x > 0, "corpus": x > 0, "k": 2, "metric": "jaccard"},
        "select_k": {"values": x, "k": 2, "exclude_diagonal": True, "lengths": indices[:, 0] % 3},
        "merge_neighbors": {"distances": [distances] * 2, "indices": [indices] * 2, "k": 2},
        "farthest_points": {
            "x": x,
            "n_samples": 2,
            "mask": x[:, 0] > 0,
            "ptr": indices[0].sort()[0],
        },
        "to_edge_index": {"indices": indices},
        "batch_to_ptr": {"batch": torch.arange(4, device=device), "batch_size": 4},
    }


@pytest.mark.parametrize(
    ("operator", "name", "bad"),
    [
        ("radius", "r", float("nan")),
        ("radius", "k", -1),
        ("radius_graph", "p", 0.5),
        ("radius_graph", "p", float("nan")),
        ("pairwise_distance", "x", lambda t: t[0]),
        ("pairwise_distance", "x", lambda t: t > 0),
        ("pairwise_distance", "y", lambda t: t[:, :2]),
        ("pairwise_distance", "y", lambda t: t.to("meta")),
        ("pairwise_distance", "metric", "mahalanobis"),
        ("knn", "corpus", lambda t: t.float()),
        ("select_k", "values", lambda t: t[0]),
        ("select_k", "values", lambda t: t.long()),
        ("select_k", "k", -1),
        ("select_k", "lengths", lambda t: t[:2]),
        ("select_k", "lengths", lambda t: t.float()),
        ("merge_neighbors", "indices", lambda parts: parts[:1]),
        ("merge_neighbors", "indices", lambda parts: [parts[0], parts[1][:, :1]]),
        ("merge_neighbors", "distances", lambda parts: [parts[0], parts[1][:2]]),
        ("farthest_points", "x", lambda t: t[None]),
        ("farthest_points", "n_samples", -1),
        ("farthest_points", "mask", lambda t: t[:2]),
        ("farthest_points", "ptr", lambda t: t.float()),
        ("to_edge_index", "indices", lambda t: t[0]),
        ("to_edge_index", "corpus_size", -1),
        ("to_edge_index", "corpus_size", 2**62),
        ("to_edge_index", "indices", lambda t: t[None] + 6),
        ("batch_to_ptr", "batch_size", 2**63 - 1),
        ("batch_to_ptr", "batch", lambda t: t.flip(0)),
        ("batch_to_ptr", "batch", lambda t: t - 1),
        ("batch_to_ptr", "batch", lambda t: t + 1),
        ("batch_to_ptr", "batch", lambda t: t[None]),
        ("batch_to_ptr", "batch_size", -1),
    ],
)
def test_the_other_exact_operators(device, operator, name, bad):
    arguments = other_good_arguments(device)[operator]
    arguments[name] = bad(arguments[name]) if callable(bad) else bad
    with pytest.raises(RuntimeError, match=rf"\b{name} must .*got"):
        getattr(torch.ops.torch_knn, operator)(**arguments)


@pytest.mark.parametrize(
    ("operator", "name"),
    [("select_k", "lengths"), ("farthest_points", "ptr"), ("to_edge_index", "indices")],
)
def test_the_cpu_reads_their_values(operator, name):
    arguments = other_good_arguments("cpu")[operator]
    with pytest.raises(RuntimeError, match=rf"\b{name} must .*got"):
        getattr(torch.ops.torch_knn, operator)(**arguments | {name: arguments[name] - 9})


def test_the_cpu_refuses_to_merge_negative_indices():
    with pytest.raises(RuntimeError, match=r"indices must .*got -5"):
        torch.ops.torch_knn.merge_neighbors([torch.ones(1, 2)], [torch.tensor([[-5, 2]])], 2)
