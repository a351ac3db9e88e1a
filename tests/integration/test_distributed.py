"""Each scenario runs on all the ranks of a group, and compares with one process's results."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from devices import on_cuda
from index_oracle import clustered
from oracle import assert_same
from ranks import run_on_ranks
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import torch_knn
from torch_knn import distributed

pytestmark = pytest.mark.torch_version


class Rank:
    def __init__(self, device):
        self.device, self.rank, self.size = device, dist.get_rank(), dist.get_world_size()
        self.is_last = self.rank == self.size - 1

    def rows(self, *shape, dtype=torch.float64):
        """The same on every rank."""
        return torch.randn(shape, dtype=dtype).to(self.device)

    def own(self, whole, counts):
        return whole.split(counts)[self.rank]

    def leaf(self, whole, counts):
        return self.own(whole, counts).detach().clone().requires_grad_()

    def splits(self, total):
        """Uneven, with the first rank empty, and with the last empty."""
        uneven = [2 + rank for rank in range(self.size - 1)]
        yield [*uneven, total - sum(uneven)]
        if self.size > 1:
            rest = [3] * (self.size - 2)
            yield [0, *rest, total - sum(rest)]
            yield [total - sum(rest), *rest, 0]


def loss_of(distances, weights):
    return (distances.nan_to_num(posinf=0).square() * weights).sum()


def searches_equal_one_process(me):
    for metric, k in [("euclidean", 4), ("cosine", 50), ("minkowski", 1), ("inner_product", 0)]:
        for queries, shards in itertools.product(me.splits(12), me.splits(40)):
            query, corpus = me.rows(12, 5).requires_grad_(), me.rows(40, 5).requires_grad_()
            weights = me.rows(12, k)
            expected = torch_knn.knn(query, corpus, k, metric, 3.0)
            loss_of(expected.distances, weights).backward()
            mine, shard = me.leaf(query, queries), me.leaf(corpus, shards)
            found = distributed.knn(mine, shard, k, metric, 3.0)
            assert_same(found, [me.own(part, queries) for part in expected])
            loss_of(found.distances, me.own(weights, queries)).backward()
            torch.testing.assert_close(mine.grad, me.own(query.grad, queries))
            torch.testing.assert_close(shard.grad, me.own(corpus.grad, shards))


def graphs_exclude_self_but_not_its_duplicates(me):
    for shards, k in itertools.product(me.splits(30), (3, 40)):
        x, weights = me.rows(30, 2).round().requires_grad_(), me.rows(30, k)
        expected = torch_knn.knn_graph(x, k)
        loss_of(expected.distances, weights).backward()
        shard = me.leaf(x, shards)
        found = distributed.knn_graph(shard, k)
        assert_same(found, [me.own(part, shards) for part in expected])
        loss_of(found.distances, me.own(weights, shards)).backward()
        torch.testing.assert_close(shard.grad, me.own(x.grad, shards))


def masks_groups_batches_and_dtypes_travel(me):
    queries, shards = next(me.splits(9)), next(me.splits(40))
    for dtype, same in [(torch.bfloat16, False), (torch.bool, True), (torch.int8, False)]:
        query, corpus = ((me.rows(*shape) * 3).round().to(dtype) for shape in [(9, 4, 6), (40, 6)])
        mask, groups, of_query = me.rows(40) > -0.5, me.rows(40).long(), me.rows(4).int()
        metric = "jaccard" if dtype == torch.bool else "manhattan"
        labels = {"query_group": of_query, "same_group": same}
        expected = torch_knn.knn(
            query, corpus, 5, metric, corpus_mask=mask, corpus_group=groups, **labels
        )
        labels |= {"corpus_mask": me.own(mask, shards), "corpus_group": me.own(groups, shards)}
        found = distributed.knn(me.own(query, queries), me.own(corpus, shards), 5, metric, **labels)
        assert_same(found, [me.own(part, queries) for part in expected])


def one_rank_alone_may_want_a_gradient(me):
    counts = next(me.splits(20))
    for wanted, owner in itertools.product(range(2), range(me.size)):
        inputs = [me.rows(20, 3).requires_grad_(), me.rows(20, 3).requires_grad_()]
        torch_knn.knn(*inputs, 3).distances.sum().backward()
        mine = [me.own(whole.detach(), counts).clone() for whole in inputs]
        mine[wanted].requires_grad_(me.rank == owner)
        distributed.knn(*mine, 3).distances.sum().backward()
        if me.rank == owner:
            torch.testing.assert_close(mine[wanted].grad, me.own(inputs[wanted].grad, counts))
    with torch.inference_mode():
        assert not distributed.knn(*mine, 3).distances.requires_grad


def a_partial_backward_passes_a_constant_input(me):
    counts = next(me.splits(20))
    for constant in range(2):
        inputs, weights = [me.rows(20, 3), me.rows(20, 3)], me.rows(3, 3).requires_grad_()
        mine = [me.own(whole, counts) @ weights for whole in inputs]
        wholes = [list((whole @ weights).split(counts)) for whole in inputs]
        wholes[constant][-1] = wholes[constant][-1].detach()
        if me.is_last:
            mine[constant] = mine[constant].detach()
        found, expected = distributed.knn(*mine, 3), torch_knn.knn(*map(torch.cat, wholes), 3)
        (share,), (total,) = (
            torch.autograd.grad(each.distances.sum(), weights) for each in (found, expected)
        )
        dist.all_reduce(share)
        torch.testing.assert_close(share, total)


def ddp_may_find_unused_parameters(me):
    layers = torch.nn.ModuleList([torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)]).to(me.device)
    layers.forward = lambda x: layers[me.rank % 2](x)
    model = DistributedDataParallel(layers, find_unused_parameters=True)
    x = me.rows(me.size, 8, 3).float()
    whole = torch.cat([layers[rank % 2](rows) for rank, rows in enumerate(x)])
    expected = torch.autograd.grad(torch_knn.knn_graph(whole, 2).distances.sum(), layers[0].weight)
    distributed.knn_graph(model(x[me.rank]), 2).distances.sum().backward()
    torch.testing.assert_close(layers[0].weight.grad * me.size, expected[0])


class WithHead(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)

    def forward(self, x, uses_head, searches):
        features = self.body(x)
        loss = graph_loss(features) if searches else 0
        return features, loss + self.head(features).sum() if uses_head else loss


def graph_loss(features):
    return distributed.knn_graph(features, 2).distances.sum()


def search_inside(model, x, uses_head):
    return model(x, uses_head, True)[1]


def search_after(model, x, uses_head):
    features, loss = model(x, uses_head, False)
    return loss + graph_loss(features)


def search_between_two_views(model, x, uses_head):
    loss = graph_loss(model(x, False, False)[0])
    features, second_loss = model(x, uses_head, False)
    return loss + second_loss + 0 * features.sum()


def one_rank_may_leave_a_head_unused(me):
    """With a bucket for each parameter, the head's reduction is ready early on the other ranks."""
    x, layers = me.rows(me.size, 8, 3).float(), WithHead().to(me.device)
    features = layers.body(x)
    total = torch_knn.knn_graph(features.flatten(0, 1), 2).distances.sum()
    total = total + layers.head(features[1:]).sum()
    expected = torch.autograd.grad(total, layers.body.weight)[0]
    for parameter in layers.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-1e9, 1e9))
    model = DistributedDataParallel(layers, find_unused_parameters=True, bucket_cap_mb=1e-6)
    for step in 2 * [search_inside, search_after, search_between_two_views]:
        model.zero_grad()
        step(model, x[me.rank], me.rank > 0).backward()
        torch.testing.assert_close(layers.body.weight.grad * me.size, expected)


def ddp_may_checkpoint_before_a_search(me):
    x, layer = me.rows(me.size, 8, 3).float().requires_grad_(), torch.nn.Linear(3, 3).to(me.device)
    total = torch_knn.knn_graph(layer(x).flatten(0, 1), 2).distances.sum()
    expected = torch.autograd.grad(total, layer.weight)[0]
    outer = torch.nn.Sequential(layer)
    outer.forward = lambda rows: graph_loss(checkpoint(layer, rows, use_reentrant=True))
    model = DistributedDataParallel(outer)
    model(x[me.rank]).backward()
    torch.testing.assert_close(layer.weight.grad * me.size, expected)


def second_derivatives_cross_ranks(me):
    def penalise(x, search):
        loss = search(x, 3).distances.pow(3).sum()
        torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()

    for shards in me.splits(14):
        x = me.rows(14, 3).requires_grad_()
        shard = me.leaf(x, shards)
        penalise(x, torch_knn.knn_graph)
        penalise(shard, distributed.knn_graph)
        torch.testing.assert_close(shard.grad, me.own(x.grad, shards))


def values_are_gathered_from_their_owners(me):
    for queries, shards in itertools.product(me.splits(10), me.splits(25)):
        values, weights = me.rows(25, 3).requires_grad_(), me.rows(10, 2, 4, 3)
        indices = torch.randint(-1, 25, (10, 2, 4)).to(me.device)
        expected = torch_knn.gather_neighbors(values, indices)
        (expected * weights).sum().backward()
        shard, mine = me.leaf(values, shards), me.own(indices, queries)
        found = distributed.gather_neighbors(shard, mine)
        assert torch.equal(found, me.own(expected, queries))
        (found * me.own(weights, queries)).sum().backward()
        torch.testing.assert_close(shard.grad, me.own(values.grad, shards))
        for labels in (values[:, 0] > 0, (values[:, 0] * 9).to(torch.int16)):
            found = distributed.gather_neighbors(me.own(labels, shards), mine.int(), fill_value=1)
            assert torch.equal(found, torch_knn.gather_neighbors(labels, mine, 1))


def indexes_with_every_probe_equal_knn(me):
    corpus, queries = clustered(300, 8, me.device), next(me.splits(11))
    ids = torch.randperm(300).to(me.device)
    groups, of_query = me.rows(300).long(), me.rows(11).long()
    for shards in me.splits(300):
        query, live = me.rows(11, 8).float().requires_grad_(), corpus.clone().requires_grad_()
        own_ids, rows = me.own(ids, shards), me.own(corpus, shards)
        ivf, graph = torch_knn.IVFIndex(8).to(me.device), torch_knn.GraphIndex(8).to(me.device)
        if len(rows) > 0:
            ivf = torch_knn.IVFIndex.build(corpus[own_ids], ids=own_ids)
            graph = torch_knn.GraphIndex.build(rows)
        expected = torch_knn.knn(query, live, 6, query_group=of_query, corpus_group=groups)
        expected.distances.sum().backward()
        mine, replica = me.leaf(query, queries), corpus.clone().requires_grad_()
        labels = {"query_group": me.own(of_query, queries), "corpus_group": groups}
        found = distributed.search(ivf, mine, 6, n_probe=300, corpus=replica, **labels)
        assert_same(found, [me.own(part, queries) for part in expected])
        found.distances.sum().backward()
        torch.testing.assert_close(mine.grad, me.own(query.grad, queries))
        torch.testing.assert_close(replica.grad[own_ids], live.grad[own_ids])
        found = distributed.search(graph, mine, 6, beam_width=300)
        assert_same(found, torch_knn.knn(mine, corpus, 6))


def a_subgroup_numbers_its_own_rows(me):
    members = list(range(me.size))[-2:]
    group, x = dist.new_group(members), me.rows(len(members), 6, 2)
    if me.rank in members:
        place = members.index(me.rank)
        found = distributed.knn_graph(x[place], 3, process_group=group)
        assert_same(
            found, [part.split(6)[place] for part in torch_knn.knn_graph(x.flatten(0, 1), 3)]
        )
    else:
        with pytest.raises(RuntimeError, match="process_group must include this rank"):
            distributed.knn_graph(x[0], 3, process_group=group)


def one_bad_argument_raises_on_all(me):
    x, ids = me.rows(6, 3).float(), torch.arange(40, device=me.device) * me.size + me.rank
    index = torch_knn.IVFIndex.build(me.rows(40, 3), ids=ids)
    labels = torch.zeros(6, dtype=torch.int64, device=me.device)
    good = {
        distributed.knn: {"query": x, "corpus_shard": x, "k": 2},
        distributed.knn_graph: {"x_shard": x, "k": 2},
        distributed.search: {"index_shard": index, "query": x, "k": 2},
        distributed.gather_neighbors: {"values_shard": x, "indices": labels[None]},
    }
    invalid = [
        (distributed.knn, {"query": None}, "query must be a tensor, got NoneType"),
        (distributed.knn, {"query": x[0]}, r"query must have shape .* got \[3\]"),
        (distributed.knn, {"query": x.to("meta")}, "query must be on a device that"),
        (distributed.knn, {"query": x.to_sparse()}, "query must be a dense tensor"),
        (distributed.knn, {"k": -1}, "k must be at least 0, got -1"),
        (distributed.knn, {"k": 2.0}, "k must be an integer, got 2.0"),
        (distributed.knn, {"corpus_shard": x[None]}, "corpus_shard must have shape"),
        (distributed.knn, {"corpus_shard": x[:, :2]}, "columns"),
        (distributed.knn, {"corpus_mask": labels}, "corpus_mask must be bool"),
        (distributed.knn, {"corpus_group": labels}, "must be given together"),
        (distributed.knn, {"query_group": labels[:2]}, "query_group must have one entry"),
        (distributed.knn, {"query_group": x[:, 0]}, "query_group must be a tensor of int64"),
        (distributed.knn_graph, {"x_shard": x[None]}, "x_shard must have shape"),
        (distributed.search, {"index_shard": x}, "index_shard must be an IVFIndex"),
        (distributed.search, {"n_probe": 0}, "n_probe"),
        (distributed.search, {"beam_width": 4}, "beam_width"),
        (distributed.gather_neighbors, {"indices": labels[None] + 99}, "got 99"),
        (distributed.gather_neighbors, {"indices": x}, "indices must be int64 or int32"),
    ]
    unequal = [
        (distributed.knn, {"k": 3}, "k must be the same on all ranks, got 2 on rank 0 and 3"),
        (distributed.knn, {"metric": "cosine"}, "metric must be the same"),
        (distributed.knn, {"query": x.half()}, "the dtype of query must be the same"),
        (distributed.knn, {"corpus_shard": x.double()}, "the dtype of the distances must"),
        (distributed.knn, {"query_group": labels}, "whether query_group is given must"),
        (distributed.knn_graph, {"x_shard": x[:, :2]}, "the width of x_shard must be the same"),
        (distributed.gather_neighbors, {"values_shard": x[:, 0]}, "the shape of a row"),
    ]
    cases = [(*case[:2], f"(?s)On rank {me.size - 1}: .*{case[2]}") for case in invalid]
    for function, change, message in cases + (unequal if me.size > 1 else []):
        with pytest.raises(RuntimeError, match=message):
            function(**good[function] | (change if me.is_last else {}))
    if me.size > 1:
        function = distributed.knn_graph if me.is_last else distributed.knn
        with pytest.raises(RuntimeError, match="function must be the same"):
            function(**good[function])
        with pytest.raises(RuntimeError, match="ids that no other rank has"):
            distributed.search(torch_knn.IVFIndex.build(x), x, 2)
        with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no tangent"):
            distributed.knn(x, forward_ad.make_dual(x, x) if me.is_last else x, 2)
        with torch.set_grad_enabled(not me.is_last), pytest.raises(RuntimeError, match="no_grad"):
            distributed.knn(x, x.clone().requires_grad_(), 2)
    assert distributed.knn(x, x, 1).indices.flatten().tolist() == list(range(6))


SCENARIOS = [
    searches_equal_one_process,
    graphs_exclude_self_but_not_its_duplicates,
    masks_groups_batches_and_dtypes_travel,
    one_rank_alone_may_want_a_gradient,
    a_partial_backward_passes_a_constant_input,
    ddp_may_find_unused_parameters,
    one_rank_may_leave_a_head_unused,
    ddp_may_checkpoint_before_a_search,
    second_derivatives_cross_ranks,
    values_are_gathered_from_their_owners,
    indexes_with_every_probe_equal_knn,
    a_subgroup_numbers_its_own_rows,
    one_bad_argument_raises_on_all,
]


def run_scenarios(device):
    for scenario in SCENARIOS:
        torch.manual_seed(0)
        scenario(Rank(device))


@pytest.mark.parametrize(
    ("backend", "size", "device"),
    [
        ("gloo", 2, "cpu"),
        ("gloo", 3, "cpu"),
        on_cuda("gloo", 3, "cuda"),
        on_cuda("nccl", 1, "cuda"),
    ],
)
def test_ranks_equal_one_process(backend, size, device, tmp_path):
    run_on_ranks(functools.partial(run_scenarios, device), size, tmp_path, backend)


def test_a_process_group_is_needed():
    with pytest.raises(RuntimeError, match=r"distributed\.knn_graph needs .*init_process_group"):
        distributed.knn_graph(torch.zeros(3, 2), 1)
