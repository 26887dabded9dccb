"""The attention function that a model's layers call in an ordinary forward pass."""

import warnings
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.integrations._arguments import autocast, refuse, refuse_dropout
from tilewright.integrations._spans import as_rows
from tilewright.integrations.transformers._mask import LazyMask, additive
from tilewright.integrations.transformers._pattern import Pattern


def refuse_extras(dropout: float, extras: dict[str, Any]) -> None:
    refuse_dropout("the attention dropout of a model in training mode", dropout)
    refuse(block_indices=extras.get("block_indices") is not None)
    if extras.get("output_attentions"):
        warnings.warn('output_attentions needs attn_implementation="eager"', stacklevel=2)


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes [B,heads,S,D] and returns [B,Sq,H,Dv]. Where there is a mask, it alone hides keys.

    Decoding is bound by the host, so the usual layer calls no helper on its way to the kernel.
    """
    if dropout or "block_indices" in extras or "output_attentions" in extras:
        refuse_extras(dropout, extras)
    if torch.is_autocast_enabled("cuda" if query.is_cuda else "cpu"):
        query, key, value = autocast(query, key, value)
    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    bias = position_bias
    if indices is not None:
        bias = _combine(_sparse_mask(indices, keys), bias, query.dtype)

    if attention_mask is None:
        pattern = _implied_pattern(module, queries, keys, extras)
    elif isinstance(attention_mask, LazyMask):
        pattern = attention_mask.recipe.pattern_for((batch, queries, keys), bias is not None)
    else:
        pattern = Pattern(keys, mask=attention_mask)

    if pattern.keys < keys:
        key, value = key[:, :, : pattern.keys], value[:, :, : pattern.keys]
        bias = None if bias is None else bias[..., : pattern.keys]
    mask = pattern.mask if bias is None else _combine(pattern.mask, bias, query.dtype)
    # A collator may give the bounds of packed sequences outright.
    bounded = mask is None and cu_seq_lens_q is not None and cu_seq_lens_k is not None
    if pattern.spans is None and not bounded:
        out = tw.attention(
            query,
            key,
            value,
            mask=mask,
            causal=pattern.causal,
            window=pattern.window,
            scale=scaling,
            softcap=softcap or None,
            sinks=s_aux,
        )
        return out.transpose(1, 2).contiguous(), None

    q, k, v = query.transpose(1, 2).flatten(0, 1), key.transpose(1, 2), value.transpose(1, 2)
    starts: tuple[Any, Any] = (cu_seq_lens_q, cu_seq_lens_k)
    if pattern.spans is None:
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    else:
        k, v, step = as_rows(k, v)
        starts = pattern.starts(step)
    out = tw.varlen_attention(
        q,
        k,
        v,
        *starts,
        causal=pattern.causal,
        window=pattern.window,
        scale=scaling,
        softcap=softcap or None,
        sinks=s_aux,
    )
    return torch.unflatten(out, 0, (batch, queries)).contiguous(), None


def _implied_pattern(
    module: torch.nn.Module, queries: int, keys: int, extras: dict[str, Any]
) -> Pattern:
    """With no mask, a layer says whether it is causal, and keys past a prefill's are unused."""
    causal = extras.get("is_causal")
    if not (getattr(module, "is_causal", False) if causal is None else causal):
        return Pattern(keys)
    window = ((extras.get("sliding_window") or 0) - 1, -1)
    return Pattern(keys if queries == 1 else min(queries, keys), causal=True, window=window)


def _sparse_mask(indices: Tensor, keys: int) -> Tensor:
    """Keeps the [B,Sq,top_k] keys that sparse attention has chosen."""
    chosen = indices.new_zeros((*indices.shape[:2], keys), dtype=torch.bool)
    return chosen.scatter_(-1, indices.long(), True)[:, None]


def _combine(first: Tensor | None, second: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == second.dtype == torch.bool:
        return first & second
    return additive(first, dtype) + additive(second, dtype)
