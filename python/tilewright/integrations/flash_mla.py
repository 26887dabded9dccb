"""FlashMLA's forward functions, with its names, argument order, defaults and results.

Its LSE leaves the sink out, and is +inf for a query with no key. Ours counts the sink and is -inf
there, so the sink is applied here, after the softmax. docs/integrations.md lists the differences.
"""

import math
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.integrations._arguments import (
    UnsupportedError,
    refuse,
    refuse_dropout,
    require_layout,
    require_one_per_request,
)
from tilewright.integrations._indices import require_indices

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

# By the head dim and the bytes of a token.
_LAYOUTS = {(576, 656): "v3.2", (512, 584): "v4"}


class FlashMLASchedMeta:
    """Holds nothing: our kernels plan on the device, so one serves calls of any shape."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """As in FlashMLA, the arguments have no effect."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decodes q [B,Sq,H,D] over a table's pages, or over the slots in `indices` [B,Sq,k].

    Returns the output [B,Sq,H,head_dim_v] and the LSE [B,H,Sq].
    """
    require_layout("[B,Sq,H,D]", q=q)
    require_layout("[pages,P,Hkv,D]", k_cache=k_cache)
    refuse(num_splits=num_splits is not None)
    if indices is None:
        _refuse_without_indices(
            is_fp8_kvcache=is_fp8_kvcache or None,
            attn_sink=attn_sink,
            extra_k_cache=extra_k_cache,
            extra_indices_in_kvcache=extra_indices_in_kvcache,
            topk_length=topk_length,
            extra_topk_length=extra_topk_length,
        )
        out, lse = _dense(q, k_cache, block_table, cache_seqlens, head_dim_v, softmax_scale, causal)
    else:
        if causal:
            raise ValueError("causal must be False with indices, which alone say what a query sees")
        require_one_per_request(
            len(q), topk_length=topk_length, extra_topk_length=extra_topk_length
        )
        out, lse = tw.sparse_attention(
            q.flatten(0, 1),
            _as_stored(k_cache, is_fp8_kvcache),
            _lists("indices", indices, q),
            layout=_layout(q, k_cache) if is_fp8_kvcache else None,
            value_dim=head_dim_v,
            lengths=_for_each_query(topk_length, q),
            extra_cache=_as_stored(extra_k_cache, is_fp8_kvcache),
            extra_indices=_lists("extra_indices_in_kvcache", extra_indices_in_kvcache, q),
            extra_lengths=_for_each_query(extra_topk_length, q),
            scale=softmax_scale,
            return_lse=True,
        )
    out, lse = (x.unflatten(0, q.shape[:2]) for x in _convert(out, lse, attn_sink))
    return out, lse.transpose(1, 2)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Prefills q [T,H,D] over the rows of kv [S,1,D] in `indices` [T,1,k]. One past kv is no key.

    Returns the output [T,H,d_v], and each row's largest logit and LSE, both [T,H].
    """
    require_layout("[T,H,D]", q=q)
    require_layout("[S,1,D]", kv=kv)
    require_layout("[T,1,k]", indices=indices)
    require_indices(indices=indices)
    if kv.shape[1] != 1 or indices.shape[1] != 1:
        raise UnsupportedError("kv and indices must have one KV head")
    out, lse, max_logits = tw.sparse_attention(
        q,
        kv[:, None],
        indices[:, 0].where(indices[:, 0] < len(kv), -1),
        value_dim=d_v,
        lengths=topk_length,
        scale=sm_scale,
        return_lse=True,
        return_max_logits=True,
    )
    out, lse = _convert(out, lse, attn_sink)
    return out, max_logits.T.contiguous(), lse


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """Dense prefill over [tokens,heads,D]. Returns the output and the LSE [T,H]."""
    refuse_dropout("dropout_p", dropout_p)
    out, lse = tw.varlen_attention(
        q, k, v, cu_seqlens_qo, cu_seqlens_kv, causal=causal, scale=softmax_scale, return_lse=True
    )
    return out.contiguous(), lse.T


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func` for q, k and v side by side in the last dimension."""
    q, k, v = qkv.tensor_split([head_dim_qk, 2 * head_dim_qk], dim=-1)
    sizes = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return flash_attn_varlen_func(q, k, v, *sizes, dropout_p, softmax_scale, causal)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func` for k and v side by side in the last dimension."""
    k, v = kv.tensor_split([head_dim_qk], dim=-1)
    sizes = (cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv)
    return flash_attn_varlen_func(q, k, v, *sizes, dropout_p, softmax_scale, causal)


def _refuse_without_indices(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise UnsupportedError(f"{name} needs indices: dense decoding does not take it")


def _dense(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    scale: float | None,
    causal: bool,
) -> Any:
    if block_table is None or cache_seqlens is None:
        raise ValueError("block_table and cache_seqlens must be given, unless indices is")
    if k_cache.dtype != q.dtype:
        raise ValueError(f"k_cache is {k_cache.dtype}, but must be {q.dtype}, as q is")
    if not 0 < head_dim_v <= k_cache.shape[3]:
        raise ValueError(f"head_dim_v is {head_dim_v}, but must be from 1 to {k_cache.shape[3]}")
    require_one_per_request(len(q), cache_seqlens=cache_seqlens)
    starts = torch.arange(len(q) + 1, device=q.device) * q.shape[1]
    tensors = (k_cache, k_cache[..., :head_dim_v], starts, cache_seqlens, block_table)
    return tw.paged_attention(
        q.flatten(0, 1), *tensors, causal=causal, scale=scale, return_lse=True
    )


def _layout(q: Tensor, k_cache: Tensor) -> str:
    if (q.shape[3], k_cache.shape[3]) not in _LAYOUTS:
        raise UnsupportedError(
            f"k_cache has {k_cache.shape[3]} bytes a token for a head dim of {q.shape[3]}, but "
            "must have V3.2's 656 for 576, or V4's 584 for 512"
        )
    return _LAYOUTS[q.shape[3], k_cache.shape[3]]


def _as_stored(cache: Any, is_fp8: bool) -> Any:
    """FlashMLA takes an fp8 cache's bytes in any type of that size."""
    return (
        cache.view(torch.uint8) if is_fp8 and cache is not None and cache.itemsize == 1 else cache
    )


def _lists(name: str, indices: Any, q: Tensor) -> Any:
    if indices is None:
        return None
    require_layout("[B,Sq,k]", **{name: indices})
    if indices.shape[:2] != q.shape[:2]:
        raise ValueError(
            f"{name} has shape {list(indices.shape)}, but must start with q's {list(q.shape[:2])}"
        )
    return indices.flatten(0, 1)


def _for_each_query(lengths: Tensor | None, q: Tensor) -> Tensor | None:
    return None if lengths is None else lengths[:, None].expand(q.shape[:2]).flatten()


def _convert(out: Tensor, lse: Tensor, attn_sink: Tensor | None) -> tuple[Tensor, Tensor]:
    """From a result with no sink, whose LSE is [H,T], to FlashMLA's, whose LSE is [T,H]."""
    lse = lse.T.contiguous()
    no_keys = lse.isneginf()
    if attn_sink is not None:
        if attn_sink.shape != lse.shape[1:]:
            raise ValueError(
                f"attn_sink has shape {list(attn_sink.shape)}, but must be [H] = [{lse.shape[1]}]"
            )
        out.mul_((lse - attn_sink).sigmoid().masked_fill(no_keys, 0)[..., None])
    return out.contiguous(), lse.masked_fill(no_keys, math.inf)
