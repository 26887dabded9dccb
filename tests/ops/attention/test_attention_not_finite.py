"""A NaN or an infinity that plain torch would pass on shows in its rows, and spares the others."""

import math
from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, E5M2, FP16, FP32, build, label, normal, spec_of
from harness import each_operator, operators_of
from product_cases import fill, operands
from product_cases import operators_of as product_operators

import tilewright as tw
from tilewright.testing import expert_layer, gemm_problem
from tilewright.testing.invocation import PlainCall
from tilewright.testing.memory import bits, poisoned
from tilewright.testing.oracle import by_head

NAN, INF = math.nan, math.inf
LENGTHS = [(1, 700), (70, 200)]


def finite(tensor):
    return tensor.float().isfinite()


def spread_fault(got, clean, must, may):
    """`must` are the rows that have to show the value, and `may` those that are allowed to."""
    if hidden := int((must & finite(got).all(dim=-1)).sum()):
        return f"{hidden} of {int(must.sum())} rows that the value touches are finite"
    same = got.float().isclose(clean.float(), rtol=0.13, atol=0.03).all(dim=-1)
    if changed := int((~same & ~may).sum()):
        return f"{changed} rows have changed, which the value does not touch"
    return None


def on_cpu(problem):
    options = {k: v.cpu() if torch.is_tensor(v) else v for k, v in problem.options.items()}
    q, k, v, *indices = (tensor.cpu() for tensor in problem.arguments)
    return replace(problem, q=q, k=k, v=v, indices=tuple(indices), options=options)


def check_attention(problem, plant, **outputs):
    """The value is planted in the first head of KV, or in a query head that reads it."""
    clean = problem.run(**outputs).clone()
    plant()
    must = ~finite(on_cpu(problem).run(backend="reference")).all(dim=-1).to(clean.device)
    assert must.any()
    may = torch.zeros_like(must)
    may[:, : problem.heads // problem.kv_heads] = True
    each_operator(
        operators_of(problem, **outputs),
        problem,
        lambda name: spread_fault(problem.run(backend=name, **outputs), clean, must, may),
    )


def plant_in(problem, name, value):
    """In one column of a row that the last request attends to, or of its last query."""
    tensor, request = by_head(getattr(problem, name), problem), problem.requests()[-1]
    batch = problem.batch - 1 if problem.kind == "dense" else 0
    row = request.q_start + request.q_len - 1 if name == "q" else request.kv_start + 21
    if problem.kind == "paged" and name != "q":
        batch, row = int(problem.indices[2][-1, 1]), 5
    return lambda: fill(tensor[batch, 0, row, 3], value)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=label)
@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_in_attention(device, kind, name, value, dtype):
    spec = spec_of(device, (64, 64), kv_heads=2, dtype=dtype)
    problem = build(kind, LENGTHS, spec, causal=True)
    check_attention(problem, plant_in(problem, name, value))


@pytest.mark.paged
@pytest.mark.parametrize("lengths", [LENGTHS, LENGTHS[::-1]], ids=["prefill", "decode"])
@pytest.mark.parametrize("dtype", [BF16, FP16, E4M3], ids=label)
@pytest.mark.parametrize(
    ("cache_dtype", "value"), [(E4M3, NAN), (E4M3, -NAN), (E5M2, NAN), (E5M2, INF), (E5M2, -INF)]
)
@pytest.mark.parametrize("name", ["k", "v"])
def test_in_an_fp8_cache(device, name, cache_dtype, value, dtype, lengths):
    spec = spec_of(device, heads=16, kv_heads=2, dtype=dtype)
    problem = build("paged", lengths, spec, cache_dtype=cache_dtype, causal=True)
    check_attention(problem, plant_in(problem, name, value))


@pytest.mark.paged
def test_in_fp8_queries(device):
    problem = build("paged", LENGTHS, spec_of(device, kv_heads=2, dtype=E4M3))
    check_attention(problem, plant_in(problem, "q", NAN))


@pytest.mark.paged
@pytest.mark.parametrize("lengths", [LENGTHS, LENGTHS[::-1]], ids=["prefill", "decode"])
@pytest.mark.parametrize("out_dtype", [E4M3, E5M2], ids=label)
def test_on_its_way_to_an_fp8_output(device, out_dtype, lengths):
    problem = build("paged", lengths, spec_of(device, kv_heads=2))
    out = poisoned(problem.out_shape, out_dtype, device)
    check_attention(problem, plant_in(problem, "v", INF), out=out)


@pytest.mark.paged
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=label)
@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, NAN) for name in ("q_scale", "k_scale", "v_scale", "out_scale", "alibi_slopes")),
        ("v_scale", INF),
        ("sinks", NAN),
        ("sinks", INF),
    ],
)
def test_in_an_option(device, name, value, softcap, dtype):
    option = torch.ones(2 if "scale" in name else 4, device=device)
    spec = spec_of(device, kv_heads=2, dtype=dtype)
    problem = build("paged", LENGTHS, spec, softcap=softcap, **{name: option})
    check_attention(problem, lambda: option[0].fill_(value))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=label)
@pytest.mark.parametrize("value", [NAN, INF])
def test_in_a_mask(device, value, dtype):
    mask = torch.zeros(4, 70, 200, device=device)
    problem = build("dense", LENGTHS, spec_of(device, kv_heads=2, dtype=dtype), mask=mask)
    check_attention(problem, lambda: mask[0, 9, 30].fill_(value))


@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("place", range(4), ids=["out_a", "lse_a", "out_b", "lse_b"])
def test_in_a_merge(device, place, value):
    parts = [normal((1, 2, 5, 16)[: 4 - i % 2], device, seed=i) for i in range(4)]
    clean, _ = tw.merge_attention(*parts)
    parts[place][0, 1, 3] = value
    rows = torch.arange(10, device=device).view(1, 2, 5) == 8
    assert spread_fault(tw.merge_attention(*parts)[0], clean, rows, rows) is None


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=label)
@pytest.mark.parametrize("block", [(1, 128), (128, 128), (-1, -1)], ids=label)
def test_quantize_keeps_it(device, block, dtype):
    x = torch.tensor([[INF, 1, 0.5, -INF, NAN]], device=device)
    problem = PlainCall(tw.quantize, (x,), {"block": block, "dtype": dtype})
    for name in [None, "reference"] if x.is_cpu else [None]:
        values, scale = problem.run(backend=name)
        restored = values.float() * scale
        assert finite(restored).equal(finite(x))
        torch.testing.assert_close(restored[0, 1:3], x[0, 1:3])


@pytest.mark.paged
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=label)
@pytest.mark.parametrize("scale", [None, 2.0**-10])
def test_a_cache_write_keeps_it_and_saturates_numbers(device, scale, dtype):
    huge, largest = torch.finfo(BF16).max, torch.finfo(dtype).max
    k = torch.tensor([[[INF, -INF, NAN, huge, -huge]]], dtype=BF16, device=device)
    for name in [None, "reference"] if k.is_cpu else [None]:
        caches = torch.zeros(2, 1, 1, 1, 5, dtype=dtype, device=device)
        slots = torch.tensor([0], device=device)
        tw.write_kv_cache(k, k, *caches, slots, k_scale=scale, v_scale=scale, backend=name)
        assert not finite(caches)[..., :3].any()
        assert caches.float()[..., 3:].flatten().tolist() == [largest, -largest] * 2


def check_rows(problem, plant, rows):
    clean = problem.run()
    plant()
    touched = torch.zeros(len(clean), dtype=torch.bool, device=clean.device)
    touched[rows] = True
    each_operator(
        product_operators(problem),
        problem,
        lambda name: spread_fault(problem.run(backend=name), clean, touched, touched),
    )


@pytest.mark.parametrize("out_dtype", [BF16, E4M3, E5M2], ids=label)
@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize("value", [NAN, INF])
def test_in_a_product(device, value, activation, out_dtype):
    options = {"activation": activation, "out_dtype": out_dtype}
    problem = gemm_problem(20, 136, 128, operands(device), **options)
    check_rows(problem, lambda: fill(problem.a[7, 3], value), 7)


@pytest.mark.parametrize("dtype", [FP32, BF16, torch.float8_e8m0fnu], ids=label)
def test_in_a_block_scale(device, dtype):
    scale = torch.full((20, 2), 2.0**-6, device=device).to(dtype)
    problem = gemm_problem(20, 136, 256, operands(device, "e4m3-blocks"), activation="relu")
    check_rows(problem.with_options(a_scale=scale), lambda: bits(scale)[7, 1].fill_(-1), 7)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=label)
@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("name", ["x", "expert_weights"])
def test_in_an_expert_layer(device, name, value, dtype, fp8):
    weights = {"b_dtype": E4M3, "scales": (None, "block")} if fp8 else {}
    problem = expert_layer(9, 4, 2, 128, 128, operands(device, dtype=dtype, **weights))
    check_rows(problem, lambda: fill(getattr(problem, name)[7, 1], value), 7)
