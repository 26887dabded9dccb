"""flash_attn_with_kvcache, in both versions."""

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

BATCH, CAPACITY = 3, 48


def rotate(rows, angles, interleaved):
    """Rotary embedding as a complex product. `angles` is [tokens,pairs]."""
    pairs = angles.shape[1]
    order = torch.arange(2 * pairs)
    order = order.view(pairs, 2) if interleaved else order.view(2, pairs).T
    result = rows.cpu().double()
    turned = torch.complex(*result[..., order].unbind(-1)) * (1j * angles[:, None]).exp()
    result[..., order] = torch.view_as_real(turned)
    return result.to(rows.dtype)


def make_cache(device, layout):
    if layout == "paged":
        return pool(device, 5, 6, 8)
    k, v, _ = pool(device, 5, 1, CAPACITY)
    if layout != "dense":
        k = k.transpose(1, 2).contiguous().transpose(1, 2)
    if layout == "head-major":
        v = v.transpose(1, 2).contiguous().transpose(1, 2)
    return k, v, None


@pytest.mark.parametrize("layout", ["dense", "head-major", "unlike strides", "paged"])
@pytest.mark.parametrize("version", [2, 3])
def test_random_combinations(device, version, layout):
    for seed in range(24):
        check_combination(device, version, layout, random.Random(seed).choice)


def check_combination(device, version, layout, pick):
    k_cache, v_cache, table = make_cache(device, layout)
    causal, window = pick([(False, (-1, -1)), (True, (-1, -1)), (False, (6, 1))])
    append, chosen, leftpad = pick([0, 1, 1]), pick([None, [4, 0, 2]]), pick([None, [3, 0, 11]])
    pairs, interleaved = pick([0, 8, 32]) * append, pick([False, True])
    ragged, chunk = (pick([False, True]), pick([0, 5, 16])) if version == 3 else (False, 0)
    past = [20, 0, 39]
    q_lens, new_lens = (
        ([7, 2, 0], [4, 0, 9]) if ragged else ([pick([1, 6])] * 3, [pick([1, 6])] * 3)
    )
    q = normal(device, sum(q_lens), HEADS, DIM)
    k, v = normal(device, 2, sum(new_lens), KV_HEADS, DIM)
    angles, turned_from = torch.rand(CAPACITY, pairs, dtype=torch.float64) * 6, past

    given = {"causal": causal, "window_size": window, "cache_seqlens": indices(device, past)}
    given["block_table" if version == 2 else "page_table"] = table
    given["cache_batch_idx"] = chosen and indices(device, chosen)
    given["cache_leftpad"] = leftpad and indices(device, leftpad)
    shape = (lambda x: x) if ragged else (lambda x: x.unflatten(0, (BATCH, -1)))
    if append:
        given.update(k=shape(k), v=shape(v))
    if pairs:
        cos, sin = angles.cos().to(device, torch.float32), angles.sin().to(device, torch.float32)
        given.update(rotary_cos=cos, rotary_sin=sin, rotary_interleaved=interleaved)
    if ragged:
        turned_from = [5, 1, 30]
        given.update(cu_seqlens_q=starts(device, q_lens), max_seqlen_q=7)
        given.update(cu_seqlens_k_new=starts(device, new_lens) if append else None)
        given.update(rotary_seqlens=indices(device, turned_from))
    slopes = torch.rand(BATCH, HEADS, device=device) if version == 2 and pick([0, 1]) else None
    given.update({"alibi_slopes": slopes} if version == 2 else {"attention_chunk": chunk})

    pages = torch.arange(5, device=device)[:, None] if table is None else table
    wanted_k, wanted_v = ([rows_of(x, row).cpu() for row in pages] for x in (k_cache, v_cache))
    call = (fa2 if version == 2 else fa3).flash_attn_with_kvcache
    out, lse = call(shape(q), k_cache, v_cache, **given, return_softmax_lse=True)
    if not ragged:
        out, lse = out.flatten(0, 1), lse.transpose(0, 1).flatten(1)

    for b, row in enumerate(chosen or range(BATCH)):
        queries, end = q.split(q_lens)[b], past[b] + new_lens[b] * append
        keys, turns = k.split(new_lens)[b], angles[turned_from[b] :]
        if pairs:
            ordered = causal or window != (-1, -1) or chunk
            queries = rotate(queries, turns[: q_lens[b] if ordered else 1], interleaved)
            keys = rotate(keys, turns[: len(keys)], interleaved)
        if append:
            wanted_k[row][past[b] : end], wanted_v[row][past[b] : end] = keys, v.split(new_lens)[b]
        seen = slice(leftpad[b] if leftpad else 0, end)
        band = {"causal": causal, "window": window, "chunk": chunk}
        slope = None if slopes is None else slopes[b]
        wanted = exact(queries, wanted_k[row][seen], wanted_v[row][seen], slopes=slope, **band)
        assert_near(out.split(q_lens)[b], wanted[0])
        empty = torch.inf if version == 2 else -torch.inf
        assert_near(lse.split(q_lens, dim=1)[b].half(), wanted[1].nan_to_num(neginf=empty))
    for cache, wanted in ((k_cache, wanted_k), (v_cache, wanted_v)):
        found = torch.stack([rows_of(cache, row) for row in pages])
        assert_near(found.half(), torch.stack(wanted).double())


@pytest.mark.parametrize(("lengths", "keys"), [(None, CAPACITY), (7, 7)])
def test_one_length_for_all(device, lengths, keys):
    q, (k, v, _) = normal(device, 2, 1, HEADS, DIM), make_cache(device, "dense")
    out = fa2.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths)
    assert_near(out[1], exact(q[1], k[1, :keys], v[1, :keys])[0])


def test_padding_among_the_new_keys_is_not_stored(device):
    k_cache, v_cache, _ = make_cache(device, "dense")
    q, (k, v) = normal(device, 1, 1, HEADS, DIM), normal(device, 2, 5, KV_HEADS, DIM)
    wanted = k_cache.clone()
    wanted[0, 9:11] = k[2:4]
    new = indices(device, [2, 4])
    fa3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=9, cu_seqlens_k_new=new)
    assert torch.equal(k_cache, wanted)


def test_as_sglang_calls_it(device):
    q, (k, v, table) = normal(device, 3, HEADS, DIM), pool(device, 2, 20, 1)
    shared = {"cache_seqlens": indices(device, [20, 7]), "cu_seqlens_q": starts(device, [1, 2])}
    shared.update(max_seqlen_q=2, causal=True)
    sizes = {"batch_size": 2, "max_seqlen_k": 20, "num_heads": 4, "num_heads_k": 2, "headdim": DIM}
    out = torch.empty_like(q)
    fa3.flash_attn_with_kvcache(
        q=q,
        k_cache=k,
        v_cache=v,
        page_table=table,
        cu_seqlens_k_new=starts(device, [20, 7]),  # It is passed even with nothing to append.
        scheduler_metadata=fa3.get_scheduler_metadata(**sizes, **shared),
        attention_chunk=None,
        only_qv=False,
        score_mod=None,
        out=out,
        **shared,
    )
    keys, values = rows_of(k, table[1, :7]), rows_of(v, table[1, :7])
    assert_near(out[1:], exact(q[1:], keys, values, causal=True)[0])


def test_fp8_with_append_descales_and_sinks(device):
    fp8 = torch.float8_e4m3fn
    k_cache, v_cache, _ = pool(device, 2, 1, 32, fp8)
    q, (k, v) = normal(device, 2, 3, HEADS, DIM, dtype=fp8), pool(device, 2, 1, 3, fp8)[:2]
    scales, sinks = torch.rand(3, 2, KV_HEADS, device=device) + 0.5, normal(device, HEADS)
    named = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
    out = fa3.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cache_seqlens=20, causal=True, sinks=sinks, ver=3, **named
    )
    assert out.dtype == torch.bfloat16
    assert torch.equal(k_cache[:, 20:23].float(), k.float())
    for b in range(2):
        stored = (q[b].float(), k_cache[b, :23].float(), v_cache[b, :23].float())
        true = (
            x * scale.repeat_interleave(x.shape[1] // KV_HEADS)[:, None]
            for x, scale in zip(stored, scales[:, b], strict=True)
        )
        wanted, _ = exact(*true, causal=True, sinks=sinks)
        assert (out[b].cpu() - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": CAPACITY}, "is 48, but must be from 0 to 47"),
        ({"cache_seqlens": -1}, "is -1, but must be from 0 to 47"),
        ({"cache_seqlens": torch.tensor([1.0, 2.0])}, "cache_seqlens is torch.float32"),
        ({"cache_batch_idx": torch.tensor([True, True])}, "cache_batch_idx is torch.bool"),
        ({"cache_leftpad": torch.tensor([0, 6])}, r"cache_leftpad\[1\] is 6"),
        ({"block_table": torch.tensor([[0], [-1]])}, r"page of k\[1\] is -1"),
        ({"cache_seqlens": None}, "cache_seqlens is None"),
        ({"cache_seqlens": torch.tensor([1, 2, 3])}, r"cache_seqlens has shape \[3\]"),
        ({"v": None}, "one of k and v"),
        ({"q": torch.zeros(2, 1, 3, DIM).half()}, "q has 3 heads"),
        ({"q": torch.zeros(2, 1, HEADS, DIM)}, "q is torch.float32"),
        ({"rotary_cos": torch.ones(4, 8), "rotary_sin": torch.ones(4, 8)}, "4 in rotary_cos"),
    ],
)
def test_a_mistake_leaves_the_cache_alone(change, message):
    k_cache, v_cache, _ = make_cache("cpu", "dense")
    before, (k, v) = k_cache.clone(), normal("cpu", 2, 2, 1, KV_HEADS, DIM)
    given = {"q": normal("cpu", 2, 1, HEADS, DIM), "k": k, "v": v, "cache_seqlens": 4, **change}
    with pytest.raises(ValueError, match=message):
        fa2.flash_attn_with_kvcache(k_cache=k_cache, v_cache=v_cache, **given)
    assert torch.equal(k_cache, before)


@pytest.mark.parametrize("chunk", [0, 16])
def test_it_compiles_whole(chunk):
    k_cache, v_cache, table = make_cache("cpu", "paged")
    q, (k, v) = normal("cpu", 5, 2, HEADS, DIM), normal("cpu", 2, 5, 2, KV_HEADS, DIM)
    rest = (k, v, None, *normal("cpu", 2, CAPACITY, 8), indices("cpu", [3, 15, 0, 40, 22]))
    compiled = torch.compile(fa3.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    results = []
    for call in (compiled, fa3.flash_attn_with_kvcache):
        caches = (k_cache.clone(), v_cache.clone())
        results.append((call(q, *caches, *rest, page_table=table, attention_chunk=chunk), caches))
    torch.testing.assert_close(*results)


@pytest.mark.gpu
def test_a_graph_replays_with_other_lengths():
    """Capture fails if anything waits for the device."""
    k_cache, v_cache, table = make_cache("cuda", "paged")
    q, (k, v) = normal("cuda", 5, 2, HEADS, DIM), normal("cuda", 2, 5, 2, KV_HEADS, DIM)
    lengths, (cos, sin) = indices("cuda", [4] * 5), normal("cuda", 2, CAPACITY, 8)
    given = {"page_table": table, "cache_leftpad": lengths - 3, "attention_chunk": 16}

    def step():
        return fa3.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, None, cos, sin, lengths, **given
        )

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    for length in (9, 16, 40):
        lengths.fill_(length)
        graph.replay()
        assert torch.equal(out, step())
