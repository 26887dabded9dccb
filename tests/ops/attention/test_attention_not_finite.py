"""A NaN or an infinity that plain torch would pass on shows in its rows, and spares the others."""

from dataclasses import replace

import pytest
import torch
from cases import BF16, E4M3, E5M2, FP16, FP32, build, label, spec_of
from harness import each_operator, operators_of
from not_finite import INF, NAN, finite, spread_fault
from product_cases import fill

from tilewright.testing.memory import poisoned
from tilewright.testing.oracle import by_head

LENGTHS = [(1, 700), (70, 200)]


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
