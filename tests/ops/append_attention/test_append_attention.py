"""Every operator gives fp64's output and caches, over shapes, types, layouts and options."""

from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, E5M2, FP16, FP32, FP64, label, normal, sized, uniform
from harness import verify_trial, verify_with_reference
from random_cases import verify_random_case

import tilewright as tw
from tilewright.stress.append_attention_cases import append_attention
from tilewright.testing import Sample, Spec
from tilewright.testing.append_accuracy import AppendExpectation, append_trial
from tilewright.testing.append_problem import append_problem
from tilewright.testing.builders import POOLS
from tilewright.testing.memory import ALIGNED_LAYOUTS, AWKWARD_LAYOUTS, bits, guarded

MIXED = [(1, 1), (3, 18), (0, 7), (1, 333), (3, 3), (0, 0), (1, 64)]
both_pairings = pytest.mark.parametrize("interleaved", [False, True])
usual_dims = pytest.mark.parametrize("dim", [64, 128, 256])


def build(device, lengths=MIXED, fields=(), **keywords):
    spec = Spec(**{"heads": 4, "kv_heads": 2, "dim": 64, "device": device} | dict(fields))
    return append_problem(*zip(*lengths, strict=True), spec, **keywords)


def verify(*arguments, **keywords):
    verify_with_reference(append_trial(build(*arguments, **keywords)))


def test_it_is_the_separate_calls(device):
    problem = build(device, fields={"dtype": FP32}, norms="qk", norm_offset=1.0, turned=32)
    given, caches = problem.options, [cache.clone() for cache in problem.caches]
    q = tw.rms_norm(problem.q, given["q_norm"], weight_offset=1.0)
    k = tw.rms_norm(problem.k, given["k_norm"], weight_offset=1.0)
    tw.rope(q, k, given["positions"], given["cos_sin"])
    table = problem.indices[2].tolist()
    slots = [
        table[request][key // 16] * 16 + key % 16
        for request, (q_len, kv_len) in enumerate(MIXED)
        for key in range(kv_len - q_len, kv_len)
    ]
    tw.write_kv_cache(k, problem.v, *caches, torch.tensor(slots, device=device))
    wanted = tw.paged_attention(q, *caches, *problem.indices)
    torch.testing.assert_close(problem.run(), wanted, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(list(problem.caches), caches, equal_nan=True)


@usual_dims
@pytest.mark.parametrize("writer", [0, 1])
@pytest.mark.parametrize(("prefix", "appended"), [(16, 1), (48, 3), (48, 48), (640, 1)])
def test_a_request_reads_what_another_appends(device, prefix, appended, writer, dim):
    """As under prefix caching, when two requests with a common start arrive together."""
    lengths = [(1, prefix + 5), (1, prefix + 5), (2, prefix + 20)]
    lengths[writer] = (appended, prefix)
    problem = build(device, lengths, {"dim": dim}, norms="qk")
    table = problem.indices[2]
    table[:, : prefix // 16] = table[writer, : prefix // 16].clone()
    verify_with_reference(append_trial(problem))


@usual_dims
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=label)
@pytest.mark.parametrize("norms", ["", "qk"])
def test_a_mixed_step(device, norms, dtype, dim):
    verify(device, fields={"dim": dim, "dtype": dtype}, norms=norms, padding=2)


@pytest.mark.parametrize("keys", [1, 2, 16, 17, 63, 64, 65, 129, 513, 1024, 3000])
def test_one_request(device, keys):
    verify(device, [(1, keys)], {"heads": sized(device, cpu=2, gpu=8), "dim": 128})


@usual_dims
@pytest.mark.parametrize("requests", [2, 3, 5, 8, 16, 17, 33, 64, 70, 300])
def test_batches(device, requests, dim):
    longest = sized(device, cpu=20, gpu=3000 if requests <= 70 else 200)
    lengths = [(1, 1 + (longest - 1 + 977 * index) % longest) for index in range(requests)]
    fields = {"dim": dim} | sized(device, cpu={"heads": 2}, gpu={"heads": 8})
    verify_trial(append_trial(build(device, lengths, fields, norms="qk")))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    "heads",
    [(1, 1), (3, 3), (9, 3), (14, 2), (32, 8), (32, 4), (16, 1), (17, 1), (71, 1), (40, 40)],
    ids=label,
)
def test_groups_of_heads(device, heads, dim):
    lengths = [(1, sized(device, cpu=20, gpu=700)), (3, 18)]
    verify(device, lengths, {"heads": heads[0], "kv_heads": heads[1], "dim": dim}, norms="qk")


@pytest.mark.parametrize("lengths", [[(1, 700)], [(3, 129), (1, 2)], MIXED], ids=len)
@pytest.mark.parametrize("page_size", [1, 3, 16, 256])
def test_page_sizes(device, page_size, lengths):
    verify(device, lengths, page_size=page_size)


@usual_dims
def test_a_static_cache_is_a_page_for_each_request(device, dim):
    size = sized(device, cpu=100, gpu=3001)
    lengths = [(1, size), (3, size // 4), (1, 1)]
    problem = build(device, lengths, {"dim": dim}, page_size=size, pages=3, pool="head_major")
    assert problem.caches[0].transpose(1, 2).is_contiguous()  # [B,Hkv,S,D]
    verify_with_reference(append_trial(problem))


@pytest.mark.parametrize("norms", ["", "qk"])
def test_a_prefill(device, norms):
    tokens = sized(device, cpu=70, gpu=4096)
    fields = sized(device, cpu={}, gpu={"heads": 32, "kv_heads": 8, "dim": 128})
    problem = build(device, [(tokens, tokens), (1, 40), (33, 50)], fields, norms=norms)
    verify_trial(append_trial(problem, sample=Sample.spread(problem.paged)))


@both_pairings
@pytest.mark.parametrize(
    "dims",
    [
        *((1, 1, 0), (2, 2, 2), (8, 8, 8), (64, 64, 0), (64, 64, 16), (64, 64, 64), (72, 72, 48)),
        *((77, 33, 38), (80, 80, 20), (96, 96, 96), (128, 128, 64), (128, 128, 24)),
        *((128, 128, 128), (192, 128, 64), (64, 256, 64), (256, 256, 64), (256, 256, 256)),
        *((512, 512, 512), (576, 512, 64)),
    ],
    ids=label,
)
def test_head_dims_and_the_dims_that_turn(device, dims, interleaved):
    fields = {"dim": dims[0], "value_dim": dims[1]}
    lengths = [(3, 18), (1, 70)]
    verify(device, lengths, fields, turned=dims[2], interleaved=interleaved, norms="qk")


@pytest.mark.parametrize("turned", [0, 64])
@pytest.mark.parametrize("norms", ["", "q", "k", "qk"])
def test_each_part_of_the_transform_is_optional(device, norms, turned):
    verify(device, turned=turned, norms=norms, norm_eps=0.5, norm_offset=float(bool(norms)))


@pytest.mark.parametrize(
    "others", [(FP16, BF16), (BF16, BF16), (FP16, FP16), (FP32, FP32), (FP64, FP16)], ids=label
)
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=label)
def test_types(device, dtype, others):
    fields = {"dtype": dtype, "index_dtype": torch.int64}
    verify(device, fields=fields, table_dtype=others[0], norm_dtype=others[1], norms="qk")


@pytest.mark.parametrize("dim", [64, 20])
@pytest.mark.parametrize("scale", [None, 0.75, 0.004, (2,), (len(MIXED), 2)], ids=label)
@pytest.mark.parametrize("cache_dtype", [BF16, E4M3, E5M2], ids=label)
def test_cache_types_and_scales(device, cache_dtype, scale, dim):
    """Under the smallest scale, e4m3 saturates."""
    scales = {
        name: uniform(scale, device, 0.3, 1.5, seed) if isinstance(scale, tuple) else scale
        for seed, name in enumerate(["k_scale", "v_scale"])
    }
    verify(device, fields={"dim": dim}, cache_dtype=cache_dtype, norms="qk", **scales)


@pytest.mark.parametrize("layout", [*ALIGNED_LAYOUTS, *AWKWARD_LAYOUTS])
@pytest.mark.parametrize("which", ["qkv", "caches", "out", "transform"])
def test_any_layout(device, which, layout):
    sources, caches, out = (
        layout if which == x else "contiguous" for x in ("qkv", "caches", "out")
    )
    problem = build(device, fields={"layouts": (sources, caches, caches)}, norms="qk")
    if which == "transform":
        given = {name: guarded(x[None, None], layout)[0, 0] for name, x in problem.options.items()}
        indices = tuple(guarded(x[None, None], layout)[0, 0] for x in problem.indices)
        problem = replace(problem, indices=indices, options=given)
    verify_with_reference(append_trial(problem, out))


@pytest.mark.parametrize("pool", POOLS[1:-1])
def test_pools(device, pool):
    verify(device, pool=pool)


@pytest.mark.parametrize("lengths", [[(1, 1500)], [(3, 400)], MIXED], ids=["one", "three", "mixed"])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"window": (0, -1)},
        {"window": (1, 1), "causal": False},
        {"window": (127, -1)},
        {"softcap": 1.5},
        {"softcap": 3e38},
        {"scale": -0.1},
        {"sinks": (4,)},
        {"alibi_slopes": (4,)},
        {"batch_invariant": True},
        {"window": (200, -1), "softcap": 30.0, "sinks": (4,), "scale": 0.2},
    ],
    ids="-".join,
)
def test_options(device, options, lengths):
    drawn = {"sinks": 3 * normal(4, device, BF16), "alibi_slopes": uniform(4, device, 0, 0.1)}
    verify(device, lengths, padding=1, **{name: drawn.get(name, x) for name, x in options.items()})


def test_rows_before_the_first_request_are_padding(device):
    problem = build(device, [(2, 9), *MIXED])
    starts, lengths, table = problem.indices
    later = replace(problem, indices=(starts[1:], lengths[1:], table[1:]))
    verify_with_reference(append_trial(later))


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("requests", [0, 2])
def test_no_new_tokens(device, requests, padding):
    spec = Spec(device=device)
    problem = append_problem([0] * requests, [5] * requests, spec, padding=padding)
    verify_with_reference(append_trial(problem))


@pytest.mark.parametrize("seed", range(60))
def test_random_cases(device, seed):
    verify_random_case(append_attention, seed, device)


@pytest.mark.parametrize("fault", ["k_cache", "v_cache", "slots", "q has", "out"])
def test_the_oracle_sees_a_small_fault(fault):
    problem = build("cpu", norms="qk")
    expectation, out = AppendExpectation(problem), problem.run()
    assert expectation.fault(out) is None
    _, _, (pages, rows) = problem.new_tokens()
    if fault == "out":
        out = problem.run(q_norm=problem.options["q_norm"] * 1.05)
    elif fault == "q has":
        bits(problem.q)[0, 0, 0] ^= 1
    elif fault == "slots":
        problem.caches[0][pages[0], rows[0] + 1, 0, 0] = 0
    else:
        bits(problem.caches[fault == "v_cache"])[pages[2], rows[2], 1, 5] ^= 1
    assert fault in expectation.fault(out)
