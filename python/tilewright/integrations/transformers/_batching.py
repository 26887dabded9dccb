"""The attention function of continuous batching, which reads transformers' paged cache in place.

transformers keeps its block table for flash-attn. Other implementations get `read_index`, the slot
of every key of every request, and the table is recovered from that.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import tilewright as tw
from tilewright.integrations._arguments import refuse
from tilewright.integrations.transformers._attention import refuse_extras


def paged_attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes the batch's new tokens as [1,heads,T,D], stores them, and returns [1,T,H,Dv]."""
    cache = extras.get("cache")
    if cache is None:
        raise ValueError(
            '"paged|tilewright" is only for generate_batch: use attn_implementation="tilewright"'
        )
    refuse(**{name: extras.get(name) is not None for name in ("indices", "position_bias")})
    refuse_extras(dropout, extras)
    window = cache.sliding_windows[module.layer_idx]
    slides = window > 1
    logits: dict[str, Any] = {"scale": scaling, "softcap": extras.get("softcap") or None}
    band = (window - 1, 0) if slides else None
    options = {**logits, "causal": True, "window": band, "sinks": extras.get("s_aux")}

    q_starts, k_starts, most_keys = (
        extras[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_seqlen_k")
    )
    if isinstance(k_starts, dict):
        kind = "sliding_attention" if slides else "full_attention"
        k_starts, most_keys = k_starts[kind], most_keys[kind]
    group, layer = cache.layer_index_to_group_indices[module.layer_idx]
    reads, writes = extras["read_index"][group], extras["write_index"][group]
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    page_size = 1 if slides else cache.block_size
    k_cache = cache.key_cache[layer].unflatten(0, (-1, page_size))
    v_cache = cache.value_cache[layer].unflatten(0, (-1, page_size))[..., : v.shape[-1]]

    if len(reads) == 0:  # No request has a past.
        out = tw.varlen_attention(q, k, v, q_starts, q_starts, **options)
        tw.write_kv_cache(k, v, k_cache, v_cache, writes)
    elif slides and extras["max_seqlen_q"] > 1:
        # The window is a ring, in which a run of new tokens overwrites keys that it still needs.
        result = tw.varlen_attention(q, k, v, q_starts, q_starts, return_lse=True, **options)
        for part in _parts_of_the_past(q_starts, k_starts, reads, window - 1, most_keys, len(q)):
            past = tw.paged_attention(
                q, k_cache, v_cache, **part, causal=False, return_lse=True, **logits
            )
            result = tw.merge_attention(*result, *past)
        out = result[0]
        tw.write_kv_cache(k, v, k_cache, v_cache, writes)
    else:
        tw.write_kv_cache(k, v, k_cache, v_cache, writes)
        slots = _slots(reads, k_starts[:-1], most_keys, page_size)
        if slides:  # A marker stands for the slot of each request's one new token.
            table = slots.where(slots != cache.sentinel_index, _slots(writes, q_starts[:-1], 1))
        else:
            table = slots // page_size
        out = tw.paged_attention(q, k_cache, v_cache, q_starts, k_starts.diff(), table, **options)
    return out[None], None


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
