"""The functions with FlashMLA's names give its results, with its rules for sinks and the LSE."""

import math

import pytest
import torch
from cases import BF16, E4M3, FP32, normal

from tilewright.integrations import flash_mla
from tilewright.testing.sparse_caches import FORMATS, cache_of, decode

PLAN, _ = flash_mla.get_mla_metadata()


def plain(q, keys, seen, scale, sinks=None, value_dim=512):
    """For q [...,H,D], keys [...,k,D] and seen [...,k]: the output, largest logit and LSE."""
    logits = (q.double() @ keys.double().mT * scale).where(seen[..., None, :], -math.inf)
    sums = logits.exp().sum(dim=-1)
    weights = logits.exp() / (sums + (0 if sinks is None else sinks.exp()))[..., None]
    out = weights.nan_to_num(0) @ keys[..., :value_dim].double()
    return out, logits.amax(dim=-1), sums.log().where(sums > 0, math.inf)


def assert_same(found, wanted):
    tolerance = 2e-2 if found.dtype == BF16 else 1e-3
    torch.testing.assert_close(found.double(), wanted, atol=tolerance, rtol=tolerance)


def random_slots(device, *shape, below):
    return torch.randint(-5, below, shape, dtype=torch.int32, device=device).clamp(min=-1)


def sinks_on(device):
    return torch.tensor([-math.inf, 0, 5, math.inf], device=device)


@pytest.mark.parametrize("causal", [False, True])
def test_dense_decode(device, causal):
    q, cache = normal((3, 2, 4, 576), device, BF16, 0), normal((6, 64, 1, 576), device, BF16, 1)
    table = torch.tensor([[4, 1], [0, 5], [2, 3]], dtype=torch.int32, device=device)
    lengths = table.new_tensor([100, 1, 0])
    out, lse = flash_mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, PLAN, causal=causal)
    ends = lengths[:, None] - table.new_tensor([int(causal), 0])
    seen = torch.arange(128, device=device) < ends[..., None]
    wanted, _, wanted_lse = plain(q, cache[table].view(3, 1, 128, 576), seen, 576**-0.5)
    assert_same(out, wanted)
    assert_same(lse, wanted_lse.mT)


@pytest.mark.parametrize(("layout", "stored"), [("v3.2", torch.uint8), ("v4", E4M3)])
def test_sparse_decode(device, layout, stored):
    dim, sinks = FORMATS[layout].dim, sinks_on(device)
    q = normal((3, 2, 4, dim), device, BF16, 0)
    shapes = ((2, 64, dim), (64, 2, dim))
    caches = [
        cache_of(normal(shape, device, FP32, shape[0]), layout, "padded_pages") for shape in shapes
    ]
    lists = [random_slots(device, 3, 2, 40, below=128) for _ in caches]
    lengths = lists[0].new_tensor([[40, 9, 0], [3, 40, 0]])
    out, lse = flash_mla.flash_mla_with_kvcache(
        *(q, caches[0].view(stored), None, None, 512, PLAN, None, 0.05, False, True),
        *(lists[0], sinks, caches[1].view(stored), lists[1], *lengths),
    )
    keys = [
        decode(cache, layout, slots.clamp(min=0))
        for cache, slots in zip(caches, lists, strict=True)
    ]
    seen = (torch.stack(lists) >= 0) & (torch.arange(40, device=device) < lengths[..., None, None])
    wanted, _, wanted_lse = plain(q, torch.cat(keys, dim=2), torch.cat([*seen], dim=2), 0.05, sinks)
    assert_same(out, wanted)
    assert_same(lse, wanted_lse.mT)
    assert lse[2].isposinf().all()


def test_sparse_prefill(device):
    q, kv = normal((5, 4, 576), device, BF16, 0), normal((50, 1, 576), device, BF16, 1)
    indices, sinks = random_slots(device, 5, 1, 70, below=60), sinks_on(device)
    lengths = indices.new_tensor([70, 0, 33, 1, 64])
    found = flash_mla.flash_mla_sparse_fwd(q, kv, indices, 0.05, 512, sinks, lengths)
    slots = indices[:, 0]
    seen = (slots >= 0) & (slots < 50) & (torch.arange(70, device=device) < lengths[:, None])
    for each, wanted in zip(found, plain(q, kv[slots % 50, 0], seen, 0.05, sinks), strict=True):
        assert_same(each, wanted)
        assert each.is_contiguous()


def test_dense_prefill(device):
    qkv, starts = (
        normal((9, 1, 192 + 192 + 128), device, BF16),
        torch.tensor([0, 4, 9], device=device),
    )
    q, k, v = qkv.split([192, 192, 128], dim=2)
    seen = torch.block_diag(torch.ones(4, 4), torch.ones(5, 5)).tril().bool().to(device)
    wanted, _, wanted_lse = plain(
        torch.nn.functional.pad(q, (128, 0)), torch.cat([v, k], dim=2)[:, 0], seen, 0.1, None, 128
    )
    options, sizes = {"softmax_scale": 0.1, "causal": True}, (starts, starts, 5, 5)
    for out, lse in (
        flash_mla.flash_attn_varlen_func(q, k, v, *sizes, **options),
        flash_mla.flash_attn_varlen_kvpacked_func(q, qkv[..., 192:], *sizes, 192, **options),
        flash_mla.flash_attn_varlen_qkvpacked_func(qkv, starts, 5, 192, **options),
    ):
        assert_same(out, wanted)
        assert_same(lse, wanted_lse)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", {"q": torch.ones(2, 4, 512, dtype=BF16)}),
        ("k_cache", {"k_cache": torch.zeros(2, 4, 1, 528, dtype=torch.uint8)}),
        ("causal", {"causal": True}),
        ("num_splits", {"num_splits": torch.ones(3)}),
        ("indices", {"indices": torch.zeros(1, 2, 8, dtype=torch.int32)}),
        ("topk_length", {"topk_length": torch.ones(3, dtype=torch.int32)}),
        ("attn_sink", {"attn_sink": torch.ones(1)}),
        ("is_fp8_kvcache", {"indices": None}),
        ("block_table", {"indices": None, "is_fp8_kvcache": False}),
    ],
)
def test_a_wrong_argument_is_named(name, change):
    good = {
        "q": torch.ones(2, 1, 4, 512, dtype=BF16),
        "k_cache": torch.zeros(2, 4, 1, 584, dtype=torch.uint8),
        "indices": torch.zeros(2, 1, 8, dtype=torch.int32),
        "is_fp8_kvcache": True,
    }
    others = {"block_table": None, "cache_seqlens": None, "tile_scheduler_metadata": PLAN}
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        flash_mla.flash_mla_with_kvcache(head_dim_v=512, **others, **good | change)
