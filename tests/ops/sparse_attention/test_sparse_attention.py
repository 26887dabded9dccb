"""`sparse_attention` against fp64, over plain caches and the engines' fp8 ones."""

import math

import pytest
import torch
from cases import BF16, E4M3, FP16, FP32, label, normal, sized
from harness import each_operator, record, verify_trial, verify_with_reference

import tilewright as tw
from tilewright.stress.dice import Dice
from tilewright.stress.sparse_cases import sparse_attention
from tilewright.testing.memory import bits
from tilewright.testing.sparse import SparseExpectation, sparse_trial
from tilewright.testing.sparse_caches import FORMATS, cache_of, decode

each_layout = pytest.mark.parametrize("layout", [None, "v3.2", "v4"])


def problem(device, layout=None, *, queries=3, heads=5, width=70, dtype=BF16, page_size=16, seed=0):
    """q, a cache of 40 pages, and distinct slots for each query as far as they last."""
    dim = FORMATS[layout].dim if layout else 576
    keys = normal((40, page_size, dim), device, dtype, seed)
    ranks = normal((queries, max(width, 40 * page_size)), device, FP32, seed + 1)
    indices = (ranks.argsort()[:, :width] % (40 * page_size)).int()
    cache = cache_of(keys, layout, "padded_pages", round_scales=False)
    return normal((queries, heads, dim), device, dtype, seed + 2), cache, indices


def test_known_values(device):
    cache = torch.tensor([[1.0, 0], [0, math.log(2)], [math.nan] * 2, [4, 0]], device=device)
    q = torch.tensor([[[0.0, 1]]], device=device).expand(3, 1, 2)
    indices = torch.tensor([[0, -1, 1, 2], [3, 3, 0, 9], [-5, 2, 2, 2]], device=device)
    options = {"lengths": indices.new_tensor([3, 3, 1]), "scale": 1, "value_dim": 1}
    out, lse = tw.sparse_attention(
        q, cache.view(2, 2, 1, 2), indices, sinks=q.new_zeros(1), return_lse=True, **options
    )
    torch.testing.assert_close(out.flatten(), q.new_tensor([1 / 4, 9 / 4, 0]))
    torch.testing.assert_close(lse, q.new_tensor([[4, 4, 1]]).log())


def test_the_check_sees_one_lost_key_and_one_wrong_value():
    q, cache, indices = problem(torch.device("cpu"), width=512)
    fault = SparseExpectation(q, cache, indices).fault
    out, lse = tw.sparse_attention(q, cache, indices, return_lse=True)
    assert fault(out, lse) is None
    assert "lse" in fault(out, tw.sparse_attention(q, cache, indices[:, 1:], return_lse=True)[1])
    out[1, 2, 3] += 0.02
    assert "queries 1; heads 2; columns 3" in fault(out)


@each_layout
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=label)
@pytest.mark.parametrize("heads", [1, 16, 40, 128])
def test_any_head_count(device, heads, dtype, layout):
    tensors = problem(device, layout, queries=2, heads=heads, dtype=dtype)
    verify_trial(sparse_trial(*tensors, layout=layout))


@each_layout
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_the_accuracy_promise_over_2048_keys(device, layout, batch_invariant):
    q, cache, indices = problem(device, layout, queries=2, heads=16, width=2048, page_size=64)
    trial = sparse_trial(q, cache, indices, layout=layout, batch_invariant=batch_invariant)
    verify_trial(trial)

    def attend(dtype):
        keys = decode(cache, layout, indices).to(dtype)
        return (q.to(dtype) @ keys.mT * q.shape[2] ** -0.5).softmax(dim=2) @ keys[..., :512]

    exact = attend(torch.float64)
    bound = 2 * (attend(BF16) - exact).abs().max() + 2 * torch.finfo(BF16).eps * exact.abs().max()
    assert (trial.run(None, {})[0] - exact).abs().max() <= bound


@pytest.mark.parametrize("layout", [None, "v4"])
def test_a_window_and_picks_in_one_softmax(device, layout):
    q, cache, window = problem(device, layout, queries=4, heads=20, width=128, page_size=64)
    _, extra_cache, picks = problem(device, layout, queries=4, width=100, page_size=3, seed=5)
    options = {"extra_cache": extra_cache, "extra_indices": picks.long(), "layout": layout}
    options["lengths"] = window.new_tensor([128, 0, 33, 0])
    options["extra_lengths"] = window.new_tensor([100, 65, 0, 0])
    options["sinks"] = normal((20,), device, FP32, 9) * 3
    verify_with_reference(sparse_trial(q, cache, window, **options))


@pytest.mark.parametrize("seed", range(48))
def test_random_cases(device, seed):
    verify_with_reference(sparse_attention(Dice(f"sparse {seed}", device)))


@pytest.mark.gpu
@each_layout
def test_more_queries_than_the_gpu_holds_at_once(layout):
    tensors = problem(torch.device("cuda"), layout, queries=700, heads=64, width=200)
    verify_trial(sparse_trial(*tensors, layout=layout, sample=range(0, 700, 23)))


@pytest.mark.gpu
def test_pages_past_four_gigabytes():
    q, cache, indices = problem(torch.device("cuda"), "v3.2", width=40)
    far = torch.empty(40, 2**27, dtype=torch.uint8, device="cuda")[:, : 16 * 656].view(cache.shape)
    verify_trial(sparse_trial(q, far.copy_(cache), indices, layout="v3.2"))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=label)
def test_logits_that_rise_steeply_from_block_to_block(device, dtype):
    q, cache, indices = problem(device, queries=1, width=300, dtype=dtype)
    order = (decode(cache, None, indices[0]) @ q[0, 0].double()).argsort()
    verify_with_reference(sparse_trial(q, cache, indices[:, order], scale=8))


@pytest.mark.parametrize("layout", ["v3.2", "v4"])
@pytest.mark.parametrize("power", [-30, 0, 30])
def test_bf16_keeps_its_range_over_codes_and_beside_a_huge_key_with_no_weight(
    device, layout, power
):
    q, _, indices = problem(device, layout, queries=1, heads=20, width=200)
    keys = normal((40, 16, q.shape[2]), device, BF16, 5) * 2.0 ** max(power, 0)
    keys.flatten(0, 1)[indices[0, [3, 150]]] = -(2.0**60)
    cache = cache_of(keys, layout, round_scales=False)
    q = q.abs() * 2.0**-power
    verify_trial(sparse_trial(q, cache, indices, layout=layout, scale=2.0 ** min(power, 0) / 24))


@each_layout
def test_nan_reaches_only_the_rows_that_use_it(device, layout):
    q, cache, indices = problem(device, layout, queries=4, width=200)
    indices = indices.where(indices >= 16, -1)
    bits(cache)[0] = -1
    indices[1, 150], q[2, 3, 7] = 5, math.nan
    trial = sparse_trial(q, cache, indices, layout=layout, return_max_logits=True)
    verify_trial(trial)
    spoilt = trial.run(None, {})[0].isnan().all(dim=2)
    assert spoilt.sum(dim=1).tolist() == [0, 5, 1, 0]


@pytest.mark.parametrize(("queries", "heads", "width"), [(0, 4, 8), (2, 0, 8), (2, 4, 0)])
def test_empty_tensors(device, queries, heads, width):
    q, cache, indices = problem(device, queries=queries, heads=heads, width=width)
    out, lse = tw.sparse_attention(q, cache[:0], indices.fill_(-1), return_lse=True)
    assert (out.shape, lse.shape) == ((queries, heads, 512), (heads, queries))
    assert not out.any()
    assert lse.isneginf().all()


@each_layout
@pytest.mark.parametrize(
    ("name", "value"),
    [("indices", 640), ("indices", 2**32), ("indices", 2**31), ("lengths", -1), ("lengths", 301)],
)
def test_a_wrong_index(device, layout, name, value):
    q, cache, indices = problem(device, layout, width=300)
    tensors = {"indices": indices.long(), "lengths": indices.new_full((3,), 300)}
    trial = sparse_trial(q, cache, layout=layout, sample=[0, 2], **tensors)
    tensors[name][(1, 200) if name == "indices" else 1] = value
    if device.type == "cpu":
        with pytest.raises(ValueError, match=rf"^{name}\[1.* is {value}"):
            trial.fault()
        return

    def check(backend):
        out, lse = trial.run(backend, {})
        marked = out[1].isnan().all() and lse[:, 1].isnan().all()
        return trial.judge(out, lse) or (None if marked else "the wrong row is not NaN")

    each_operator(trial.operators(), trial, check)


@each_layout
def test_bits_repeat_and_can_be_independent_of_the_batch(device, layout):
    queries = sized(device, cpu=3, gpu=300)
    q, cache, indices = problem(device, layout, queries=queries, heads=17, width=400)

    def check(name):
        def run(rows, **options):
            options |= {"layout": layout, "backend": name}
            return bits(tw.sparse_attention(q[rows], cache, indices[rows], **options))

        alone, together = (run(rows, batch_invariant=True) for rows in (slice(2, 3), slice(None)))
        if not torch.equal(alone[0], together[2]):
            return "a query's bits depend on the batch"
        runs = [run(slice(3)) for _ in range(sized(device, cpu=2, gpu=30))]
        return None if (torch.stack(runs) == runs[0]).all() else "runs differ"

    names = [
        x.name
        for x in tw.supported_operators(tw.sparse_attention, q, cache, indices, layout=layout)
    ]
    each_operator([None, *names], f"{layout} {queries} queries", check)


def test_in_a_graph_and_under_torch_compile(device):
    q, cache, indices = problem(device, "v3.2", width=300)
    lengths = indices.new_zeros(3)

    def attend(q, indices, lengths):
        return tw.sparse_attention(
            q, cache, indices, layout="v3.2", lengths=lengths, return_lse=True
        )

    replay = record(lambda: attend(q, indices, lengths), device)
    lengths.copy_(lengths.new_tensor([300, 7, 100]))
    indices.copy_(indices.flip(0))
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    fault = SparseExpectation(q, cache, indices, layout="v3.2", lengths=lengths).fault
    assert fault(*replay()) is None
    assert fault(*compiled(q, indices, lengths)) is None


def test_a_compiled_output_is_as_wide_as_its_values():
    compiled = torch.compile(
        lambda *tensors: tw.sparse_attention(*tensors) + 1, backend="aot_eager", dynamic=True
    )
    for dim in (24, 40, 576):
        q, cache = torch.ones(2, 3, dim), torch.ones(4, 5, 1, dim)
        assert torch.equal(compiled(q, cache, torch.arange(12).view(2, 6)), 2 * q[..., :512])


def test_autocast_gives_q_the_type_of_a_plain_cache():
    q, cache, indices = problem(torch.device("cpu"), dtype=FP16)
    with torch.autocast("cpu"):
        assert tw.sparse_attention(q.float(), cache, indices).dtype == FP16


BYTES = torch.zeros(2, 4, 1, 584, dtype=torch.uint8)
PLAIN = torch.zeros(2, 4, 1, 512, dtype=BF16)
SLOTS = torch.zeros(3, 6, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", {"q": torch.ones(3, 512, dtype=BF16)}),
        ("q", {"q": torch.ones((), dtype=BF16)}),
        ("q", {"q": torch.ones(3, 2, 512)}),
        ("q", {"q": torch.ones(3, 2, 512).to(E4M3)}),
        ("q", {"q": torch.ones(3, 2, 576, dtype=BF16)}),
        ("layout", {"layout": None}),
        ("layout", {"layout": "v5"}),
        ("cache", {"cache": PLAIN}),
        ("cache", {"cache": PLAIN.half(), "layout": None}),
        ("cache", {"cache": PLAIN.expand(2, 4, 2, 512), "layout": None}),
        ("cache", {"cache": BYTES[..., :576]}),
        ("cache", {"cache": BYTES[:1].expand(2**29, -1, -1, -1)}),
        ("indices", {"indices": SLOTS[:2]}),
        ("indices", {"indices": SLOTS[:, None]}),
        ("indices", {"indices": SLOTS.byte()}),
        ("lengths", {"lengths": SLOTS[0]}),
        ("value_dim", {"value_dim": 0}),
        ("value_dim", {"value_dim": 513}),
        ("extra_indices", {"extra_cache": BYTES}),
        ("extra_cache", {"extra_indices": SLOTS}),
        ("extra_cache", {"extra_lengths": SLOTS[:, 0]}),
        ("extra_cache", {"extra_cache": PLAIN, "extra_indices": SLOTS}),
        ("extra_indices", {"extra_cache": BYTES, "extra_indices": SLOTS + 8}),
        ("scale", {"scale": math.nan}),
        ("sinks", {"sinks": torch.ones(3)}),
        ("out", {"out": torch.ones(3, 2, 512)}),
        ("out", {"out": torch.ones(3, 2, 448, dtype=BF16)}),
    ],
)
def test_a_wrong_argument_is_named(name, change):
    good = {
        "q": torch.ones(3, 2, 512, dtype=BF16),
        "cache": BYTES,
        "indices": SLOTS,
        "layout": "v4",
    }
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        tw.sparse_attention(**good | change)
