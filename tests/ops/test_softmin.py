"""softmin. Its path goes by the sizes, so the shapes here are chosen to reach each."""

import math

import pytest
import torch
from devices import on_cuda, posing_as
from oracle import distances
from soft_oracle import check_softmin, soft_weights
from torch.autograd import gradcheck, gradgradcheck

import torch_knn
from torch_knn import softmin

INF = math.inf


@pytest.fixture(params=["cpu", on_cuda("own"), on_cuda("RTX 4090"), on_cuda("T4")])
def card(request):
    """A device. The two older cards lack wgmma, and all tensor-core paths."""
    if request.param == "cpu":
        yield "cpu"
        return
    with posing_as(None if request.param == "own" else request.param):
        yield "cuda"


def warmth(metric, width):
    """About the spread of the distances between Gaussian rows."""
    root = math.sqrt(max(width, 1))
    return {"sqeuclidean": 2 * root, "euclidean": 0.5, "cosine": 1 / root}.get(metric, root)


def tensor(value, device):
    return torch.tensor(value, device=device)


@pytest.mark.parametrize(
    ("n", "m", "width"),
    [
        (1, 1, 5),
        (3, 2500, 1),
        (410, 290, 3),
        (130, 200, 7),
        (70, 150, 16),
        (2, 1500, 33),
        (900, 5, 130),
        (300, 420, 17),
        (260, 129, 128),
        (130, 140, 301),
        (20, 30, 0),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_and_gradients(card, metric, n, m, width, dtype):
    query, corpus = (torch.randn(rows, width, device=card, dtype=dtype) for rows in (n, m))
    temperature = warmth(metric, width)
    bias = temperature * torch.randn(m, device=card, dtype=dtype)
    check_softmin(query, corpus, temperature, metric, bias)


@pytest.mark.cuda
@pytest.mark.parametrize("pose", [None, "RTX 4090"])
@pytest.mark.parametrize(
    ("batch", "n", "m", "width"),
    [
        ((), 4500, 9001, 24),
        ((), 17_000, 16_500, 17),
        ((), 70, 150_000, 20),
        ((), 150_000, 70, 20),
        ((), 300, 300, 4096),
        ((300,), 130, 300, 20),
    ],
)
def test_several_windows(pose, batch, n, m, width):
    query, corpus = (torch.randn(*batch, rows, width, device="cuda") for rows in (n, m))
    count = min(n, m) // 2
    query[..., -count:, :] = corpus[..., -count:, :] + 0.01 * query[..., -count:, :]
    with posing_as(pose):
        check_softmin(query, corpus, warmth("sqeuclidean", width), exclude_diagonal=True)


@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("kind", ["offset", "clusters", "near-copies", "outlier", "tiny", "huge"])
@pytest.mark.parametrize("name", ["sqeuclidean", "euclidean", "cosine"])
def test_pairs_that_cancel_in_a_product(card, name, kind, width):
    x, temperature = torch.randn(500, width, device=card), warmth(name, width)
    if kind == "offset":
        x += 100 if name == "cosine" else 1e4
        temperature *= 1e-3 if name == "cosine" else 1
    elif kind == "clusters":
        x += 300 * x[torch.arange(500) % 5]
        temperature *= 1e-3 if name == "cosine" else 1
    elif kind == "near-copies":
        x[250:] = x[:250] + x[250:] * torch.logspace(-6, 0, 250, device=card)[:, None]
        temperature /= 10
    elif kind == "outlier":
        x[300] *= 1e12
    else:
        scale = 1e-6 if kind == "tiny" else 1e8
        x *= scale
        temperature *= {"sqeuclidean": scale**2, "euclidean": scale, "cosine": 1}[name]
    x[7] = x[400]
    check_softmin(x[:250], x[250:], temperature, name)


@pytest.mark.parametrize("width", [3, 64])
@pytest.mark.parametrize("temperature", [1e-4, 1e-12, 1e-42])
def test_a_tiny_temperature_gives_the_nearest_row(card, metric, width, temperature):
    query, corpus = (torch.randn(rows, width, device=card) + 5 for rows in (300, 400))
    bias = torch.zeros(400, device=card, requires_grad=True)
    got = softmin(query.requires_grad_(), corpus, tensor(temperature, card), metric, bias)
    expected, _, _ = soft_weights(query.detach(), corpus, temperature, metric, bias.detach())
    torch.testing.assert_close(got.double(), expected, rtol=2e-5, atol=1e-6)
    of_query, of_bias = torch.autograd.grad(got.sum(), (query, bias))
    # Each query's weights add up to 1 only if backward finds the very costs that forward did.
    assert float(of_bias.sum()) == pytest.approx(300, rel=1e-5)

    nearest = torch_knn.knn(query, corpus, 2, metric).distances
    is_clear = nearest.diff()[:, 0] > 1e-4 * nearest[:, 0].abs() + 1e-6 + 20 * temperature
    (plain,) = torch.autograd.grad(nearest[:, 0].sum(), query)
    torch.testing.assert_close(of_query[is_clear], plain[is_clear], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("width", [3, 64])
@pytest.mark.parametrize("name", ["sqeuclidean", "euclidean", "cosine"])
def test_a_row_is_at_zero_from_itself(card, name, width):
    x = torch.randn(300, width, device=card) + 2
    assert softmin(x, x, tensor(1e-12, card), name).abs().max() < 1e-11


@pytest.mark.parametrize("width", [2, 32])
def test_rows_that_come_ever_nearer(card, width):
    corpus = torch.zeros(60_000, width, device=card)
    corpus[:, 0] = torch.linspace(30, 1, 60_000, device=card)
    query = torch.zeros(64 if card == "cuda" else 2, width, device=card)
    got = softmin(query, corpus, tensor(10.0, card), "euclidean")
    expected = -10 * (-corpus[:, 0].double() / 10).logsumexp(0)
    assert (got - expected).abs().max() < 1e-4


def random_rules(case, n, m, device):
    def labels(count, values):
        return torch.randint(-1, values, (count,), device=device)

    masks = {"query_mask": labels(n, 4) >= 0, "corpus_mask": labels(m, 2) >= 0}
    groups = {"query_group": labels(n, 5) << 40, "corpus_group": labels(m, 4) << 40}
    ragged = {
        "query_ptr": tensor([2, 9, 9, 140, 150, n - 3], device),
        "corpus_ptr": tensor([1, 200, 210, 345, 345, m - 1], device).int(),
    }
    return {
        "masks": masks,
        "other-groups": groups,
        "own-group": groups | {"same_group": True, "exclude_diagonal": True},
        "diagonal": {"exclude_diagonal": True},
        "ragged": ragged,
        "all": masks | groups | ragged | {"exclude_diagonal": True},
    }[case]


@pytest.mark.parametrize(
    "case", ["masks", "other-groups", "own-group", "diagonal", "ragged", "all"]
)
@pytest.mark.parametrize("width", [3, 40])
def test_eligible_rows(card, metric, case, width):
    corpus = torch.randn(390, width, device=card)
    query = corpus[:280].clone()
    query[3], query[20, 0], query[21, 1], query[22] = 0, math.nan, INF, 1e-15
    corpus[5], corpus[30, 1], corpus[31, 0] = 0, math.nan, -INF
    bias = torch.zeros(390, device=card)
    bias[40:44] = INF
    rules = random_rules(case, 280, 390, card)
    check_softmin(query, corpus, warmth(metric, width), metric, bias, **rules)


@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("value", [math.nan, -INF])
def test_a_bias_that_is_not_finite_reaches_only_those_who_may_find_its_row(card, width, value):
    x, group = torch.randn(300, width, device=card), torch.arange(300, device=card) % 3
    bias = torch.zeros(300, device=card)
    bias[4] = value
    rules = {"query_group": group, "corpus_group": group, "same_group": True}
    got, _ = check_softmin(x, x, 5.0, bias=bias, **rules)
    assert got.isfinite().equal(group != 1)


@pytest.mark.parametrize(
    "batches",
    [
        ((2,), (2,), (2,)),
        ((2, 3), (), ()),
        ((3,), (1,), (1, 1)),
        ((), (2,), ()),
        ((), (), (3,)),
        ((2, 1), (3,), (1,)),
        ((2, 3), (2, 1), (2, 1)),
    ],
    ids=str,
)
@pytest.mark.parametrize("width", [3, 24])
@pytest.mark.parametrize("exclude_diagonal", [False, True])
def test_batches_broadcast(card, batches, width, exclude_diagonal):
    shapes = (130, width), (140, width), (140,)
    query, corpus, bias = (
        torch.randn(*batch, *shape, device=card)
        for batch, shape in zip(batches, shapes, strict=True)
    )
    rules = {"query_mask": query[..., 0] > -1, "corpus_mask": torch.arange(140, device=card) > 9}
    check_softmin(query, corpus, 4.0, bias=bias, exclude_diagonal=exclude_diagonal, **rules)


@pytest.mark.parametrize(("n", "m"), [(0, 4), (4, 0), (0, 0)])
@pytest.mark.parametrize("batch", [(), (2,), (0,)], ids=str)
def test_no_rows(device, batch, n, m):
    inputs = [torch.randn(*batch, rows, 3, device=device, requires_grad=True) for rows in (n, m)]
    inputs.append(torch.ones((), device=device, requires_grad=True))
    got = softmin(*inputs)
    assert got.equal(torch.full((*batch, n), INF, device=device))
    assert not any(part.any() for part in torch.autograd.grad(got.sum(), inputs))


def test_a_ragged_batch_of_no_items(device):
    x, ptr = torch.randn(4, 3, device=device), tensor([0], device)
    assert softmin(x, x, tensor(1.0, device), query_ptr=ptr, corpus_ptr=ptr).eq(INF).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8, torch.uint8])
@pytest.mark.parametrize("width", [3, 37, 64])
def test_narrow_rows_give_the_bits_of_a_float32_copy(card, metric, dtype, width):
    query, corpus = ((torch.rand(rows, width, device=card) * 9).to(dtype) for rows in (200, 150))
    corpus[:9] = query[:9]

    def run(*rows):
        leaves = [part.requires_grad_() for part in rows if dtype.is_floating_point]
        temperature = torch.tensor(3.0, device=card, requires_grad=True)
        got = softmin(*rows, temperature, metric)
        of_temperature, *rest = torch.autograd.grad(got.sum(), (temperature, *leaves))
        return got, of_temperature, *(part.to(dtype) for part in rest)

    copies = query.float(), corpus.float()
    torch.testing.assert_close(run(query, corpus), run(*copies), rtol=0, atol=0)


@pytest.mark.parametrize("case", ["one", "one-batch", "one-item", "query", "corpus", "bias"])
def test_narrow_rows_that_serve_twice_are_rounded_once(device, case):
    x = torch.randn(3, 50, 20, device=device).half()

    def gradient(rows):
        other = x.to(rows.dtype)
        query, corpus, bias = {
            "one": (rows, rows, None),
            "one-batch": (rows, rows, None),
            "one-item": (rows, rows, None),
            "query": (rows, other, None),
            "corpus": (other, rows, x[..., 0]),
            "bias": (rows, rows, x[..., 0]),
        }[case]
        total = softmin(query, corpus, tensor(20.0, device), bias=bias).sum()
        return torch.autograd.grad(total, rows)[0].half()

    given = {"one-batch": x, "one-item": x[:1]}.get(case, x[0])
    assert gradient(given.clone().requires_grad_()).equal(gradient(given.float().requires_grad_()))


@pytest.mark.parametrize("width", [3, 40])
def test_an_upstream_gradient_of_any_size_stays_with_its_rows(card, width):
    query, corpus = (torch.randn(200, width, device=card, requires_grad=True) for _ in range(2))
    group = torch.arange(200, device=card) % 2
    rules = {"query_group": group, "corpus_group": group, "same_group": True}
    got = softmin(query, corpus, tensor(1e-9, card), **rules)
    plain, huge, broken = (
        torch.autograd.grad(got, corpus, torch.ones_like(got).where(group == 0, value), True)[0]
        for value in (1.0, 2.0**70, math.nan)
    )
    unscaled = huge / torch.where(group == 0, 1, 2.0**70)[:, None]
    torch.testing.assert_close(unscaled, plain, rtol=1e-4, atol=1e-4)
    assert broken[::2].equal(plain[::2])
    assert broken[1::2].isnan().any()


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (3,), (0, 3), (1, 2)], ids=str)
@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("name", ["sqeuclidean", "euclidean"])
def test_each_gradient_alone(card, name, width, wanted):
    x = torch.randn(300, width, device=card)
    inputs = [x, x[:200].clone(), tensor(2.0, card), torch.randn(200, device=card)]

    def gradients(places):
        own = [part.detach().requires_grad_(i in places) for i, part in enumerate(inputs)]
        total = softmin(*own[:3], name, own[3]).square().sum()
        return dict(zip(places, torch.autograd.grad(total, [own[i] for i in places]), strict=True))

    every = gradients(range(4))
    torch.testing.assert_close(gradients(wanted), {i: every[i] for i in wanted}, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["plain", "batch", "ragged"])
def test_higher_derivatives(device, metric, case):
    batch = (2,) if case == "batch" else ()
    shapes = (*batch, 5, 3), (6, 3), (), (*batch, 6)
    inputs = [
        (torch.rand(shape, device=device, dtype=torch.float64) + 0.5).requires_grad_()
        for shape in shapes
    ]
    rules = {
        "query_group": tensor([0, 1, -1, 1, 0], device),
        "corpus_group": tensor([1, 0, -1, 2, 1, 1], device),
        "corpus_mask": torch.arange(6, device=device) != 3,
        "query_mask": torch.arange(5, device=device) != 1,
        "exclude_diagonal": True,
    }
    if case == "ragged":
        rules |= {"query_ptr": tensor([0, 2, 4], device), "corpus_ptr": tensor([0, 1, 6], device)}

    def function(query, corpus, temperature, bias):
        got = softmin(
            query, corpus, temperature, metric, bias, **({} if case == "plain" else rules)
        )
        return got.nan_to_num(posinf=0)

    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=False)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, nondet_tol=1e-12)


def test_higher_derivatives_in_float32(device, metric):
    rows = torch.randn(2, 30, 5, device=device) + 100 * (metric != "inner_product")
    mask = torch.arange(30, device=device) > 0
    rows[:, 0] = math.nan

    def derivatives(x):
        def loss(x):
            got = softmin(
                x[0], x[1], x[0, 1, 0].abs() / 99 + 1, metric, None, None, None, mask, mask
            )
            return got[1:].sum()

        step = rows.nan_to_num().sin().to(x.dtype)
        return torch.func.jvp(torch.func.grad_and_value(loss), (x,), (step,))[1]

    for got, expected in zip(derivatives(rows), derivatives(rows.double()), strict=True):
        assert (got - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.torch_version
@pytest.mark.parametrize(
    "transform",
    [
        torch.func.jacrev,
        torch.func.jacfwd,
        torch.func.hessian,
        lambda f: torch.func.jacrev(torch.func.jacrev(f)),
        lambda f: torch.func.jacfwd(torch.func.jacfwd(f)),
        lambda f: torch.func.jacrev(torch.func.hessian(f)),
    ],
    ids=["jacrev", "jacfwd", "hessian", "rev-rev", "fwd-fwd", "third"],
)
@pytest.mark.parametrize("learns_temperature", [False, True])
def test_func_derivatives(device, transform, learns_temperature):
    def parts(x):
        return x[:2], x[2:], x[0, 0] + 1 if learns_temperature else x.new_ones(()), x[2:, 1]

    def ours(x):
        query, corpus, temperature, bias = parts(x)
        return softmin(query, corpus, temperature, "euclidean", bias).sin().sum()

    def plain(x):
        query, corpus, temperature, bias = parts(x)
        costs = (query[:, None] - corpus).square().sum(-1).sqrt() + bias
        return (-temperature * (-costs / temperature).logsumexp(-1)).sin().sum()

    batch = torch.rand(2, 5, 2, device=device, dtype=torch.float64)
    expected = torch.stack([transform(plain)(x) for x in batch])
    torch.testing.assert_close(transform(ours)(batch[0]), expected[0])
    torch.testing.assert_close(torch.vmap(transform(ours))(batch), expected)


@pytest.mark.torch_version
@pytest.mark.parametrize("mapped", [{0}, {1}, {2}, {3}, {4}, {0, 1}, {0, 1, 3, 4}], ids=str)
def test_vmap_over_any_argument(device, mapped):
    def loss(query, corpus, temperature, bias, mask):
        return softmin(query, corpus, temperature, bias=bias, corpus_mask=mask).square().sum()

    shapes = (2, 5, 4), (2, 8, 4), (), (8,), (8,)
    *arguments, mask = (torch.rand(3, *shape, device=device) + 0.1 for shape in shapes)
    arguments.append(mask > 0.3)
    function = torch.func.grad_and_value(loss, (0, 1, 3))
    dims = tuple(0 if i in mapped else None for i in range(5))
    got = torch.vmap(function, dims)(*(a if i in mapped else a[0] for i, a in enumerate(arguments)))
    for item in range(3):
        own = function(*(a[item if i in mapped else 0] for i, a in enumerate(arguments)))
        torch.testing.assert_close(([part[item] for part in got[0]], got[1][item]), own)


@pytest.mark.parametrize("width", [3, 40])
def test_results_do_not_depend_on_the_threads(metric, width):
    x = torch.randn(700, width)
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        leaf = x.clone().requires_grad_()
        got = softmin(leaf[:200], leaf, torch.tensor(1.0), metric)
        results.append((got, *torch.autograd.grad(got.sum(), leaf)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_strides_and_autocast_change_nothing(card, metric):
    x, temperature = torch.randn(41, 300, device=card).T[:, 1:], tensor([2.0], card)
    expected = softmin(x.contiguous(), x.contiguous(), temperature, metric)
    with torch.autocast(card, torch.bfloat16), torch.inference_mode():
        assert softmin(x, x, temperature, metric).equal(expected)


@pytest.mark.cuda
@pytest.mark.parametrize("pose", [None, "RTX 4090"])
@pytest.mark.parametrize("width", [3, 128, 300])
def test_results_repeat_on_lopsided_data(pose, width):
    x = torch.randn(9000, width, device="cuda")
    x[1000:1300] = x[1000] + 1e-3 * x[1000:1300]
    x[::97] = x[0]

    def run():
        leaf = x.clone().requires_grad_()
        got = softmin(leaf, leaf, tensor(0.1 * width, "cuda"), exclude_diagonal=True)
        return got, *torch.autograd.grad(got.square().sum(), leaf)

    with posing_as(pose):
        first = run()
        for _ in range(30):
            torch.testing.assert_close(run(), first, rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("width", [3, 128])
def test_no_matrix_is_kept(width):
    x, y = (torch.randn(32_768, width, device="cuda", requires_grad=True) for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(softmin(x, y, torch.tensor(10.0)).sum(), (x, y), create_graph=True)
    assert torch.cuda.max_memory_allocated() - before < 200e6


@pytest.mark.cuda
def test_a_shared_corpus_is_not_copied():
    query, corpus = (
        torch.randn(2, 50, 1, 64, device="cuda"),
        torch.randn(2, 1, 50_000, 64, device="cuda"),
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    softmin(query, corpus, torch.tensor(10.0))
    assert torch.cuda.max_memory_allocated() - before < corpus.nbytes


@pytest.mark.cuda
@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("ragged", [False, True])
def test_a_cuda_graph_replays_a_training_step(metric, width, ragged):
    x = torch.randn(500, width, device="cuda")
    temperature = torch.tensor(2.0, device="cuda")
    ptr = tensor([0, 200, 500], "cuda") if ragged else None

    def step():
        leaves = x.detach().requires_grad_(), temperature.detach().requires_grad_()
        got = softmin(leaves[0], *leaves, metric, None, ptr, ptr, exclude_diagonal=True)
        return got.detach(), *torch.autograd.grad(got.sum(), leaves)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for duplicates in (0, 100):
        x.normal_()[:duplicates] = 1
        temperature /= 2
        graph.replay()
        torch.testing.assert_close(captured, step(), rtol=0, atol=0)


@pytest.mark.cuda
def test_a_temperature_may_stay_on_the_cpu():
    x = torch.randn(9, 3, device="cuda", dtype=torch.float64, requires_grad=True)
    temperature = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    inputs = x, torch.randn_like(x).requires_grad_(), temperature
    assert gradcheck(softmin, inputs, check_forward_ad=True)
    assert gradgradcheck(softmin, inputs, nondet_tol=1e-12)
    with pytest.raises(RuntimeError, match="temperature must be positive and finite, got -1"):
        softmin(x, x, torch.tensor(-1.0))


@pytest.mark.cuda
@pytest.mark.parametrize("width", [3, 40])
def test_faults_in_values_show_as_nan(width):
    x = torch.randn(300, width, device="cuda")
    for temperature in (0.0, -1.0, INF, math.nan):
        assert softmin(x, x, tensor(temperature, "cuda")).isnan().all()
    ptr = tensor([0, 100, 200, 999], "cuda")
    got = softmin(x, x, tensor(1.0, "cuda"), query_ptr=ptr, corpus_ptr=ptr)
    assert got.isnan().equal(torch.arange(300, device="cuda") >= 200)


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("pose", [None, "RTX 4090", "T4"])
@pytest.mark.parametrize("width", [3, 9, 37, 140])
def test_every_kernel(metric, pose, width):
    x = torch.randn(170, width, device="cuda")
    x[1], x[100:] = math.nan, x[100:] + 30
    group = torch.arange(170, device="cuda") % 3
    temperature = float(distances(x, x, metric).nanmedian().abs())
    with posing_as(pose):
        check_softmin(x, x[:131], temperature, metric, query_group=group, corpus_group=group[:131])
