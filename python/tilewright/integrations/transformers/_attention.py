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


def layer_options(dropout: float, scaling: float | None, extras: dict[str, Any]) -> dict[str, Any]:
    """The keywords of our calls that do not depend on the mask."""
    refuse_dropout("the attention dropout of a model in training mode", dropout)
    refuse(block_indices=extras.get("block_indices") is not None)
    if extras.get("output_attentions"):
        warnings.warn('output_attentions needs attn_implementation="eager"', stacklevel=2)
    return {
        "scale": scaling,
        "softcap": extras.get("softcap") or None,
        "sinks": extras.get("s_aux"),
    }


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes [B,heads,S,D] and returns [B,Sq,H,Dv]. Where there is a mask, it alone hides keys."""
    options = layer_options(dropout, scaling, extras)
    query, key, value = autocast(query, key, value)
    bias = _layer_bias(query, key, extras.get("position_bias"), extras.get("indices"))

    pattern = None
    if attention_mask is None:
        pattern = _implied_pattern(module, query.shape[2], key.shape[2], extras)
    elif isinstance(attention_mask, LazyMask):
        recipe = attention_mask.recipe
        sizes = [recipe.arguments[name] for name in ("batch_size", "q_length", "kv_length")]
        pattern = recipe.pattern if sizes == [len(query), query.shape[2], key.shape[2]] else None
        if pattern is None or (pattern.spans is not None and bias is not None):
            pattern, attention_mask = None, recipe.for_kernels()

    if pattern is None:
        mask = _combine(attention_mask, bias, query.dtype)
        return _attend_dense(query, key, value, mask, options), None

    options.update(causal=pattern.causal, window=pattern.window)
    if pattern.keys < key.shape[2]:
        key, value = key[:, :, : pattern.keys], value[:, :, : pattern.keys]
        bias = None if bias is None else bias[..., : pattern.keys]
    # A collator may give the bounds of packed sequences outright.
    bounds = (extras.get("cu_seq_lens_q"), extras.get("cu_seq_lens_k"))
    unmasked = pattern.padding is None and bias is None
    if pattern.spans is not None:
        k, v, step = as_rows(key.transpose(1, 2), value.transpose(1, 2))
        return _attend_packed(query, k, v, pattern.starts(step), options), None
    if unmasked and bounds[0] is not None and bounds[1] is not None:
        k, v = (x.transpose(1, 2).flatten(0, 1) for x in (key, value))
        return _attend_packed(query, k, v, (bounds[0], bounds[1]), options), None
    mask = _combine(pattern.padding, bias, query.dtype)
    return _attend_dense(query, key, value, mask, options), None


def _attend_dense(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    out: Tensor = tw.attention(query, key, value, mask=mask, **options)
    return out.transpose(1, 2).contiguous()


def _attend_packed(
    query: Tensor, k: Tensor, v: Tensor, starts: tuple[Tensor, Tensor], options: dict[str, Any]
) -> Tensor:
    q = query.transpose(1, 2)
    out: Tensor = tw.varlen_attention(q.flatten(0, 1), k, v, *starts, **options)
    return torch.unflatten(out, 0, q.shape[:2]).contiguous()


def _implied_pattern(
    module: torch.nn.Module, queries: int, keys: int, extras: dict[str, Any]
) -> Pattern:
    """With no mask, a layer says whether it is causal, and keys past a prefill's are unused."""
    causal = extras.get("is_causal")
    if not (getattr(module, "is_causal", False) if causal is None else causal):
        return Pattern(keys)
    window = ((extras.get("sliding_window") or 0) - 1, -1)
    return Pattern(keys if queries == 1 else min(queries, keys), causal=True, window=window)


def _layer_bias(
    query: Tensor, key: Tensor, position_bias: Tensor | None, indices: Tensor | None
) -> Tensor | None:
    """What one layer adds to the mask: T5's bias, or the [B,Sq,top_k] keys of sparse attention."""
    if indices is None:
        return position_bias
    chosen = indices.new_zeros((*indices.shape[:2], key.shape[2]), dtype=torch.bool)
    return _combine(chosen.scatter_(-1, indices.long(), True)[:, None], position_bias, query.dtype)


def _combine(first: Tensor | None, second: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == second.dtype == torch.bool:
        return first & second
    return additive(first, dtype) + additive(second, dtype)
