"""What flash-attn 2, FlashAttention-3 and vLLM's functions share, in flash-attn's layouts.

`options` are keywords of our own calls, and every function returns the output and the LSE, or None.
"""

from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright._outputs import FLOAT8
from tilewright.integrations._arguments import (
    UnsupportedError,
    require_layout,
    require_one_per_request,
)
from tilewright.integrations._spans import Spans, attend_packed, attend_paged

Result = tuple[Tensor, Any]


def _pair(result: Any) -> Result:
    return result if isinstance(result, tuple) else (result, None)


def _refuse_float8(q: Tensor, k: Tensor) -> None:
    if q.dtype in FLOAT8 or k.dtype in FLOAT8:
        raise UnsupportedError(
            f"q and k are {q.dtype} and {k.dtype}, but tilewright reads fp8 only from a KV cache: "
            "use flash_attn_with_kvcache, or pass a block table"
        )


def even_starts(tensor: Tensor) -> Tensor:
    """cu_seqlens for [B,S,...] once it is flattened."""
    batch, length = tensor.shape[:2]
    if length == 0:
        return tensor.new_zeros(batch + 1, dtype=torch.int32)
    return torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=tensor.device)


def unpack(result: Result, rows: torch.Size) -> Result:
    """A packed result as [B,S,H,Dv] and [B,H,S], where `rows` is (B,S)."""
    out, lse = result
    if lse is not None:
        lse = lse.unflatten(1, rows).transpose(0, 1).contiguous()
    return out.unflatten(0, rows), lse


def dense(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], chunk: int = 0) -> Result:
    require_layout("[B,S,heads,D]", q=q, k=k, v=v)
    _refuse_float8(q, k)
    if chunk:
        if v.shape[:2] != k.shape[:2]:
            raise ValueError(f"v has shape {list(v.shape)}, but must have k's {list(k.shape[:2])}")
        flat = (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), even_starts(q), even_starts(k))
        return unpack(packed(*flat, options, chunk=chunk, most_queries=q.shape[1]), q.shape[:2])
    heads_first = (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    out, lse = _pair(tw.attention(*heads_first, **options))
    return out.transpose(1, 2), lse


def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    options: dict[str, Any],
    *,
    used_q: Tensor | None = None,
    used_k: Tensor | None = None,
    chunk: int = 0,
    most_queries: int | None = None,
) -> Result:
    require_layout("[tokens,heads,D]", q=q, k=k, v=v)
    _refuse_float8(q, k)
    if used_q is None and used_k is None and not chunk:
        return _pair(tw.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options))
    require_layout("[B+1]", cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    if len(cu_seqlens_k) != len(cu_seqlens_q):
        raise ValueError(
            f"cu_seqlens_k has {len(cu_seqlens_k)} starts, but must have {len(cu_seqlens_q)}"
        )
    require_one_per_request(len(cu_seqlens_q) - 1, seqused_q=used_q, seqused_k=used_k)
    lengths = cu_seqlens_k.diff() if used_k is None else used_k
    spans = Spans.of_requests(cu_seqlens_q, lengths, used_q=used_q)
    spans = spans.in_chunks(chunk, most_queries or len(q))
    return _pair(attend_packed(q, k, v, cu_seqlens_k, spans, options))


def paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    table: Tensor,
    options: dict[str, Any],
    *,
    used_q: Tensor | None = None,
    leftpad: Tensor | None = None,
    chunk: int = 0,
    most_queries: int | None = None,
) -> Result:
    """`kv_lens` counts the `leftpad` keys that are skipped."""
    if used_q is None and leftpad is None and not chunk:
        data = (q, k_cache, v_cache, cu_seqlens_q, kv_lens, table)
        return _pair(tw.paged_attention(*data, **options))
    require_layout("[pages,page_size,Hkv,D]", k_cache=k_cache, v_cache=v_cache)
    require_one_per_request(
        len(cu_seqlens_q) - 1, seqused_q=used_q, seqused_k=kv_lens, cache_leftpad=leftpad
    )
    spans = Spans.of_requests(cu_seqlens_q, kv_lens, used_q=used_q, k_begin=leftpad)
    spans = spans.in_chunks(chunk, most_queries or len(q))
    page_size = k_cache.shape[1]
    capacity = table.shape[1] * page_size
    require_at_most("the longest request", kv_lens, capacity, "that its pages hold")
    shorter, longer = min(page_size, chunk or page_size), max(page_size, chunk or page_size)
    aligned = leftpad is None and longer % shorter == 0
    result = attend_paged(
        q,
        k_cache,
        v_cache,
        table,
        spans,
        options,
        alignment=shorter if aligned else 1,
        most_keys=min(chunk or capacity, capacity),
    )
    return _pair(result)


def require_at_most(what: str, lengths: Tensor, limit: int, reason: str) -> None:
    """As in our own calls, values are checked only where that needs no wait."""
    if lengths.is_cpu and not torch.compiler.is_compiling() and (lengths > limit).any():
        raise ValueError(
            f"{what} has {int(lengths.max())} positions, but may have only the {limit} {reason}"
        )
