"""flash-attn 2's forward functions, with its names, argument order, defaults and results.

docs/moving-from-flash-attn.md lists the differences. `deterministic` concerns only the backward
pass, and the kernels need no `max_seqlen`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.integrations import _flash, _kvcache
from tilewright.integrations._arguments import flash_options, refuse_dropout, require_layout
from tilewright.integrations._indices import lengths_between

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over [B,S,heads,D]. `return_attn_probs` adds the LSE and an empty tensor."""
    refuse_dropout("dropout_p", dropout_p)
    options = flash_options(softmax_scale, causal, window_size, softcap)
    options.update(alibi_slopes=alibi_slopes, return_lse=return_attn_probs)
    return _with_probabilities(*_flash.dense(_with_unit_stride(q), k, v, options))


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for `kv` of [B,S,2,Hkv,D]."""
    k, v = _unstack("kv", kv, "[B,S,2,Hkv,D]")
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for `qkv` of [B,S,3,H,D]."""
    q, k, v = _unstack("qkv", qkv, "[B,S,3,H,D]")
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over [tokens,heads,D]. With `block_table`, `k` and `v` are paged caches."""
    refuse_dropout("dropout_p", dropout_p)
    options = flash_options(softmax_scale, causal, window_size, softcap)
    options.update(alibi_slopes=alibi_slopes, return_lse=return_attn_probs)
    q = _with_unit_stride(q)
    if block_table is None:
        result = _flash.packed(q, k, v, cu_seqlens_q, cu_seqlens_k, options)
    else:
        lengths = lengths_between("cu_seqlens_k", cu_seqlens_k)
        result = _flash.paged(q, k, v, cu_seqlens_q, lengths, block_table, options)
    return _with_probabilities(*result)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for `kv` of [tokens,2,Hkv,D]."""
    k, v = _unstack("kv", kv, "[tokens,2,Hkv,D]")
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_varlen_func(q, k, v, *lengths + options, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for `qkv` of [tokens,3,H,D]."""
    q, k, v = _unstack("qkv", qkv, "[tokens,3,H,D]")
    lengths = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_varlen_func(q, k, v, *lengths + options, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over a dense or paged cache, after rotating and appending `k` and `v` if given."""
    options = flash_options(softmax_scale, causal, window_size, softcap)
    options.update(
        alibi_slopes=alibi_slopes, batch_invariant=num_splits == 1, return_lse=return_softmax_lse
    )
    q = _with_unit_stride(q)
    out, lse = _kvcache.attend(
        q,
        k_cache,
        v_cache,
        k,
        v,
        _kvcache.Rotary(rotary_cos, rotary_sin, rotary_interleaved),
        options,
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        table=block_table,
    )
    # Packing the requests loses the order of q's dimensions, which the original keeps.
    if out.shape == q.shape and not q.is_contiguous():
        like_q = torch.empty_like(q, dtype=out.dtype)
        out = out.contiguous() if like_q.is_contiguous() else like_q.copy_(out)
    return out if lse is None else (out, _mark_empty_rows(lse))


def _with_unit_stride(q: Tensor) -> Tensor:
    """The output is laid out like `q`, which flash-attn copies if its rows have gaps."""
    return q.contiguous() if isinstance(q, Tensor) and q.dim() and q.stride(-1) != 1 else q


def _unstack(name: str, stacked: Tensor, layout: str) -> tuple[Tensor, ...]:
    require_layout(layout, **{name: stacked})
    if stacked.shape[-3] != len(name):
        raise ValueError(f"{name} has shape {list(stacked.shape)}, but must be {layout}")
    return stacked.unbind(-3)


def _mark_empty_rows(lse: Tensor) -> Tensor:
    """flash-attn 2 gives +inf for a query that sees no key."""
    return lse.masked_fill(lse.isneginf(), torch.inf)


def _with_probabilities(out: Tensor, lse: Tensor | None) -> Any:
    """flash-attn fills the third result only under dropout."""
    return out if lse is None else (out, _mark_empty_rows(lse), out.new_empty(0))
