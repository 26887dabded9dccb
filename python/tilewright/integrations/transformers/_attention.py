"""The attention function that a model's layers call."""

from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.integrations._arguments import UnsupportedError, autocast
from tilewright.integrations._spans import as_rows
from tilewright.integrations.transformers._batching import paged_attention_forward
from tilewright.integrations.transformers._keywords import HARMLESS, check_keywords
from tilewright.integrations.transformers._marks import marks_for
from tilewright.integrations.transformers._mask import LazyMask, combine
from tilewright.integrations.transformers._modeling import has_eager_attention
from tilewright.integrations.transformers._packing import (
    check_selection,
    within_bounds,
    within_restarts,
)
from tilewright.integrations.transformers._pattern import Pattern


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
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes [B,heads,S,D] and returns [B,Sq,H,Dv]. `s_aux` is [H], and `sinks` [B,H,Sq,1].

    Decoding is bound by the host, so the usual layer calls no helper on its way to the kernel.
    """
    if dropout or not extras.keys() <= HARMLESS:
        if "read_index" in extras:  # The caller is generate_batch.
            extras.update(softcap=softcap, s_aux=s_aux, sinks=sinks, position_bias=position_bias)
            extras.update(indices=indices, cu_seq_lens_q=cu_seq_lens_q, cu_seq_lens_k=cu_seq_lens_k)
            inputs = (module, query, key, value, attention_mask, dropout, scaling)
            return paged_attention_forward(*inputs, **extras)
        check_keywords(module, dropout, extras)
    if torch.is_autocast_enabled("cuda" if query.is_cuda else "cpu"):
        query, key, value = autocast(query, key, value)
    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    sizes, bounds = (batch, queries, keys), None
    if queries > 1 and cu_seq_lens_q is None and cu_seq_lens_k is None:
        marks = marks_for(getattr(module, "config", None))
        if marks is not None:
            cu_seq_lens_q, cu_seq_lens_k = marks.for_layer(attention_mask, sizes)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        given = [x.to(query.device) for x in (cu_seq_lens_q, cu_seq_lens_k) if x is not None]
        bounds = (given[0], given[-1])
    bias = position_bias
    if indices is not None:
        chosen = _sparse_mask(indices, keys)
        if queries > 1:
            q_bounds = None if bounds is None else bounds[0]
            check_selection(chosen, attention_mask, q_bounds, extras.get("position_ids"))
        bias = combine(chosen, bias, query.dtype)

    biased = bias is not None
    if attention_mask is None:
        pattern = _implied_pattern(module, queries, keys, extras)
    elif isinstance(attention_mask, LazyMask):
        pattern = attention_mask.recipe.pattern_for(sizes, biased)
    else:
        pattern = Pattern(keys, mask=attention_mask)
    if bounds is None:
        if queries > 1 and (positions := extras.get("position_ids")) is not None:
            pattern = within_restarts(
                pattern, attention_mask, positions, sizes, biased, query.dtype
            )
    elif biased or pattern.mask is not None or pattern.spans is not None:
        pattern = within_bounds(pattern, attention_mask, bounds, sizes, biased, query.dtype)
        bounds = None

    if pattern.keys < keys:
        key, value = key[:, :, : pattern.keys], value[:, :, : pattern.keys]
        bias = None if bias is None else bias[..., : pattern.keys]
    result: Any
    if pattern.spans is None and bounds is None:
        result = tw.attention(
            query,
            key,
            value,
            mask=pattern.mask if bias is None else combine(pattern.mask, bias, query.dtype),
            causal=pattern.causal,
            window=pattern.window,
            scale=scaling,
            softcap=softcap or None,
            sinks=s_aux,
            return_lse=sinks is not None,
        )
        out = result if sinks is None else _drain(result[0], result[1], sinks)
        return out.transpose(1, 2).contiguous(), None

    q, k, v = query.transpose(1, 2).flatten(0, 1), key.transpose(1, 2), value.transpose(1, 2)
    if bounds is None:
        k, v, step = as_rows(k, v)
        bounds = pattern.starts(step)
    else:
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    result = tw.varlen_attention(
        q,
        k,
        v,
        *bounds,
        causal=pattern.causal,
        window=pattern.window,
        scale=scaling,
        softcap=softcap or None,
        sinks=s_aux,
        return_lse=sinks is not None,
    )
    if sinks is None:
        return torch.unflatten(result, 0, (batch, queries)).contiguous(), None
    out, lse = (x.unflatten(0, (batch, queries)).transpose(1, 2) for x in (result[0], result[1].T))
    return _drain(out, lse, sinks).transpose(1, 2).contiguous(), None


def _implied_pattern(
    module: torch.nn.Module, queries: int, keys: int, extras: dict[str, Any]
) -> Pattern:
    """With no mask, a layer says whether it is causal, and keys past a prefill's are unused."""
    causal = extras.get("is_causal")
    if causal is None:  # `eager` never reads the attribute, and some encoders have it wrong.
        causal = getattr(module, "is_causal", False) and not has_eager_attention(type(module))
    if not causal:
        return Pattern(keys)
    window = ((extras.get("sliding_window") or 0) - 1, -1)
    return Pattern(keys if queries == 1 else min(queries, keys), causal=True, window=window)


def _sparse_mask(indices: Tensor, keys: int) -> Tensor:
    """Keeps the keys that `indices` [B,Sq,top_k] or [B,H,Sq,top_k] names. -1 names none."""
    chosen = indices.new_zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool)
    chosen.scatter_(-1, indices.where((indices >= 0) & (indices < keys), keys).long(), True)
    return chosen[:, None, :, :keys] if indices.dim() == 3 else chosen[..., :keys]


def _drain(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Adds a sink for each query to the softmax that gave `out` [B,H,Sq,Dv] and `lse` [B,H,Sq]."""
    if sinks.dim() == 1:
        sinks = sinks[None, :, None, None]
    if sinks.dim() != 4 or sinks.shape[-1] != 1:
        raise UnsupportedError(
            f"sinks has shape {list(sinks.shape)}, but must be [B,H,Sq,1] or [H]"
        )
    return (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)
