"""`flash_attn_with_kvcache` for both versions: rotate, append, then attend.

A dense cache is a pool with one page for each request, so one path serves both kinds.
"""

from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright._parameters import FLOAT8
from tilewright.integrations import _flash, _qv
from tilewright.integrations._arguments import require_layout, require_one_per_request
from tilewright.integrations._indices import (
    checked_starts,
    request_of_rows,
    require_indices,
    within,
)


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
            require_layout("[B+1]", **{f"the cu_seqlens of {name}": starts})
            return cls(tensor, starts)
        require_layout("[B,S,heads,D]", **{name: tensor})
        return cls(tensor.flatten(0, 1), _flash.even_starts(tensor))

    def checked(self, name: str, checks: list[Tensor]) -> "_Tokens":
        """With starts that are safe to use. Whether they are the given ones joins `checks`."""
        starts, sound = checked_starts(name, self.starts, len(self.values))
        checks.append(sound)
        return _Tokens(self.values, starts)

    def locate(self) -> tuple[Tensor, Tensor]:
        """Each row's request, and its index there. A row of padding lies outside its request."""
        request = request_of_rows(self.starts, len(self.values))
        return request, torch.arange(len(request), device=request.device) - self.starts[request]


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
    chunk: int = 0,
    qv: Tensor | None = None,
) -> _flash.Result:
    """A request with a wrong index appends nothing, and goes to the kernels with a length of -1."""
    require_layout("[B or pages,S,Hkv,D]", k_cache=k_cache, v_cache=v_cache)
    _require_together(k, v, rotary, cache_seqlens)
    queries = _Tokens.of("q", q, cu_seqlens_q)
    if qv is not None:
        _qv.require_joinable(q, k_cache, v_cache, qv)
    batch = len(queries.starts) - 1
    table, found = _choose_table(table, cache_batch_idx, batch, k_cache)
    capacity = table.shape[1] * k_cache.shape[1]
    if isinstance(cache_seqlens, Tensor):
        lengths = cache_seqlens
    else:
        length = capacity if cache_seqlens is None else cache_seqlens
        lengths = torch.full((batch,), length, device=table.device)
    by_request = {
        "cache_seqlens": lengths,
        "cache_leftpad": cache_leftpad,
        "rotary_seqlens": rotary.seqlens,
    }
    require_indices(**by_request, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k_new=cu_seqlens_k_new)
    require_one_per_request(batch, **by_request)

    rows = queries.values
    if k is not None and v is not None:
        keys, values = _Tokens.of("k", k, cu_seqlens_k_new), _Tokens.of("v", v, cu_seqlens_k_new)
        _require_appendable(queries, keys, values, k_cache)
        checks = [] if found is None else [found]
        if cu_seqlens_q is not None:
            queries = queries.checked("cu_seqlens_q", checks)
        if cu_seqlens_k_new is not None:
            keys = keys.checked("cu_seqlens_k_new", checks)
        past, added = lengths, keys.starts.diff()
        lengths, why = past + added, f"k must fit in the {capacity} positions that the cache holds"
        checks.append(within("cache_seqlens", past, 0, capacity - added, why))
        if cache_leftpad is not None:
            checks.append(
                within("cache_leftpad", cache_leftpad, 0, lengths, "the request's length")
            )

        request, index = keys.locate()
        new_keys = _widen(keys.values)
        if rotary.cos is not None:
            # flash-attn gives all of a request's queries one position unless a mask orders them.
            ordered = bool(options["causal"] or options["window"] != (-1, -1) or chunk)
            first, sound = _first_positions(rotary, past, added, queries.starts.diff(), ordered)
            checks.append(sound)
            new_keys = _rotate(new_keys, first[request] + index, rotary)
            q_request, q_index = queries.locate()
            rows = _rotate(_widen(rows), first[q_request] + (q_index if ordered else 0), rotary)
        lengths = lengths.where(reduce(torch.logical_and, checks), -1)
        position = past[request] + index
        stored = (index >= 0) & (position >= 0) & (position < lengths[request])
        slots = _slots(table, k_cache, request, position, stored)
        tw.write_kv_cache(new_keys, _widen(values.values), k_cache, v_cache, slots)
        rows = _depend_on(rows, k, v)
    elif found is not None:
        lengths = lengths.where(found, -1)

    if qv is not None:
        rows, k_cache, v_cache = _qv.join(rows, k_cache, v_cache, qv.flatten(0, -3))
    data = (rows, k_cache, v_cache, queries.starts if cu_seqlens_q is None else cu_seqlens_q)
    result = _flash.paged(*data, lengths, table, options, leftpad=cache_leftpad, chunk=chunk)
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


def _choose_table(
    table: Tensor | None, chosen: Tensor | None, batch: int, cache: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Each request's pages and, given `chosen`, whether the cache has that request."""
    require_indices(cache_batch_idx=chosen, **{"the page table": table})
    require_one_per_request(batch, cache_batch_idx=chosen)
    if table is None:
        table = torch.arange(len(cache), device=cache.device)[:, None]
    require_layout("[B,max_pages]", **{"the page table": table})
    if len(table) < (batch if chosen is None else min(batch, 1)):
        raise ValueError(f"the cache holds {len(table)} requests, but must hold q's {batch}")
    if chosen is None:
        return table[:batch], None
    found = within("cache_batch_idx", chosen, 0, len(table) - 1, "the requests in the cache")
    return table[chosen.where(found, 0)], found


def _slots(
    table: Tensor, cache: Tensor, request: Tensor, position: Tensor, stored: Tensor
) -> Tensor:
    """Where each new token goes, or -1. Attention meets a wrong page too, and gives NaN."""
    pages, page_size = cache.shape[:2]
    page = table[request, position.where(stored, 0) // page_size].long().where(stored, 0)
    stored = stored & within("the page of k", page, 0, pages - 1, "the pages in the cache")
    return (page * page_size + position % page_size).where(stored, -1)


def _first_positions(
    rotary: Rotary, past: Tensor, keys: Tensor, queries: Tensor, ordered: bool
) -> tuple[Tensor, Tensor]:
    """Each request's first rotary position, and whether the tables hold all that it needs."""
    assert rotary.cos is not None
    name, first = "cache_seqlens", past
    if rotary.seqlens is not None:
        name, first = "rotary_seqlens", rotary.seqlens
    needed = torch.maximum(keys, queries if ordered else queries.clamp(max=1))
    why = f"the positions of q and k must be among the {len(rotary.cos)} in rotary_cos"
    return first, within(name, first, 0, len(rotary.cos) - needed, why)


def _depend_on(q: Tensor, *appended: Tensor) -> Tensor:
    """A cache takes no part in autograd, so the gradients of what goes through it would vanish.

    Adding an empty sum links those tensors to `q`, for which attention's backward pass raises.
    """
    for tensor in appended:
        if tensor.requires_grad and torch.is_grad_enabled():
            q = _widen(q) + _widen(tensor[:0]).sum()
    return q


def _widen(tensor: Tensor) -> Tensor:
    """Every fp8 value is also a bf16 one."""
    return tensor.bfloat16() if tensor.dtype in FLOAT8 else tensor


def _rotate(rows: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    assert rotary.cos is not None and rotary.sin is not None
    count, half = rotary.cos.shape
    positions = positions.clamp(0, count - 1)  # Only padding and unsound requests lie outside.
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
