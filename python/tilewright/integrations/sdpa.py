"""`torch.nn.functional.scaled_dot_product_attention`, on our kernels."""

import math
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.integrations._arguments import UnsupportedError, autocast, refuse_dropout

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention over [..., H, S, D], whose leading dimensions broadcast.

    As in torch, `is_causal` lines up the first query with the first key.
    """
    refuse_dropout("dropout_p", dropout_p)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
        if tensor.dim() < 2 or tensor.is_nested:
            raise ValueError(f"{name} must be a plain tensor of shape [..., S, D]")
    query, key, value = autocast(query, key, value)

    # torch.nn.attention.bias has masks that hold no values, and only name a corner.
    causal = False
    if (corner := getattr(attn_mask, "variant", None)) is not None:
        if is_causal:
            raise ValueError("is_causal is True, but must be False when attn_mask is a causal bias")
        causal, is_causal = corner.name == "LOWER_RIGHT", corner.name == "UPPER_LEFT"
        if not is_causal:
            _require_lower_right(attn_mask, query.shape[-2], key.shape[-2])
        attn_mask = None

    window = None
    if is_causal:
        queries, keys = query.shape[-2], key.shape[-2]
        if keys <= queries:
            window = (-1, queries - keys)
        else:
            _require_matching_keys(key, value, attn_mask)
            causal, key, value = True, key[..., :queries, :], value[..., :queries, :]
            if attn_mask is not None and attn_mask.dim() > 0:
                attn_mask = attn_mask[..., :queries]

    shape = None
    if not _is_native(query, key, value, enable_gqa):
        shape, query, key, value, attn_mask = _broadcast(query, key, value, attn_mask, enable_gqa)
    out: Tensor = tw.attention(
        query, key, value, causal=causal, mask=attn_mask, scale=scale, window=window
    )
    return out if shape is None else out.reshape(shape)


def _require_lower_right(bias: Any, queries: int, keys: int) -> None:
    """The bias's own sizes place its diagonal, so it means our `causal` only if they match."""
    if bias.variant.name != "LOWER_RIGHT":
        raise UnsupportedError(
            f"attn_mask is a causal bias of an unknown kind, {bias.variant.name}"
        )
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"attn_mask is a causal bias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {queries} and {keys}"
        )


def _require_matching_keys(key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    """Cutting off the keys that no query sees must not hide a mistake."""
    keys = key.shape[-2]
    if value.shape[-2] != keys:
        raise ValueError(f"value has {value.shape[-2]} rows, but must have key's {keys}")
    if mask is not None and mask.dim() > 0 and mask.shape[-1] not in (1, keys):
        raise ValueError(f"attn_mask has {mask.shape[-1]} columns, but must have 1 or {keys}")


def _is_native(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    return (
        query.dim() == key.dim() == value.dim() == 4
        and key.shape[:2] == value.shape[:2]
        and query.shape[0] == key.shape[0]
        and (enable_gqa or query.shape[1] == key.shape[1])
    )


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor, Tensor | None]:
    """The output's shape, and the operands with exactly one batch and one head dimension."""
    rank = max(query.dim(), key.dim(), value.dim())
    query, key, value = (x[(None,) * (max(rank, 4) - x.dim())] for x in (query, key, value))
    counts = [x.shape[-3] for x in (query, key, value)]
    heads = counts[0] if enable_gqa or counts[0] != 1 else max(counts)
    if not enable_gqa and any(count not in (1, heads) for count in counts):
        raise ValueError(
            f"query, key and value have {counts} heads, which must be equal without enable_gqa"
        )
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    kv_heads = counts[1] if counts[1] == counts[2] else math.lcm(counts[1], counts[2])

    def fold(tensor: Tensor, count: int) -> Tensor:
        if tensor.shape[-3] not in (1, count):
            tensor = tensor.repeat_interleave(count // tensor.shape[-3], dim=-3)
        return tensor.expand(*batch, count, -1, -1).flatten(0, -4)

    if mask is not None and len(batch) > 1 and mask.dim() > 3:
        mask = fold(mask, mask.shape[-3])
    shape = (*batch, heads, query.shape[-2], value.shape[-1])[-rank:]
    return shape, fold(query, heads), fold(key, kv_heads), fold(value, kv_heads), mask
