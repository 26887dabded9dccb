"""`index_top_k` picks the keys that fp64 picks, in order, with ties to the lower position."""

import itertools

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, label, normal, sized
from harness import each_operator, needs_cuda_build, record, verify_trial, verify_with_reference

import tilewright as tw
from tilewright._discovery import Inquiry
from tilewright.stress.dice import Dice
from tilewright.stress.sparse_cases import index_top_k
from tilewright.testing.memory import bits
from tilewright.testing.sparse import IndexExpectation, index_trial
from tilewright.testing.sparse_caches import cache_of, token_bytes

each_layout = pytest.mark.parametrize("layout", [None, "indexer"])
WRONG = 2**31 - 1


def problem(device, visible, layout=None, *, heads=8, dtype=BF16, pages=None):
    """`visible` has a list for each request. With few `pages`, they repeat."""
    counts = list(itertools.chain(*visible))
    columns = max(counts) // 64 + 1
    pages = pages or columns * len(visible)
    table = normal((len(visible) * columns,), device, FP32, 0).argsort() % pages
    keys = normal((pages, 64, 128), device, dtype, 1)
    starts = itertools.accumulate(map(len, visible), initial=0)
    return [
        normal((len(counts), heads, 128), device, dtype, 2),
        cache_of(keys, layout, round_scales=False),
        normal((len(counts), heads), device, FP32, 3),
        *(table.new_tensor(list(x)).int() for x in (starts, counts)),
        table.view(-1, columns).int(),
    ]


def test_known_values(device):
    keys = torch.tensor([[1.0, 0], [3, 1], [-9, 0], [2, 0], [0, 5], [2, -4]], device=device)
    q = torch.eye(2, device=device).expand(4, 2, 2)
    weights = q.new_tensor([1, -1]).expand(4, 2)  # The scores are 1, 2, 0, 2, -5 and 2.
    indices = [torch.tensor(x, device=device) for x in ([0, 3], [6, 3, 1, 6], [[1, 0]])]
    positions = tw.index_top_k(q, keys.view(2, 3, 1, 2).flip(0), weights, *indices, 2)
    assert positions.tolist() == [[1, 3], [0, 1], [0, -1], [-1, -1]]


def test_the_check_sees_a_wrong_tie_a_wrong_key_and_a_wrong_order():
    keys, q = torch.tensor([1.0, 2, 2, 3]).view(1, 4, 1, 1), torch.ones(1, 1, 1)
    indices = map(torch.tensor, ([0, 1], [4], [[0]]))
    fault = IndexExpectation(q, keys, q[0], *indices, 2).fault
    assert fault(torch.IntTensor([[1, 3]])) is None
    for picks, word in (
        ([2, 3], "tie"),
        ([0, 3], "keeps"),
        ([3, 1], "ascend"),
        ([3, -1], "ascend"),
    ):
        assert word in fault(torch.IntTensor([picks]))


@each_layout
@pytest.mark.parametrize("dtype", [FP16, BF16, E4M3], ids=label)
@pytest.mark.parametrize("heads", [3, 64, 128])
def test_types_and_head_counts(device, heads, dtype, layout):
    tensors = problem(device, [[0, 100, 101], [], [700]], layout, heads=heads, dtype=dtype)
    verify_trial(index_trial(*tensors, top_k=100, layout=layout))


@each_layout
@pytest.mark.parametrize("top_k", [1, 2048, 5000])
def test_long_rows(device, top_k, layout):
    visible = [[2049, 4097], [sized(device, cpu=6001, gpu=33001)]]
    verify_trial(index_trial(*problem(device, visible, layout), top_k=top_k, layout=layout))


@each_layout
@pytest.mark.parametrize(("heads", "dtype"), [(64, E4M3), (5, E4M3), (128, E4M3), (64, BF16)])
def test_fast_accum_keeps_14_bits_of_e4m3_products_and_all_of_others(device, heads, dtype, layout):
    visible = [[700, 701, 702, 703, 704], [sized(device, cpu=900, gpu=9000)]]
    tensors = problem(device, visible, layout, heads=heads, dtype=dtype)
    verify_trial(index_trial(*tensors, top_k=200, layout=layout, fast_accum=True))


@pytest.mark.parametrize("seed", range(40))
def test_random_cases(device, seed):
    verify_with_reference(index_top_k(Dice(f"index {seed}", device)))


@each_layout
def test_a_row_of_ties_keeps_its_first_keys(device, layout):
    tensors = problem(device, [[5000, 5000]], layout, pages=1)
    tensors[2][0] = 0
    trial = index_trial(*tensors, top_k=300, layout=layout)
    verify_trial(trial)
    assert trial.run(None, {})[0][0].tolist() == list(range(300))


@pytest.mark.gpu
@pytest.mark.parametrize("top_k", [1, 2048, 5120, 5121, 32768, 40000])
def test_ties_across_the_chunks_that_the_selection_holds(top_k):
    tensors = problem(torch.device("cuda"), [[32768, 32769, 70000, 70000]], "indexer", pages=2)
    tensors[2][3] = 0
    verify_trial(index_trial(*tensors, top_k=top_k, layout="indexer"))


@pytest.mark.gpu
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("trend", ["rising", "falling", "one outlier", "narrow"])
def test_no_order_of_scores_loses_a_key_that_is_dropped_early(trend, sign):
    """A key's score is its size, which is spread over many octaves or over hardly any."""
    count, device = 60_000, torch.device("cuda")
    tensors = problem(device, [[count, count - 7, 30_000, 2100, 9]], heads=1)
    steps = torch.linspace(-30, 30, count + 32, device=device)
    sizes = {
        "rising": steps.exp2(),
        "falling": (-steps).exp2(),
        "one outlier": steps.sin().index_fill(0, torch.arange(32, device=device), 1e20) + 2,
        "narrow": 1 + steps.sin() / 64,
    }[trend]
    q, cache, weights, *_, table = tensors
    q.zero_()[..., 0], weights[:] = 1, sign
    cache[table[0].long(), :, 0, 0] = sizes.view(-1, 64).to(BF16)
    verify_trial(index_trial(*tensors, top_k=2048))


@pytest.mark.gpu
@pytest.mark.parametrize(("pages", "top_k"), [(3, 2048), (4000, 2048), (4000, 2**20 + 5)])
def test_rows_of_several_slabs(pages, top_k):
    visible = [[2_200_001, 2**20, 2**20 + 1, 10], [2**21]]
    tensors = problem(torch.device("cuda"), visible, "indexer", pages=pages)
    verify_trial(index_trial(*tensors, top_k=top_k, layout="indexer"))


@pytest.mark.gpu
def test_more_queries_and_requests_than_a_slab_holds():
    tensors = problem(torch.device("cuda"), [[300 + i, 300] for i in range(1100)], pages=50)
    tensors[5] = torch.nn.functional.pad(tensors[5], (0, 1500), value=-1)
    verify_trial(index_trial(*tensors, top_k=64, sample=[*range(0, 2200, 61), 2199]))


@needs_cuda_build
@pytest.mark.parametrize("target", ["cpu", "80", "90a"])
@pytest.mark.parametrize("top_k", [2048, 2**24])
@pytest.mark.parametrize(("queries", "columns"), [(1, 2**23), (4096, 512), (2**20, 2**14)])
def test_the_workspace_is_bounded(target, queries, columns, top_k):
    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    q, cache = empty(queries, 64, 128, dtype=BF16), empty(9, 64, 1, 128, dtype=BF16)
    tensors = (q, cache, q[..., 0], empty(2), empty(queries), empty(1, columns))
    sizes = [x.workspace_bytes for x in Inquiry(tw.index_top_k, *tensors, top_k).operators(target)]
    assert max(sizes) <= 256 << 20


@each_layout
def test_nan_is_the_best_score_and_unseen_keys_do_not_count(device, layout):
    q, cache, weights, starts, visible, table = problem(device, [[64, 190]], layout)
    keys = token_bytes(cache, layout)[0] if layout else cache[:, :, 0]
    bits(keys)[int(table[0, 2]), [5, 62, 63]] = -1
    trial = index_trial(q, cache, weights, starts, visible, table, top_k=3, layout=layout)
    verify_with_reference(trial)
    assert 133 in trial.run(None, {})[0][1]


def test_negative_scales(device):
    tensors = problem(device, [[500]], "indexer")
    token_bytes(tensors[1], "indexer")[1][:, ::3, 3] |= 0x80
    verify_with_reference(index_trial(*tensors, top_k=50, layout="indexer"))


@pytest.mark.parametrize(("queries", "requests", "columns"), [(0, 1, 2), (2, 0, 2), (2, 1, 0)])
def test_empty_tensors(device, queries, requests, columns):
    q, cache = torch.ones(queries, 4, 128, device=device), torch.ones(0, 8, 1, 128, device=device)
    starts = torch.tensor([0, queries][: requests + 1], device=device)
    indices = (starts, starts.new_zeros(queries), starts.new_zeros(requests, columns))
    assert tw.index_top_k(q, cache, q[..., 0], *indices, 3).tolist() == [[-1] * 3] * queries


@pytest.mark.parametrize(
    ("name", "place", "value", "spoilt"),
    [
        ("visible", 1, -1, [1]),
        ("visible", 2, 10**6, [2]),
        ("block_table", (1, 0), -1, [2, 3]),
        ("block_table", (1, 2), 10**6, [3]),
        ("cu_seqlens_q", 1, 99, [0, 1, 2, 3]),
    ],
)
def test_a_wrong_index(device, name, place, value, spoilt):
    tensors = problem(device, [[200, 201], [5, 200], [150]], "indexer")
    right = [t for t in range(5) if t not in spoilt]
    trial = index_trial(*tensors, top_k=20, layout="indexer", sample=right)
    tensors[3 + ["cu_seqlens_q", "visible", "block_table"].index(name)][place] = value
    if device.type == "cpu":
        with pytest.raises(ValueError, match=rf"^{name}\[.* is {value}"):
            trial.fault()
        return

    def check(backend):
        (positions,) = trial.run(backend, {})
        marked = (positions[spoilt] == WRONG).all()
        return trial.judge(positions) or (None if marked else "a wrong row is not marked")

    each_operator(trial.operators(), trial, check)


def test_in_a_graph_and_under_torch_compile(device):
    tensors = problem(device, [[900], [300, 301]], "indexer", dtype=E4M3)
    visible = tensors[4].clone()

    def choose(*tensors):
        return tw.index_top_k(*tensors, 40, layout="indexer")

    tensors[4].fill_(7)
    replay = record(lambda: choose(*tensors), device)
    tensors[4].copy_(visible)
    compiled = torch.compile(choose, backend="aot_eager", fullgraph=True, dynamic=True)
    assert IndexExpectation(*tensors, 40, layout="indexer").fault(replay()) is None
    assert torch.equal(compiled(*tensors), replay())


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", {"q": torch.ones(2, 128)}),
        ("q", {"q": torch.ones(2, 129, 128)}),
        ("q", {"q": torch.ones(2, 4, 256)}),
        ("q", {"q": torch.ones(2, 4, 128).double()}),
        ("k_cache", {"k_cache": torch.ones(3, 8, 1, 128).half()}),
        ("k_cache", {"k_cache": torch.ones(3, 8, 1, 64)}),
        ("k_cache", {"layout": "indexer"}),
        ("layout", {"k_cache": torch.ones(3, 8, 1, 132, dtype=torch.uint8)}),
        ("layout", {"layout": "v4"}),
        ("weights", {"weights": torch.ones(2, 5)}),
        ("weights", {"weights": torch.ones(2, 4).int()}),
        ("cu_seqlens_q", {"cu_seqlens_q": torch.arange(0)}),
        ("visible", {"visible": torch.arange(1)}),
        ("block_table", {"block_table": torch.arange(2)}),
        ("block_table", {"block_table": torch.zeros(2, 2).long()}),
        ("top_k", {"top_k": 0}),
        ("top_k", {"top_k": -1}),
        ("top_k", {"top_k": 2**60}),
        ("top_k", {"top_k": 2**24 + 1}),
    ],
)
def test_a_wrong_argument_is_named(name, change):
    good = {"q": torch.ones(2, 4, 128), "k_cache": torch.ones(3, 8, 1, 128), "top_k": 4}
    good |= {"weights": torch.ones(2, 4), "cu_seqlens_q": torch.tensor([0, 2])}
    good |= {"visible": torch.tensor([3, 9]), "block_table": torch.tensor([[2, 0]])}
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        tw.index_top_k(**good | change)
