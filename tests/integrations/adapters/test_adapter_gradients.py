"""Asking any adapter for a gradient raises, in reverse and in forward mode."""

from types import SimpleNamespace

import pytest
import torch
from plain_attention import starts

import tilewright as tw
from tilewright.integrations import flash_attn as fa2
from tilewright.integrations import flash_attn_3 as fa3
from tilewright.integrations import vllm
from tilewright.integrations.sdpa import scaled_dot_product_attention

X = torch.randn(1, 4, 2, 16, generator=torch.Generator().manual_seed(0))
BOUNDS, LSE = starts("cpu", [4]), torch.zeros(2, 4)


def appending(**given):
    given = {"k": X, "v": X, "rotary_cos": X[0, :, 0, :4], "rotary_sin": X[0, :, 1, :4]} | given
    return fa2.flash_attn_with_kvcache(X, X.clone(), X.clone(), cache_seqlens=0, **given)


def unified(x, causal):
    out, table = torch.empty(4, 2, 16), torch.zeros(1, 1, dtype=torch.int32)
    lengths = (BOUNDS, 4, BOUNDS[1:], 4)
    vllm.unified_attention(X[0], X, x, out, *lengths, 0.1, causal, (-1, -1), table, 0, *[None] * 3)
    return out


def merged(x):
    out = torch.empty(4, 2, 16)
    vllm.merge_attn_states(out, X[0], LSE, x[0], LSE, None, 2)
    return out


def experts(x, activation="silu", scale=None):
    weights, config = (torch.ones(2, 32, 32), torch.ones(2, 32, 16)), None
    if scale is not None:
        (w1, s1), (w2, s2) = (tw.quantize(weight, (-1, -1)) for weight in weights)
        scales = {"w1_scale": s1, "w2_scale": s2, "a1_scale": scale, "a2_scale": scale}
        weights, config = (w1, w2), SimpleNamespace(use_fp8_w8a8=True, **scales)
    routing = (torch.ones(4, 1), torch.zeros(4, 1, dtype=torch.int32))
    return vllm.fused_experts(x[0].flatten(1), *weights, *routing, activation, quant_config=config)


CALLS = {
    "sdpa": lambda x: scaled_dot_product_attention(X, x, X, is_causal=True),
    "sdpa's mask": lambda x: scaled_dot_product_attention(X, X, X, x[..., :2]),
    "version 2": lambda x: fa2.flash_attn_func(x, X, X),
    "version 2's LSE": lambda x: fa2.flash_attn_func(X, x, X, return_attn_probs=True)[1],
    "version 3, transposed": lambda x: fa3.flash_attn_func(*[x.transpose(1, 2)] * 3),
    "chunks": lambda x: fa3.flash_attn_varlen_func(
        X[0], X[0], x[0], BOUNDS, BOUNDS, attention_chunk=2
    ),
    "a padded cache": lambda x: fa3.flash_attn_with_kvcache(X, x, X, cache_leftpad=BOUNDS[:1]),
    "appended keys": lambda x: appending(k=x),
    "appended values": lambda x: appending(v=x),
    "rotary": lambda x: appending(rotary_sin=x[0, :, 1, :4]),
    "combine": lambda x: fa3.flash_attn_combine(x[None], LSE.T[None, None])[0],
    "unified_attention": lambda x: unified(x, True),
    "unified_attention, in two calls": lambda x: unified(x, torch.tensor([False])),
    "merge_attn_states": merged,
    "fused_experts": experts,
    "fused_experts, in steps": lambda x: experts(x, "swiglustep"),
    "fused_experts, in fp8": lambda x: experts(x, scale=torch.tensor(0.1)),
}


@pytest.mark.parametrize("call", CALLS)
def test_backward(call):
    x = X.clone().requires_grad_()
    loss = CALLS[call](x).sum() + x.sum()  # As with a residual, there is a graph in any case.
    with pytest.raises(RuntimeError, match="forward only"):
        loss.backward()


@pytest.mark.parametrize("call", CALLS)
def test_forward_mode(call):
    with pytest.raises(RuntimeError, match="forward only"):
        torch.func.jvp(CALLS[call], (X,), (X,))
