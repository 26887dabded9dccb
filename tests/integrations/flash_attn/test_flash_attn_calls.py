"""The flash-attn 2 and 3 functions that append to no cache."""

import random

import pytest
import torch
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

from tilewright.integrations import flash_attn as fa2
from tilewright.integrations import flash_attn_3 as fa3

Q_LENS, KV_LENS = [5, 0, 23, 1, 9], [31, 4, 23, 17, 3]
BANDS = [(False, (-1, -1)), (True, (-1, -1)), (False, (4, 2))]


def dense_inputs(device, queries, keys):
    return normal(device, 2, queries, HEADS, DIM), normal(device, 2, keys, 2, KV_HEADS, DIM)


def packed_inputs(device):
    q, kv = normal(device, sum(Q_LENS), HEADS, DIM), normal(device, sum(KV_LENS), 2, KV_HEADS, DIM)
    return q, kv, (starts(device, Q_LENS), starts(device, KV_LENS), max(Q_LENS), max(KV_LENS))


def test_version_2_dense_by_position(device):
    (q, kv), slopes = dense_inputs(device, 9, 6), torch.rand(2, HEADS, device=device)
    options = (0.0, 0.2, False, torch.tensor([3, 1]), 2.0, slopes, False, True)
    out, lse, probabilities = fa2.flash_attn_kvpacked_func(q, kv, *options)
    assert out.is_contiguous() and probabilities.numel() == 0
    for b in range(2):
        wanted, wanted_lse = exact(
            q[b], *kv[b].unbind(1), scale=0.2, window=(3, 1), softcap=2.0, slopes=slopes[b]
        )
        assert_near(out[b], wanted)
        assert lse[b, :, :2].isposinf().all()
        assert_near(lse[b, :, 2:].half(), wanted_lse[:, 2:])


def test_version_2_varlen(device):
    q, kv, lengths = packed_inputs(device)
    out = fa2.flash_attn_varlen_kvpacked_func(q, kv, *lengths, 0.0, None, True)
    pairs = zip(q.split(Q_LENS), kv.split(KV_LENS), strict=True)
    assert_near(out, torch.cat([exact(x, *y.unbind(1), causal=True)[0] for x, y in pairs]))


def test_version_2_varlen_with_a_block_table(device):
    (q, _, lengths), (k, v, table) = packed_inputs(device), pool(device, 5, 2, 16)
    out = fa2.flash_attn_varlen_func(q, k, v, *lengths, causal=True, block_table=table)
    for found, x, pages, n in zip(out.split(Q_LENS), q.split(Q_LENS), table, KV_LENS, strict=True):
        assert_near(found, exact(x, rows_of(k, pages)[:n], rows_of(v, pages)[:n], causal=True)[0])


def test_stacked_queries_keys_and_values(device):
    qkv = normal(device, 1, 11, 3, HEADS, DIM)
    wanted = exact(*qkv[0].unbind(1), causal=True)[0]
    assert_near(fa2.flash_attn_qkvpacked_func(qkv, 0.0, None, True)[0], wanted)
    assert_near(fa3.flash_attn_qkvpacked_func(qkv, None, True)[0], wanted)
    bounds = starts(device, [11])
    assert_near(fa2.flash_attn_varlen_qkvpacked_func(qkv[0], bounds, 11, causal=True), wanted)
    heads = qkv.flatten(2, 3)
    grouped = fa3.flash_attn_qkvpacked_func(heads, num_heads_q=8)
    assert_near(grouped[0], exact(*heads[0].split([8, 2, 2], dim=1))[0])


@pytest.mark.parametrize(("causal", "window"), BANDS)
@pytest.mark.parametrize(("queries", "keys", "chunk"), [(9, 30, 0), (9, 30, 7), (30, 9, 4)])
def test_version_3_dense_by_position(device, queries, keys, chunk, causal, window):
    q, kv = dense_inputs(device, queries, keys)
    options = (0.2, causal, None, None, None, None, window, chunk, 3.0, 1, None, False, 0, True)
    out, lse = fa3.flash_attn_func(q, *kv.unbind(2), *options)
    for b in range(2):
        band = {"causal": causal, "window": window, "chunk": chunk}
        wanted, wanted_lse = exact(q[b], *kv[b].unbind(1), scale=0.2, softcap=3.0, **band)
        assert_near(out[b], wanted)
        assert_near(lse[b].half(), wanted_lse)


@pytest.mark.parametrize(("causal", "window"), BANDS)
@pytest.mark.parametrize("chunk", [0, 1, 6, 100])
def test_version_3_varlen_with_unused_rows(device, chunk, causal, window):
    q, kv, lengths = packed_inputs(device)
    used_q, used_k = [3, 0, 20, 1, 9], [31, 2, 21, 0, 2]
    for rows, used in zip(kv.split(KV_LENS), used_k, strict=True):
        rows[used:] = torch.nan
    used = indices(device, used_q), indices(device, used_k)
    out = fa3.flash_attn_varlen_func(
        q, *kv.unbind(1), *lengths, *used, None, causal, window_size=window, attention_chunk=chunk
    )
    requests = (out.split(Q_LENS), q.split(Q_LENS), kv.split(KV_LENS), used_q, used_k)
    for found, x, y, m, n in zip(*requests, strict=True):
        wanted, _ = exact(x[:m], *y[:n].unbind(1), causal=causal, window=window, chunk=chunk)
        assert_near(found[:m], wanted)
        assert not found[m:].any()


@pytest.mark.parametrize("chunk", [0, 8])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
def test_version_3_varlen_as_vllm_calls_it(device, dtype, chunk):
    q, (k, v, table) = packed_inputs(device)[0], pool(device, 5, 2, 16, dtype)
    k_descale = torch.rand(5, KV_HEADS, device=device) + 0.5
    v_descale = torch.tensor(0.5, device=device).expand(5, KV_HEADS)
    sinks, out = normal(device, HEADS), torch.empty_like(q)
    lengths = indices(device, KV_LENS)
    returned, lse = fa3.flash_attn_varlen_func(
        q=q,
        k=k,
        v=v,
        out=out,
        cu_seqlens_q=starts(device, Q_LENS),
        max_seqlen_q=23,
        seqused_k=lengths,
        max_seqlen_k=31,
        causal=True,
        window_size=None,
        attention_chunk=chunk,
        block_table=table,
        scheduler_metadata=fa3.get_scheduler_metadata(5, 23, 31, 4, 2, DIM, lengths, causal=True),
        fa_version=3,
        q_descale=v_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        num_splits=0,
        s_aux=sinks,
        return_softmax_lse=True,
    )
    assert returned is out
    for b, (x, n) in enumerate(zip(q.split(Q_LENS), KV_LENS, strict=True)):
        keys, values = rows_of(k, table[b])[:n], rows_of(v, table[b])[:n]
        if dtype != torch.float16:
            keys, values = keys * k_descale[b, :, None], values * 0.5
        wanted, wanted_lse = exact(x, keys, values, causal=True, chunk=chunk, sinks=sinks)
        assert_near(out.split(Q_LENS)[b], wanted)
        assert_near(lse.split(Q_LENS, dim=1)[b].half(), wanted_lse)


@pytest.mark.parametrize("chunk", [0, 8])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
def test_version_3_descales_apply_to_fp8_without_a_cache(device, dtype, chunk):
    q, kv = (x.to(dtype) for x in dense_inputs(device, 9, 20))
    data, scales = (q, *kv.unbind(2)), torch.rand(3, 2, KV_HEADS, device=device) + 0.5
    given = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
    given.update(causal=True, attention_chunk=chunk)
    true = (
        x.float() * scale.repeat_interleave(x.shape[2] // KV_HEADS, dim=1)[:, None, :, None]
        for x, scale in zip(data, scales ** int(dtype != torch.float16), strict=True)
    )
    wanted = torch.stack([exact(*x, causal=True, chunk=chunk)[0] for x in zip(*true, strict=True)])
    packed = (*(x.flatten(0, 1) for x in data), starts(device, [9, 9]), starts(device, [20, 20]))
    for out in (fa3.flash_attn_func(*data, **given), fa3.flash_attn_varlen_func(*packed, **given)):
        assert out.dtype == (dtype if dtype == torch.float16 else torch.bfloat16)
        assert (out.cpu().view_as(wanted) - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize("call", ["packed", "block_table", "kvcache"])
def test_chunks_do_not_rely_on_max_seqlen(device, call):
    for seed in range(30):
        pick = random.Random(seed).choice
        q_lens = [pick([0, 1, 2, 9, 40]) for _ in range(pick([1, 4]))]
        kv_lens, chunk = [pick([0, 1, 8, 17, 41]) for _ in q_lens], pick([1, 2, 8, 11])
        q, (k, v, table) = normal(device, sum(q_lens), HEADS, DIM), pool(device, len(q_lens), 3, 16)
        keys, values = (
            [rows_of(x, pages)[:n].half() for pages, n in zip(table, kv_lens, strict=True)]
            for x in (k, v)
        )
        given = {"cu_seqlens_q": starts(device, q_lens), "max_seqlen_q": pick([1, 8])}
        given.update(attention_chunk=chunk, causal=True)
        if call == "kvcache":
            lengths = indices(device, kv_lens)
            out = fa3.flash_attn_with_kvcache(
                q, k, v, cache_seqlens=lengths, page_table=table, **given
            )
        else:
            given.update(cu_seqlens_k=starts(device, kv_lens), max_seqlen_k=1)
            if call == "packed":
                k, v, table = torch.cat(keys), torch.cat(values), None
            out = fa3.flash_attn_varlen_func(q, k, v, block_table=table, **given)
        requests = zip(q.split(q_lens), keys, values, strict=True)
        assert_near(out, torch.cat([exact(*x, causal=True, chunk=chunk)[0] for x in requests]))


def test_slopes_for_one_request_follow_its_chunks(device):
    qkv, slopes = normal(device, 3, 9, HEADS, DIM), torch.rand(2, HEADS, device=device)
    given = {"cu_seqlens_q": starts(device, [9]), "cu_seqlens_k": starts(device, [9])}
    out = fa3.flash_attn_varlen_func(*qkv, **given, attention_chunk=4, alibi_slopes=slopes[:1])
    assert_near(out, exact(*qkv, chunk=4, slopes=slopes[0])[0])
    with pytest.raises(ValueError, match="alibi_slopes has 2 rows"):
        fa3.flash_attn_varlen_func(*qkv, **given, attention_chunk=4, alibi_slopes=slopes)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3), (0, 1, 3, 2)])
def test_outputs_are_laid_out_as_the_originals(device, order, batch):
    """Version 3's are contiguous. Version 2's are like q, once its rows have unit stride."""
    plain, k, v = normal(device, 3, batch, 6, HEADS, DIM)
    q = plain.permute(order).contiguous().permute(order)
    wanted = torch.stack([exact(*request)[0] for request in zip(q, k, v, strict=True)])
    bounds = (starts(device, [6]), starts(device, [6]), 6, 6)
    for module, like in ((fa3, plain), (fa2, q if q.stride(3) == 1 else plain)):
        for out in (module.flash_attn_func(q, k, v), module.flash_attn_with_kvcache(q, k, v)):
            assert out[0].stride() == like[0].stride()
            assert_near(out, wanted)
        out = module.flash_attn_varlen_func(q[0], k[0], v[0], *bounds)
        assert out.stride() == torch.empty_like(like[0]).stride()
        assert_near(out, wanted[0])
    stacked = torch.stack([x.transpose(1, 2) for x in (q, k, v)]).permute(1, 3, 0, 2, 4)
    assert fa3.flash_attn_qkvpacked_func(stacked).is_contiguous()
    chunked = fa3.flash_attn_func(q, k, v, attention_chunk=6)
    assert_near(chunked.view(batch, 6, -1), wanted.flatten(2))


@pytest.mark.parametrize("paged", [False, True])
def test_varlen_splits_keys_unless_told_not_to(calls, paged):
    (q, kv, lengths), (k, v, table) = packed_inputs("cpu"), pool("cpu", 5, 2, 16)
    data = (q, k, v) if paged else (q, *kv.unbind(1))
    for given in ({}, {"num_splits": 1}):
        fa3.flash_attn_varlen_func(*data, *lengths, block_table=table if paged else None, **given)
    assert [keywords["batch_invariant"] for _, _, keywords in calls] == [False, True]


def test_combine(device):
    parts, sums = torch.randn(3, 2, 5, HEADS, DIM), torch.randn(3, 2, HEADS, 5).mT
    sums[1:, 0] = -torch.inf
    out, lse = fa3.flash_attn_combine(parts.to(device), sums.to(device), out_dtype=torch.float16)
    assert out.dtype == torch.float16
    assert_near(out, (sums.double().softmax(0)[..., None] * parts).sum(0))
    assert_near(lse, sums.double().logsumexp(0))
    assert lse.mT.is_contiguous()
    with pytest.raises(ValueError, match="out has shape"):
        fa3.flash_attn_combine(parts, sums, torch.empty_like(parts))
    with pytest.raises(ValueError, match=r"out is torch\.float32"):
        fa3.flash_attn_combine(parts, sums, torch.empty_like(parts[0]), torch.float16)


def test_what_is_not_supported_says_so():
    q = torch.randn(1, 4, 2, 16)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        fa2.flash_attn_func(q, q, q, 0.1, return_attn_probs=True)
    with pytest.raises(NotImplementedError, match="only_qv"):
        fa3.flash_attn_varlen_func(q, q, q, None, qv=q, only_qv=True)
    unknown = {"cp_world_size": 2, "cp_rank": 1, "cp_tot_seqused_k": q, "fa_version": 5, "ver": 1}
    for name, value in unknown.items():
        with pytest.raises(ValueError, match=name):
            fa3.flash_attn_varlen_func(q, q, q, None, **{name: value})
    with pytest.raises(ValueError, match="num_heads_q is -2"):
        fa3.flash_attn_qkvpacked_func(q, num_heads_q=-2)
    with pytest.raises(ValueError, match=r"qkv has shape .* \[B,S,3,H,D\]"):
        fa2.flash_attn_qkvpacked_func(q[:, :, None])
