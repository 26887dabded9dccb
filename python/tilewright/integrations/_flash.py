"""What flash-attn 2, FlashAttention-3 and vLLM's functions share, in flash-attn's layouts.

`options` are keywords of our own calls, and every function returns the output and the LSE, or None.
"""

from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.integrations._arguments import require_layout, require_one_per_request
from tilewright.integrations._indices import (
    checked_starts,
    fill_nan,
    request_of_rows,
    require_indices,
    within,
)
from tilewright.integrations._spans import Spans, attend_packed, attend_paged

Result = tuple[Tensor, Any]


def _pair(result: Any) -> Result:
    return result if isinstance(result, tuple) else (result, None)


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


def dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    *,
    chunk: int = 0,
    out: Tensor | None = None,
) -> Result:
    """`out`, if given, is contiguous."""
    require_layout("[B,S,heads,D]", q=q, k=k, v=v)
    if chunk:
        if v.shape[:2] != k.shape[:2]:
            raise ValueError(f"v has shape {list(v.shape)}, but must have k's {list(k.shape[:2])}")
        flat = (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), even_starts(q), even_starts(k))
        options = options | {"out": None if out is None else out.flatten(0, 1)}
        return unpack(packed(*flat, options, chunk=chunk), q.shape[:2])
    heads_first = (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    into = None if out is None else out.transpose(1, 2)
    result, lse = _pair(tw.attention(*heads_first, **options, out=into))
    return result.transpose(1, 2), lse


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
) -> Result:
    require_layout("[tokens,heads,D]", q=q, k=k, v=v)
    if (used_q is None and used_k is None and not chunk) or _count_requests(cu_seqlens_q) < 1:
        return _pair(tw.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options))
    require_indices(cu_seqlens_k=cu_seqlens_k)
    if cu_seqlens_k.shape != cu_seqlens_q.shape:
        raise ValueError(
            f"cu_seqlens_k has shape {list(cu_seqlens_k.shape)}, but must have "
            f"[B+1] = [{len(cu_seqlens_q)}]"
        )
    q_starts, queries, q_sound = _used_rows("q", len(q), cu_seqlens_q, used_q)
    k_starts, keys, k_sound = _used_rows("k", len(k), cu_seqlens_k, used_k)
    sound = q_sound & k_sound
    spans = _sound_spans(q_starts, queries, 0, keys, sound).in_chunks(chunk, len(q))
    return _mark_unsound(_pair(attend_packed(q, k, v, k_starts, spans, options)), q_starts, sound)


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
) -> Result:
    """`kv_lens` counts the `leftpad` keys that are skipped."""
    if (used_q is None and leftpad is None and not chunk) or _count_requests(cu_seqlens_q) < 1:
        data = (q, k_cache, v_cache, cu_seqlens_q, kv_lens, table)
        return _pair(tw.paged_attention(*data, **options))
    batch = len(cu_seqlens_q) - 1
    require_layout("[tokens,heads,D]", q=q)
    require_layout("[pages,page_size,Hkv,D]", k_cache=k_cache, v_cache=v_cache)
    require_indices(seqused_k=kv_lens, cache_leftpad=leftpad, block_table=table)
    require_one_per_request(batch, seqused_k=kv_lens, cache_leftpad=leftpad)
    if v_cache.shape[:3] != k_cache.shape[:3]:
        raise ValueError(
            f"v_cache has shape {list(v_cache.shape)}, but must begin as k_cache's does, with "
            f"{list(k_cache.shape[:3])}"
        )
    if table.dim() != 2 or len(table) != batch:
        raise ValueError(
            f"block_table has shape {list(table.shape)}, but must be [B,max_pages] with B = {batch}"
        )
    page_size = k_cache.shape[1]
    capacity = table.shape[1] * page_size

    starts, queries, sound = _used_rows("q", len(q), cu_seqlens_q, used_q)
    sound = sound & within("seqused_k", kv_lens, 0, capacity, "the keys that its pages hold")
    if leftpad is not None:
        sound = sound & within("cache_leftpad", leftpad, 0, kv_lens, "the request's length")
    spans = _sound_spans(starts, queries, 0 if leftpad is None else leftpad, kv_lens, sound)
    shorter, longer = min(page_size, chunk or page_size), max(page_size, chunk or page_size)
    aligned = leftpad is None and longer % shorter == 0
    result = attend_paged(
        q,
        k_cache,
        v_cache,
        table,
        spans.in_chunks(chunk, len(q)),
        options,
        alignment=shorter if aligned else 1,
        most_keys=min(chunk or capacity, capacity),
    )
    return _mark_unsound(_pair(result), starts, sound)


def _count_requests(cu_seqlens_q: Tensor) -> int:
    require_layout("[B+1]", cu_seqlens_q=cu_seqlens_q)
    return len(cu_seqlens_q) - 1


def _used_rows(
    side: str, rows: int, starts: Tensor, used: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """For "q" or "k": starts that are safe to use, each request's length, and if it is sound."""
    require_indices(**{f"cu_seqlens_{side}": starts, f"seqused_{side}": used})
    require_one_per_request(len(starts) - 1, **{f"seqused_{side}": used})
    starts, sound = checked_starts(f"cu_seqlens_{side}", starts, rows)
    held = starts.diff()
    if used is None:
        return starts, held, sound.expand(len(held))
    why = f"the request's rows by cu_seqlens_{side}"
    return starts, used, sound & within(f"seqused_{side}", used, 0, held, why)


def _sound_spans(
    q_starts: Tensor, queries: Tensor, k_begin: Tensor | int, k_end: Tensor, sound: Tensor
) -> Spans:
    """A span for each request. An unsound one is empty, so that it cannot disturb the others."""
    q_begin = q_starts[:-1]
    request = torch.arange(len(q_begin), device=q_begin.device)
    return Spans(request, q_begin, q_begin + queries * sound, k_begin * sound, k_end * sound)


def _mark_unsound(result: Result, q_starts: Tensor, sound: Tensor) -> Result:
    out, lse = result
    unsound = ~sound[request_of_rows(q_starts, len(out))]
    fill_nan(out, unsound[:, None, None])
    if lse is not None:
        fill_nan(lse, unsound)
    return result
