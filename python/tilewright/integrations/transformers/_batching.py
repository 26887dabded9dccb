"""The attention function of continuous batching, which reads transformers' paged cache in place.

transformers keeps its block table for flash-attn. Other implementations get `read_index`, the slot
of every key of every request, and the table is recovered from that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

import tilewright as tw
from tilewright.integrations._arguments import UnsupportedError
from tilewright.integrations.transformers._keywords import check_keywords


class Layer(NamedTuple):
    """One layer of a paged cache, and the batch's place in it."""

    k_cache: Tensor  # [pages,page_size,Hkv,D]
    v_cache: Tensor
    window: int  # 1 or less for none. A window's keys form a ring.
    sentinel: int  # In a ring's `reads`, it stands for the slot of a new token.
    reads: Tensor
    writes: Tensor
    k_starts: Tensor
    most_keys: int
    most_queries: int
    store: Callable[[Tensor, Tensor], object]
    new: tuple[Tensor, Tensor] | None = None  # The keys and values that the model gave the cache.


def layer_of_allocator(
    allocator: Any, index: int, new: tuple[Tensor, Tensor], batch: dict[str, Any]
) -> Layer:
    """For releases whose models call the cache's `update` before attention."""
    reads, writes = (batch[name][allocator.index] for name in ("read_index", "write_index"))
    k_cache, v_cache = allocator._kv_page_views[index]
    slides = allocator.layer_type == "sliding_attention"
    return Layer(
        k_cache,
        v_cache,
        allocator.sliding_window if slides else 0,
        allocator.sentinel_index if slides else -1,
        reads,
        writes,
        batch["cu_seq_lens_k"][allocator.layer_type],
        batch["max_length_k"][allocator.layer_type],
        batch["max_length_q"],
        lambda k, v: allocator.update(k, v, index, reads[:0], writes),
        new,
    )


def _layer_of_cache(cache: Any, index: int, k_starts: Any, dim: int, batch: Any) -> Layer:
    """For releases that hand the cache to attention."""
    window, most_keys = cache.sliding_windows[index], batch["max_seqlen_k"]
    if isinstance(k_starts, dict):
        kind = "sliding_attention" if window > 1 else "full_attention"
        k_starts, most_keys = k_starts[kind], most_keys[kind]
    group, place = cache.layer_index_to_group_indices[index]
    writes = batch["write_index"][group]
    pages = (-1, 1 if window > 1 else cache.block_size)
    k_cache = cache.key_cache[place].unflatten(0, pages)
    v_cache = cache.value_cache[place].unflatten(0, pages)[..., :dim]
    return Layer(
        k_cache,
        v_cache,
        window,
        cache.sentinel_index,
        batch["read_index"][group],
        writes,
        k_starts,
        most_keys,
        batch["max_seqlen_q"],
        lambda k, v: tw.write_kv_cache(k, v, k_cache, v_cache, writes),
    )


def paged_attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Any = None,
    cu_seq_lens_k: Any = None,
    paged_layer: Layer | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes the batch's new tokens as [1,heads,T,D], stores them, and returns [1,T,H,Dv]."""
    if "read_index" not in extras:
        raise ValueError(
            '"paged|tilewright" is only for generate_batch: use attn_implementation="tilewright"'
        )
    check_keywords(module, dropout, {**extras, "attention_mask": attention_mask}, batching=True)
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    logits: dict[str, Any] = {"scale": scaling, "softcap": softcap or None}
    options = {**logits, "causal": True, "sinks": s_aux}

    layer = paged_layer
    if "cache" in extras:
        layer = _layer_of_cache(
            extras["cache"], module.layer_idx, cu_seq_lens_k, v.shape[-1], extras
        )
    elif layer is None and isinstance(cu_seq_lens_k, Tensor):
        # The cache holds latents, from which the model has made every request's keys and values.
        return tw.varlen_attention(q, k, v, cu_seq_lens_q, cu_seq_lens_k, **options)[None], None
    elif layer is None or layer.new is None or key is not layer.new[0] or value is not layer.new[1]:
        raise UnsupportedError(
            f"{type(module).__name__} attends to other keys or values than it caches, so "
            "tilewright cannot run it in generate_batch: use generate"
        )
    return _attend(q, k, v, cu_seq_lens_q, layer, logits, options)[None], None


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor,
    layer: Layer,
    logits: dict[str, Any],
    options: dict[str, Any],
) -> Tensor:
    k_cache, v_cache, window, sentinel, reads, writes, k_starts, most_keys = layer[:8]
    slides = window > 1
    if slides:  # A ring's oldest key may lie anywhere in a page, so each slot is a page.
        k_cache, v_cache = (x.flatten(0, 1)[:, None] for x in (k_cache, v_cache))
        options = {**options, "window": (window - 1, 0)}
    page_size = k_cache.shape[1]

    if len(reads) == 0:  # No request has a past.
        out = tw.varlen_attention(q, k, v, q_starts, q_starts, **options)
        layer.store(k, v)
    elif slides and layer.most_queries > 1:
        # The window is a ring, in which a run of new tokens overwrites keys that it still needs.
        result = tw.varlen_attention(q, k, v, q_starts, q_starts, return_lse=True, **options)
        for part in _parts_of_the_past(q_starts, k_starts, reads, window - 1, most_keys, len(q)):
            past = tw.paged_attention(
                q, k_cache, v_cache, **part, causal=False, return_lse=True, **logits
            )
            result = tw.merge_attention(*result, *past)
        out = result[0]
        layer.store(k, v)
    else:
        layer.store(k, v)
        slots = _slots(reads, k_starts[:-1], most_keys, page_size)
        if slides:
            table = slots.where(slots != sentinel, _slots(writes, q_starts[:-1], 1))
        else:
            table = slots // page_size
        out = tw.paged_attention(q, k_cache, v_cache, q_starts, k_starts.diff(), table, **options)
    return cast(Tensor, out)


def _slots(index: Tensor, firsts: Tensor, count: int, step: int = 1) -> Tensor:
    """A row of `index[first : first + count : step]` for each first. The last entry repeats."""
    places = firsts[:, None] + torch.arange(0, count, step, device=index.device)
    return index[places.clamp_(max=len(index) - 1)]


def _parts_of_the_past(
    q_starts: Tensor, k_starts: Tensor, reads: Tensor, reach: int, most_keys: int, tokens: int
) -> list[dict[str, Any]]:
    """Arguments for attention to the cached keys, where a query sees `reach` keys before its own.

    No one window serves every request, as the queries would line up with the last cached key. But
    the cached keys that leave the window in this step do so one for each query, which is a triangle
    over a request's first `reach` queries. The other keys stay, and every query sees them all.
    """
    queries = q_starts.diff()
    cached = k_starts.diff() - queries
    near = queries.clamp(max=reach)
    leaving = (cached + near - reach).clamp_(min=0)
    # Each request's later queries make a request of their own, with no keys.
    ends = torch.stack((q_starts[:-1] + near, q_starts[1:]), dim=1)
    triangle = {
        "cu_seqlens_q": pad(ends.flatten(), (1, 0)),
        "kv_lens": pad(leaving[:, None], (0, 1)).flatten(),
        "block_table": _slots(reads, k_starts[:-1].repeat_interleave(2), min(reach, tokens)),
        "window": (0, -1),
    }
    rectangle = {
        "cu_seqlens_q": q_starts,
        "kv_lens": cached - leaving,
        "block_table": _slots(reads, k_starts[:-1] + leaving, min(reach, most_keys)),
    }
    return [triangle, rectangle]
