"""FlashAttention-3's `qv` and vLLM's `q_v`, under which a score is q.k + qv.v."""

import pytest
import torch
from plain_attention import HEADS, assert_near, exact, indices, normal, rows_of, starts

from tilewright.integrations import flash_attn_3 as fa3

ROPE, LATENT = 64, 512


def halves(rows, layout):
    """The rotary and the latent part of each row."""
    if layout == "rope first":
        return rows.split((ROPE, LATENT), dim=-1)
    latent, rope = rows.split((LATENT, ROPE), dim=-1)
    return (rope.clone(), latent.clone()) if layout == "apart" else (rope, latent)


def expect(q, k, v, qv, **options):
    return exact(torch.cat((q, qv), dim=-1), torch.cat((k, v), dim=-1), v, **options)


@pytest.mark.parametrize("layout", ["latent first", "rope first", "apart"])
def test_dense_and_packed(device, calls, layout):
    q, qv = halves(normal(device, 2, 5, HEADS, ROPE + LATENT), layout)
    k, v = halves(normal(device, 2, 21, 2, ROPE + LATENT), layout)
    wanted = torch.stack([expect(*x, causal=True)[0] for x in zip(q, k, v, qv, strict=True)])
    assert_near(fa3.flash_attn_func(q, k, v, None, True, qv), wanted)
    keys = calls[0][1][1]
    assert (keys.untyped_storage() is k.untyped_storage()) == (layout != "apart")

    bounds = (starts(device, [5, 5]), starts(device, [21, 21]))
    *packed, qv = (x.flatten(0, 1) for x in (q, k, v, qv))
    out = fa3.flash_attn_varlen_func(*packed, *bounds, causal=True, qv=qv)
    assert_near(out, wanted.flatten(0, 1))


def test_views_of_one_tensor_that_are_not_side_by_side(device):
    rows = normal(device, 1, 12, 1, ROPE + LATENT)
    q, qv = halves(normal(device, 1, 3, HEADS, ROPE + LATENT), "apart")
    k, v = rows[:, ::2, :, LATENT:], rows[:, :6, :, :LATENT]
    assert_near(fa3.flash_attn_func(q, k, v, qv=qv)[0], expect(q[0], k[0], v[0], qv[0])[0])


@pytest.mark.parametrize(("given", "meant"), [(0.05, 0.05), (None, ROPE**-0.5)])
def test_as_vllm_calls_it_no_cache_is_copied(device, calls, given, meant):
    cache = normal(device, 6, 16, LATENT + ROPE)
    k, v = (x.unsqueeze(-2) for x in halves(cache, "latent first"))
    q, qv = halves(normal(device, 3, HEADS, ROPE + LATENT), "apart")
    table, q_lens, kv_lens = indices(device, [[4, 0, 2], [5, 1, 3]]), [1, 2], [40, 17]
    out, lse = fa3.flash_attn_varlen_func(
        q=q,
        k=k,
        v=v,
        q_v=qv,
        cu_seqlens_q=starts(device, q_lens),
        seqused_k=indices(device, kv_lens),
        block_table=table,
        softmax_scale=given,
        causal=True,
        return_softmax_lse=True,
    )
    ((_, (_, keys, values, *_), _),) = calls
    assert keys.data_ptr() == values.data_ptr() == cache.data_ptr()
    for b, own in enumerate((slice(0, 1), slice(1, 3))):
        stored = (rows_of(x, table[b])[: kv_lens[b]] for x in (k, v))
        wanted, wanted_lse = expect(q[own], *stored, qv[own], causal=True, scale=meant)
        assert_near(out[own], wanted)
        assert_near(lse[:, own].half(), wanted_lse)


@pytest.mark.parametrize("layout", ["latent first", "apart"])
def test_appended_keys_count_and_rotary_leaves_qv_alone(device, layout):
    caches = halves(normal(device, 2, 32, 1, ROPE + LATENT), layout)
    q, qv = halves(normal(device, 2, 3, HEADS, ROPE + LATENT), "apart")
    k, v = halves(normal(device, 2, 3, 1, ROPE + LATENT), "apart")
    cos = torch.full((32, ROPE // 2), -1.0, device=device)  # Half a turn.
    out = fa3.flash_attn_with_kvcache(q, *caches, k, v, qv, cos, 0 * cos, 20, causal=True)
    assert torch.equal(caches[0][:, 20:23], -k) and torch.equal(caches[1][:, 20:23], v)
    for b in range(2):
        stored = (cache[b, :23] for cache in caches)
        assert_near(out[b], expect(-q[b], *stored, qv[b], causal=True)[0])


def test_compiled():
    q, qv = halves(normal("cpu", 1, 2, HEADS, ROPE + LATENT), "latent first")
    k, v = halves(normal("cpu", 1, 9, 1, ROPE + LATENT), "latent first")
    call = torch.compile(fa3.flash_attn_func, backend="aot_eager", fullgraph=True)
    assert_near(call(q, k, v, qv=qv)[0], expect(q[0], k[0], v[0], qv[0])[0])


def test_a_wrong_qv_is_named_and_nothing_is_appended():
    q, cache = normal("cpu", 1, 2, HEADS, 32), torch.zeros(2, 1, 8, 1, 32, dtype=torch.float16)
    new = normal("cpu", 2, 1, 2, 1, 32)
    for wrong in (q[..., :16], q[0], q.float(), q.to(torch.float8_e4m3fn)):
        with pytest.raises(ValueError, match=r"^qv is "):
            fa3.flash_attn_with_kvcache(q, *cache, *new, wrong, cache_seqlens=0)
    assert not cache.any()
    with pytest.raises(ValueError, match="qv and q_v were both given"):
        fa3.flash_attn_varlen_func(q, q, q, None, qv=q, q_v=q)
    wide = normal("cpu", 1, 2, 1, 320)
    with pytest.raises(ValueError, match="may add up to 576"):
        fa3.flash_attn_func(wide, wide, wide, qv=wide)
