"""A wrong index raises on the CPU. On a GPU its request's rows are NaN, and the others right."""

import pytest
import torch
from plain_attention import DIM, HEADS, KV_HEADS, indices, normal, pool, starts

import tilewright as tw
from tilewright.integrations import _indices, vllm
from tilewright.integrations import flash_attn as fa2
from tilewright.integrations import flash_attn_3 as fa3

Q_LENS, KV_LENS = [3, 9, 4], [20, 11, 7]
LARGEST = 2**31 - 1


@pytest.fixture(params=["cpu", "cpu as a gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request, monkeypatch):
    """The device, and whether a wrong index raises there."""
    torch.manual_seed(0)
    if request.param == "cpu as a gpu":
        monkeypatch.setattr(_indices, "_can_read", lambda _: False)
        monkeypatch.setattr(tw, "paged_attention", as_on_a_gpu(tw.paged_attention))
    return request.param.split()[0], request.param == "cpu"


def as_on_a_gpu(paged_attention):
    """Gives NaN for a request with a wrong index, where the CPU's kernels would raise."""

    def call(q, k, v, cu_seqlens_q, lengths, table, **options):
        if (cu_seqlens_q.diff() < 0).any():
            return torch.full_like(q, torch.nan), torch.full(q.shape[1::-1], torch.nan)
        used = torch.arange(table.shape[1]) * k.shape[1] < lengths[:, None]
        wrong = (used & ((table < 0) | (table >= len(k)))).any(dim=1)
        wrong |= (lengths < 0) | (lengths > table.shape[1] * k.shape[1])
        result = paged_attention(q, k, v, cu_seqlens_q, lengths * ~wrong, table, **options)
        for request in wrong.nonzero():
            rows = slice(cu_seqlens_q[request], cu_seqlens_q[request + 1])
            result[0][rows] = result[1][:, rows] = torch.nan
        return result

    return call


def check(machine, call, given, name, value, place=1):
    """Spoils one entry. A wrong start may cost any rows, and anything else the second request's."""
    wanted, wanted_lse = call(**given)
    given[name] = given[name].to(torch.int64 if value > LARGEST else torch.int32, copy=True)
    given[name][place] = value
    if machine[1]:
        with pytest.raises(ValueError, match="page|block_table" if "table" in name else name):
            call(**given)
        return
    out, lse = call(**given)
    lost = out.float().isnan().flatten(1).all(dim=1)
    assert torch.equal(lse.isnan().all(dim=0), lost)
    torch.testing.assert_close(out.float()[~lost], wanted.float()[~lost], atol=4e-3, rtol=4e-3)
    torch.testing.assert_close(lse[:, ~lost], wanted_lse[:, ~lost], atol=4e-3, rtol=4e-3)
    first, second, third = lost.split(Q_LENS)
    assert second.all()
    assert name.startswith("cu_seqlens") or not (first.any() or third.any())


@pytest.mark.parametrize("chunk", [0, 4])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("seqused_q", value) for value in (-1, 10, LARGEST)],
        *[("seqused_k", value) for value in (-1, 12, 2**32 + 5)],
        *[(name, value) for name in ("cu_seqlens_q", "cu_seqlens_k") for value in (-2, 35, 99)],
    ],
)
def test_packed(machine, name, value, chunk):
    device = machine[0]
    q, kv = normal(device, sum(Q_LENS), HEADS, DIM), normal(device, 2, sum(KV_LENS), KV_HEADS, DIM)
    given = {"q": q, "k": kv[0], "v": kv[1], "attention_chunk": chunk, "return_softmax_lse": True}
    given.update(cu_seqlens_q=starts(device, Q_LENS), seqused_q=indices(device, Q_LENS))
    given.update(cu_seqlens_k=starts(device, KV_LENS), seqused_k=indices(device, KV_LENS))
    check(machine, fa3.flash_attn_varlen_func, given, name, value)


def paged_inputs(device):
    k, v, table = pool(device, 3, 4, 8)
    given = {"q": normal(device, sum(Q_LENS), HEADS, DIM), "cu_seqlens_q": starts(device, Q_LENS)}
    return k, v, given | {"page_table": table, "return_softmax_lse": True}


@pytest.mark.parametrize("chunk", [0, 5, 16])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("cache_seqlens", value) for value in (-1, 33, LARGEST)],
        *[("cache_batch_idx", value) for value in (-1, 3, 2**32)],
        *[("cache_leftpad", value) for value in (-1, 14)],
        *[("page_table", value) for value in (-1, 12, 2**61)],
    ],
)
@pytest.mark.parametrize("append", [False, True])
def test_a_cache(machine, append, name, value, chunk):
    device = machine[0]
    k_cache, v_cache, given = paged_inputs(device)
    given.update(cache_seqlens=indices(device, KV_LENS), attention_chunk=chunk)
    optional = {"cache_batch_idx": [2, 1, 0], "cache_leftpad": [0, 2, 1]}
    if name in optional:
        given[name] = indices(device, optional[name])
    if append:
        given["k"], given["v"] = normal(device, 2, 3, 2, KV_HEADS, DIM)
    caches = []

    def call(**given):
        caches.append(k_cache.clone())
        try:
            return fa3.flash_attn_with_kvcache(k_cache=caches[-1], v_cache=v_cache.clone(), **given)
        except ValueError as error:  # Without k, the kernels name it by their own word.
            raise ValueError(
                str(error).replace("kv_lens", "cache_seqlens").replace("seqused_k", "cache_seqlens")
            ) from error

    check(machine, call, given, name, value)
    right, found = caches
    assert ((found == right) | (found == k_cache)).all(), "a key went to a wrong slot"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("rotary_seqlens", value) for value in (-1, 24, LARGEST)],  # At 24, only q is too long.
        *[(name, value) for name in ("cu_seqlens_q", "cu_seqlens_k_new") for value in (-1, 13)],
    ],
)
def test_rotary_and_ragged_appends(machine, name, value):
    device = machine[0]
    k_cache, v_cache, given = paged_inputs(device)
    given.update(cache_seqlens=indices(device, KV_LENS), rotary_seqlens=indices(device, KV_LENS))
    given.update(cu_seqlens_k_new=starts(device, [2, 1, 3]), causal=True)
    given["k"], given["v"] = normal(device, 2, 6, KV_HEADS, DIM)
    given["rotary_cos"], given["rotary_sin"] = normal(device, 2, 32, 8)

    def call(**given):
        return fa3.flash_attn_with_kvcache(
            k_cache=k_cache.clone(), v_cache=v_cache.clone(), **given
        )

    check(machine, call, given, name, value)


@pytest.mark.parametrize("value", [-3, 32])
def test_starts_that_only_give_lengths(machine, value):
    """A wrong start makes two lengths wrong, of which one looks right."""
    k, v, given = paged_inputs(machine[0])
    q, table = given["q"], given["page_table"]

    def call(cu_seqlens_k):
        lengths = (given["cu_seqlens_q"], cu_seqlens_k, 9, 20)
        options = {"block_table": table, "return_attn_probs": True}
        return fa2.flash_attn_varlen_func(q, k, v, *lengths, **options)[:2]

    check(machine, call, {"cu_seqlens_k": starts(machine[0], KV_LENS)}, "cu_seqlens_k", value)


def test_chunks_into_an_fp8_output(machine):
    k, v, given = paged_inputs(machine[0])
    out = torch.empty_like(given["q"], dtype=torch.float8_e4m3fn)

    def call(seqused_k):
        lengths = (given["cu_seqlens_q"], 9, seqused_k, 20)
        options = (0.1, True, (7, 0), given["page_table"], 0, None, None, None)
        scale = torch.ones((), device=out.device)
        vllm.unified_attention(
            given["q"], k, v, out, *lengths, *options, output_scale=scale, chunk_lookback=0
        )
        return out.float(), out.float()[..., 0].T

    check(machine, call, {"seqused_k": indices(machine[0], KV_LENS)}, "seqused_k", 33)


@pytest.mark.parametrize("value", [-2, 2, 2**32])
def test_an_expert_map(machine, value):
    device = machine[0]
    layer = [normal(device, *shape) / 4 for shape in ((16, 64), (2, 64, 64), (2, 64, 32))]
    ids = torch.tensor([0, 1, 2]).repeat_interleave(torch.tensor(Q_LENS))[:, None].to(device)

    def call(expert_map):
        out = vllm.fused_experts(*layer, torch.ones_like(ids).float(), ids, expert_map=expert_map)
        return out, out[:, :1].T

    check(machine, call, {"expert_map": indices(device, [1, 0, -1])}, "expert_map", value)
