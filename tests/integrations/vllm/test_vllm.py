"""vLLM's kernel functions, called as its Triton back end calls them."""

import pytest
import torch
from harness import record
from plain_attention import (
    DIM,
    HEADS,
    KV_HEADS,
    assert_near,
    exact,
    indices,
    normal,
    pool,
    rows_of,
    starts,
)

from tilewright.integrations import vllm

FP8 = torch.float8_e4m3fn
Q_LENS, KV_LENS = [1, 12, 3], [30, 12, 21]


def attend(q, k, v, table, out, *, causal=True, window=(-1, -1), descale=None, **keywords):
    lengths = (starts(q.device, Q_LENS), 1, indices(q.device, KV_LENS), 1)  # Only hints, and wrong.
    options = (0.1, causal, window, table, 0, descale, descale, descale)
    assert vllm.unified_attention(q, k, v, out, *lengths, *options, **keywords) is None
    return out


def expect(q, k, v, table, **options):
    requests = zip(q.split(Q_LENS), table, KV_LENS, strict=False)
    parts = [
        exact(x, rows_of(k, pages)[:n], rows_of(v, pages)[:n], scale=0.1, **options)[0]
        for x, pages, n in requests
    ]
    return torch.cat(parts)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({}, {"causal": True}),
        ({"window": (7, 0)}, {"causal": True, "window": (7, 0)}),
        ({"window": (4, 0), "causal": False}, {"window": (4, 4)}),
        ({"window": (7, 0), "chunk_lookback": 0}, {"causal": True, "chunk": 8}),
    ],
)
def test_unified_attention(device, given, meant):
    data = (normal(device, 16, HEADS, DIM), *pool(device, 4, 2, 16))
    sinks, descale = normal(device, HEADS), torch.full((3, KV_HEADS), 9.0, device=device)
    out = attend(*data, torch.empty_like(data[0]), sinks=sinks, descale=descale, **given)
    assert_near(out, expect(*data, sinks=sinks, **meant))


def tree_bias(device):
    """Above the diagonal it has values too, which only a call that is not causal may see."""
    hidden = (torch.rand(14, 14) < 0.4).fill_diagonal_(False)
    return torch.randn(14, 14).masked_fill(hidden, -torch.inf).to(device)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({}, {"causal": True}),
        ({"window": (7, 0)}, {"causal": True, "window": (7, 0)}),
        ({"causal": False}, {}),
        ({"window": (4, 0), "causal": False}, {"window": (4, 4)}),
    ],
)
def test_qq_bias_comes_on_top_of_the_band(device, given, meant):
    data, bias = (normal(device, 16, HEADS, DIM), *pool(device, 3, 2, 16)), tree_bias(device)
    out = attend(*data, torch.empty_like(data[0]), qq_bias=bias, **given)
    assert_near(out, expect(*data, qq_bias=bias, **meant))


def test_a_graph_holds_qq_bias_with_padding_and_a_causal_flag_for_each_request(device):
    q, (k, v, table) = normal(device, 19, HEADS, DIM), pool(device, 3, 2, 16)
    out, bias = torch.empty_like(q), torch.zeros(14, 9, device=device)
    lengths = (starts(device, Q_LENS), 1, indices(device, KV_LENS), 1)
    options = (0.1, indices(device, [1, 0, 1]), (-1, -1), table, 0, None, None, None)
    replay = record(
        lambda: vllm.unified_attention(q, k, v, out, *lengths, *options, qq_bias=bias), device
    )
    whole = tree_bias(device)
    whole[:, 9:] = 0  # As vLLM reads the columns that a bias lacks.
    bias.copy_(whole[:, :9])
    replay()
    wanted = expect(q[:16], k, v, table, causal=True, qq_bias=whole)
    wanted[1:13] = expect(q[:16], k, v, table, qq_bias=whole)[1:13]
    assert_near(out[:16], wanted)
    assert not out[16:].any()


def test_a_wrong_qq_bias_is_named():
    data, bias = (normal("cpu", 16, HEADS, DIM), *pool("cpu", 3, 2, 16)), tree_bias("cpu")
    out = torch.empty_like(data[0])
    for wrong in (bias[0], bias[:0], bias[:11], bias > 0):
        with pytest.raises(ValueError, match="qq_bias"):
            attend(*data, out, qq_bias=wrong)
    with pytest.raises(NotImplementedError, match="qq_bias does not go with chunks"):
        attend(*data, out, qq_bias=bias, window=(7, 0), chunk_lookback=0)


def test_alibi_is_vllms_or_is_refused(device):
    q, (k, v, table) = normal(device, 16, HEADS, DIM), pool(device, 3, 2, 16)
    slopes = torch.rand(HEADS, device=device)
    out = attend(q, k, v, table, torch.empty_like(q), alibi_slopes=slopes)
    assert_near(out, expect(q, k, v, table, causal=True, slopes=slopes))
    for other in ({"sinks": slopes}, {"causal": False}, {"causal": indices(device, [1, 0, 1])}):
        with pytest.raises(NotImplementedError, match="alibi_slopes needs"):
            attend(q, k, v, table, out, alibi_slopes=slopes, **other)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32])
def test_unified_attention_with_a_causal_flag_for_each_request(device, dtype):
    data = (normal(device, 16, HEADS, DIM), *pool(device, 3, 2, 16))
    flags, sinks = torch.tensor([1, 0, 1], dtype=dtype, device=device), normal(device, HEADS)
    out = attend(*data, torch.empty_like(data[0]), causal=flags, window=(4, 0), sinks=sinks)
    wanted = expect(*data, causal=True, window=(4, 0), sinks=sinks)
    wanted[1:13] = expect(*data, window=(4, 4), sinks=sinks)[1:13]
    assert_near(out, wanted)
    with pytest.raises(ValueError, match=r"causal has shape \[2\]"):
        attend(*data, out, causal=flags[:2])


@pytest.mark.parametrize("q_type", [torch.float16, FP8])
@pytest.mark.parametrize("out_type", [torch.float16, FP8])
def test_unified_attention_in_fp8(device, q_type, out_type):
    q, (k, v, table) = normal(device, 16, HEADS, DIM, dtype=q_type), pool(device, 3, 2, 16, FP8)
    half = torch.tensor(0.5, device=device)
    keywords = {"descale": half.expand(3, KV_HEADS), "kv_quant_mode": 1}
    keywords["output_scale"] = half if out_type == FP8 else None
    out = attend(q, k, v, table, torch.empty_like(q, dtype=out_type), **keywords).float().cpu()
    true_q = q.float() / (2 if q_type == FP8 else 1)
    wanted = expect(true_q, k.float() / 2, v.float() / 2, table, causal=True)
    assert (out / (2 if out_type == FP8 else 1) - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize(
    ("name", "dtype"), [("auto", torch.float16), ("fp8", FP8), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_reshape_and_cache_flash(device, name, dtype):
    stored = dtype if name == "auto" else torch.uint8
    caches = torch.zeros(2, 3, KV_HEADS, 4, DIM, dtype=stored, device=device).transpose(2, 3)
    new, scales = normal(device, 2, 5, KV_HEADS, DIM), torch.tensor([0.5, 2.0], device=device)
    slots = torch.tensor([9, -1, 2], device=device)
    vllm.reshape_and_cache_flash(*new, *caches, slots, name, *scales)
    wanted = torch.zeros(2, 12, KV_HEADS, DIM, device=device)
    scaled = new if name == "auto" else new / scales.view(2, 1, 1, 1)
    wanted[:, [9, 2]] = scaled[:, [0, 2]].to(dtype).float()
    assert torch.equal(caches.view(dtype).float().flatten(1, 2), wanted)


@pytest.mark.parametrize("with_context", [None, 4])
def test_merge_attn_states(device, with_context):
    parts, sums = normal(device, 2, 6, HEADS, DIM), torch.randn(2, HEADS, 6, device=device)
    sums[0, 0, 1], sums[1, 2, 3] = torch.inf, -torch.inf
    meant = sums.cpu().double().nan_to_num(posinf=-torch.inf, neginf=-torch.inf)
    meant[0, :, with_context or 6 :] = -torch.inf
    wanted = (meant.softmax(0).mT[..., None] * parts.cpu()).sum(0)
    inputs = (parts[0], sums[0], parts[1], sums[1])

    quantised, scale = torch.empty_like(parts[0], dtype=FP8), torch.tensor([0.004], device=device)
    vllm.merge_attn_states(quantised, *inputs, None, with_context, scale)
    saturated = (wanted / 0.004).clamp(-448, 448)
    torch.testing.assert_close(quantised.cpu().double(), saturated, atol=0.5, rtol=0.07)

    lse = torch.empty_like(sums[0])
    vllm.merge_attn_states(parts[0], *inputs, lse, with_context)
    assert_near(parts[0], wanted)
    assert_near(lse, meant.logsumexp(0))


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2])
def test_merging_into_fp8_saturates_only_finite_values(device, dtype):
    part, lse = normal(device, 2, 1, 4), torch.zeros(1, 2, device=device)
    part[:, 0] = torch.tensor([torch.inf, -torch.inf, torch.nan, 6e4])
    out, scale = torch.empty_like(part, dtype=dtype), torch.tensor(0.01, device=device)
    vllm.merge_attn_states(out, part, lse, part, lse, None, 1, scale)
    assert not out.float()[..., :3].isfinite().any()
    assert (out.float()[..., 3] == torch.finfo(dtype).max).all()


def test_arguments_that_contradict_each_other():
    q, (k, v, table) = normal("cpu", 16, HEADS, DIM), pool("cpu", 3, 2, 16)
    with pytest.raises(ValueError, match="must be fp8, as kv_quant_mode"):
        attend(q, k, v, table, torch.empty_like(q), kv_quant_mode=1)
    new, scale = k[0, :2].clone(), torch.tensor(0.5)
    for name, dtype in (("auto", FP8), ("bfloat16", torch.float16), ("fp8", torch.float16)):
        with pytest.raises(ValueError, match=f"as kv_cache_dtype is '{name}'"):
            caches = (k.to(dtype), v.to(dtype))
            vllm.reshape_and_cache_flash(new, new, *caches, table[0], name, scale, scale)
    parts = (q, torch.zeros(HEADS, 16)) * 2
    with pytest.raises(ValueError, match="prefill_tokens_with_context is -1"):
        vllm.merge_attn_states(torch.empty_like(q), *parts, None, -1)
    with pytest.raises(ValueError, match=r"output is torch\.int32"):
        vllm.merge_attn_states(q.int(), *parts)


def test_what_is_not_supported_says_so():
    q, (k, v, table) = normal("cpu", 16, HEADS, DIM), pool("cpu", 3, 2, 16)
    for name, value in {"mm_prefix_range": q, "kv_quant_mode": 2, "chunk_lookback": 1}.items():
        with pytest.raises(NotImplementedError, match=name):
            attend(q, k, v, table, torch.empty_like(q), **{name: value})
    with pytest.raises(NotImplementedError, match="'nvfp4'"):
        vllm.reshape_and_cache_flash(q, q, k, v, table[0], "nvfp4", None, None)
