"""The attention function of continuous batching, which reads transformers' paged cache in place.

transformers keeps its block table for flash-attn. Other implementations get `read_index`, the slot
of every key of every request, and the table is recovered from that.
"""

from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.integrations._arguments import refuse
from tilewright.integrations.transformers._attention import layer_options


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
    options = layer_options(dropout, scaling, extras)
    window = cache.sliding_windows[module.layer_idx]
    slides = window > 1
    options.update(causal=True, window=(window - 1, 0) if slides else None)

    q_starts, k_starts, most_keys = (
        extras[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_seqlen_k")
    )
    if isinstance(k_starts, dict):
        kind = "sliding_attention" if slides else "full_attention"
        k_starts, most_keys = k_starts[kind], most_keys[kind]
    group, layer = cache.layer_index_to_group_indices[module.layer_idx]
    reads, writes = extras["read_index"][group], extras["write_index"][group]
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))

    if slides and len(reads) and extras["max_seqlen_q"] > 1:
        # The window is a ring, in which a run of new tokens overwrites keys that it still needs.
        k, v = cache.update(
            key, value, module.layer_idx, extras["read_index"], extras["write_index"]
        )
        return tw.varlen_attention(q, k, v, q_starts, k_starts, **options)[None], None

    page_size = 1 if slides else cache.block_size
    k_cache = cache.key_cache[layer].unflatten(0, (-1, page_size))
    v_cache = cache.value_cache[layer].unflatten(0, (-1, page_size))[..., : v.shape[-1]]
    tw.write_kv_cache(k, v, k_cache, v_cache, writes)
    if len(reads) == 0:  # No request has a past.
        return tw.varlen_attention(q, k, v, q_starts, k_starts, **options)[None], None

    firsts = k_starts[:-1, None] + torch.arange(0, most_keys, page_size, device=q.device)
    slots = reads[firsts.clamp(max=len(reads) - 1)]
    if slides:  # A marker stands for the slot of each request's one new token.
        new_slots = writes[q_starts[:-1, None].clamp(max=len(writes) - 1)]
        slots = slots.where(slots != cache.sentinel_index, new_slots)
    data = (q, k_cache, v_cache, q_starts, k_starts.diff(), slots // page_size)
    return tw.paged_attention(*data, **options)[None], None
