"""`flash_attn_with_kvcache` for both versions: rotate, append, then attend.

A dense cache is a pool with one page for each request, so one path serves both kinds.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright._outputs import FLOAT8
from tilewright.integrations import _flash
from tilewright.integrations._arguments import require_layout, require_one_per_request


class Rotary(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    seqlens: Tensor | None = None


class _Tokens(NamedTuple):
    """Packed rows, and where each request's begin."""

    values: Tensor
    starts: Tensor

    @classmethod
    def of(cls, name: str, tensor: Tensor, starts: Tensor | None) -> "_Tokens":
        if starts is not None:
            require_layout("[tokens,heads,D]", **{name: tensor})
            return cls(tensor, starts)
        require_layout("[B,S,heads,D]", **{name: tensor})
        return cls(tensor.flatten(0, 1), _flash.even_starts(tensor))

    def locate(self) -> tuple[Tensor, Tensor]:
        """Each row's request, and its index there. Padding is counted with the last request."""
        rows = torch.arange(len(self.values), device=self.starts.device)
        request = torch.searchsorted(self.starts[1:-1].contiguous(), rows, right=True)
        return request, rows - self.starts[request]


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary: Rotary,
    options: dict[str, Any],
    *,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    table: Tensor | None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    chunk: int = 0,
) -> _flash.Result:
    require_layout("[B or pages,S,Hkv,D]", k_cache=k_cache, v_cache=v_cache)
    _require_together(k, v, rotary, cache_seqlens)
    queries = _Tokens.of("q", q, cu_seqlens_q)
    batch = len(queries.starts) - 1
    table = _choose_table(table, cache_batch_idx, batch, k_cache)
    capacity = table.shape[1] * k_cache.shape[1]
    if isinstance(cache_seqlens, Tensor):
        lengths = cache_seqlens
    else:
        length = capacity if cache_seqlens is None else cache_seqlens
        lengths = table.new_full((batch,), length)
    require_one_per_request(
        batch, cache_seqlens=lengths, cache_leftpad=cache_leftpad, rotary_seqlens=rotary.seqlens
    )

    rows = queries.values
    if k is not None and v is not None:
        keys, values = _Tokens.of("k", k, cu_seqlens_k_new), _Tokens.of("v", v, cu_seqlens_k_new)
        _require_appendable(queries, keys, values, k_cache)
        request, index = keys.locate()
        added = keys.starts.diff()
        past, lengths = lengths, lengths + added
        _flash.require_at_most("cache_seqlens with k", lengths, capacity, "that the cache holds")
        new_keys = _widen(keys.values)
        if rotary.cos is not None:
            first = past if rotary.seqlens is None else rotary.seqlens
            _flash.require_at_most("a request", first + added, len(rotary.cos), "in rotary_cos")
            new_keys = _rotate(new_keys, first[request] + index, rotary)
            # flash-attn gives all of a request's queries one position unless a mask orders them.
            ordered = options["causal"] or options["window"] != (-1, -1) or chunk
            q_request, q_index = queries.locate()
            rows = _rotate(_widen(rows), first[q_request] + (q_index if ordered else 0), rotary)
        slots = _slots(table, k_cache.shape[1], request, past[request] + index, lengths)
        tw.write_kv_cache(new_keys, _widen(values.values), k_cache, v_cache, slots)

    result = _flash.paged(
        rows,
        k_cache,
        v_cache,
        queries.starts,
        lengths,
        table,
        options,
        leftpad=cache_leftpad,
        chunk=chunk,
        most_queries=q.shape[1] if cu_seqlens_q is None else max_seqlen_q,
    )
    return _flash.unpack(result, q.shape[:2]) if cu_seqlens_q is None else result


def _require_together(k: Tensor | None, v: Tensor | None, rotary: Rotary, lengths: Any) -> None:
    if (k is None) != (v is None):
        raise ValueError("only one of k and v was given, but appending needs both")
    if k is not None and lengths is None:
        raise ValueError("cache_seqlens is None, but must say where to append k and v")
    if (rotary.cos is None) != (rotary.sin is None):
        raise ValueError("only one of rotary_cos and rotary_sin was given, but rotary needs both")
    if rotary.cos is None or rotary.sin is None:
        return
    if k is None:
        raise ValueError("rotary_cos was given without k and v, but applies only when appending")
    require_layout("[positions,rotary_dim/2]", rotary_cos=rotary.cos)
    if rotary.sin.shape != rotary.cos.shape or 2 * rotary.cos.shape[1] > k.shape[-1]:
        raise ValueError(
            f"rotary_cos and rotary_sin have shapes {list(rotary.cos.shape)} and "
            f"{list(rotary.sin.shape)}, but must match, with at most {k.shape[-1] // 2} columns"
        )


def _require_appendable(queries: _Tokens, keys: _Tokens, values: _Tokens, cache: Tensor) -> None:
    """Catches the likely mistakes while the cache is still untouched."""
    q, (kv_heads, dim) = queries.values, cache.shape[2:]
    if q.shape[2] != dim or q.shape[1] % kv_heads:
        raise ValueError(
            f"q has {q.shape[1]} heads of {q.shape[2]}, but must have a multiple of k_cache's "
            f"{kv_heads} heads of {dim}"
        )
    if q.dtype != cache.dtype and cache.dtype not in FLOAT8:
        raise ValueError(f"q is {q.dtype}, but must be {cache.dtype} like k_cache")
    for name, (new, starts) in (("k", keys), ("v", values)):
        if new.dtype != cache.dtype:
            raise ValueError(f"{name} is {new.dtype}, but must be {cache.dtype} like the cache")
        if len(starts) != len(queries.starts):
            raise ValueError(
                f"{name} has {len(starts) - 1} requests, but q has {len(queries.starts) - 1}"
            )


def _choose_table(table: Tensor | None, chosen: Tensor | None, batch: int, cache: Tensor) -> Tensor:
    require_one_per_request(batch, cache_batch_idx=chosen)
    if table is not None:
        require_layout("[B,max_pages]", **{"the page table": table})
    if chosen is not None:
        return chosen[:, None] if table is None else table[chosen]
    held = len(cache if table is None else table)
    if held < batch:
        raise ValueError(f"the cache holds {held} requests, but must hold q's {batch}")
    return torch.arange(batch, device=cache.device)[:, None] if table is None else table[:batch]


def _slots(
    table: Tensor, page_size: int, request: Tensor, position: Tensor, lengths: Tensor
) -> Tensor:
    """Padding is skipped, and so is a token that would spill into another request's memory."""
    column = position // page_size
    inside = column.clamp(0, table.shape[1] - 1)
    slots = table[request, inside].long() * page_size + position % page_size
    return slots.where((column == inside) & (position < lengths[request]), -1)


def _widen(tensor: Tensor) -> Tensor:
    """Every fp8 value is also a bf16 one."""
    return tensor.bfloat16() if tensor.dtype in FLOAT8 else tensor


def _rotate(rows: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    assert rotary.cos is not None and rotary.sin is not None
    count, half = rotary.cos.shape
    positions = positions.clamp(0, count - 1)
    cos, sin = (table[positions, None].float() for table in (rotary.cos, rotary.sin))
    if rotary.interleaved:
        real, imaginary = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    else:
        real, imaginary = slice(0, half), slice(half, 2 * half)
    x, y = rows[..., real], rows[..., imaginary]
    rotated = rows.clone()
    rotated[..., real] = x * cos - y * sin
    rotated[..., imaginary] = x * sin + y * cos
    return rotated
