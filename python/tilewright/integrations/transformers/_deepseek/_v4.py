"""DeepSeek V4's layers that compress: a window and compressed entries, in one softmax.

A layer with only a window never reads its mask, and so already runs on dense attention's band.
"""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v4 import modeling_deepseek_v4

import tilewright as tw
from tilewright.integrations._arguments import UnsupportedError, autocast
from tilewright.integrations.transformers._deepseek._call import (
    HAS_COUNTS,
    Call,
    is_untouched,
    real_tokens_seen,
)
from tilewright.integrations.transformers._deepseek._lists import (
    MOST_IN_AN_INDEXER,
    WIDEST_VALUE,
    IndexQueries,
    as_slots,
    causal_pattern,
    window_of,
)

stock: Any = modeling_deepseek_v4
LAYER = stock.DeepseekV4Attention
_COMPRESSORS = (
    (stock.DeepseekV4Compressor,)
    if HAS_COUNTS
    else (stock.DeepseekV4CSACompressor, stock.DeepseekV4HCACompressor)
)


def attend(layer: Any, call: Call) -> Tensor | None:
    """The layer's output, or None, with nothing changed, if its own code must make the call."""
    if not _fits(layer) or (HAS_COUNTS and call.mask["compression"].dim() != 2):
        return None
    x, mask = call.x, call.mask["sliding_attention"] if HAS_COUNTS else call.mask
    pattern = causal_pattern(mask, x)
    if pattern is None:
        return None

    cos, sin = call.angles[layer.rope_layer_type]
    low_rank = layer.q_a_norm(layer.q_a_proj(x))
    q = _turn(
        layer.q_b_norm(layer.q_b_proj(low_rank).unflatten(2, (layer.num_heads, -1))), cos, sin
    )
    recent = _turn(layer.kv_norm(layer.kv_proj(x))[:, :, None], cos, sin).transpose(1, 2)
    if call.cache is not None:
        recent = call.cache.update(recent, recent, layer.layer_idx)[0]
    if recent.shape[2] != mask.shape[3]:
        raise UnsupportedError(
            f"the mask covers {mask.shape[3]} keys, but a layer's cache holds {recent.shape[2]}"
        )

    entries = _compress(layer, layer.compressor, "compressor", call)
    seen = _entries_seen(layer.compressor, call, entries.shape[1])
    picks = None
    if (indexer := getattr(layer.compressor, "indexer", None)) is not None:
        keys = _compress(layer, indexer, "indexer", call)
        picks = _index_queries(indexer, call, low_rank).pick_in_rows(keys, seen)
    tensors = (*autocast(q, recent[:, 0], entries), window_of(pattern, x), seen)
    if picks is None and x.shape[1] > 1:  # One row's queries can share a single list of entries.
        rows = zip(*(tensor.split(1) for tensor in tensors), strict=True)
        out = torch.cat([_attend(layer, None, *row) for row in rows])
    else:
        out = _attend(layer, picks, *tensors)

    groups = _turn(out, cos, -sin).reshape(*x.shape[:2], layer.config.o_groups, -1)
    result: Tensor = layer.o_b_proj(layer.o_a_proj(groups).flatten(2))
    return result


def hand_back(layer: Any, inputs: dict[str, Any]) -> None:
    """The cache is always as the layer's own code keeps it."""


def _fits(layer: Any) -> bool:
    if layer.compressor is None or not is_untouched(layer.compressor, *_COMPRESSORS):
        return False
    indexer = getattr(layer.compressor, "indexer", None)
    return layer.head_dim <= WIDEST_VALUE and (
        indexer is None
        or (
            is_untouched(indexer, stock.DeepseekV4Indexer)
            and is_untouched(indexer.scorer, stock.DeepseekV4IndexerScorer)
            and max(indexer.num_heads, indexer.head_dim) <= MOST_IN_AN_INDEXER
        )
    )


def _attend(
    layer: Any,
    picks: Tensor | None,
    q: Tensor,
    recent: Tensor,
    entries: Tensor,
    window: Tensor,
    seen: Tensor,
) -> Tensor:
    """With no picks, a query attends to every entry that it sees."""
    if picks is None:
        picks = torch.arange(entries.shape[1], device=q.device).expand(*q.shape[:2], -1)
    out: Tensor = tw.sparse_attention(
        q.flatten(0, 1),
        recent[:, :, None].to(q.dtype),
        as_slots(window, recent),
        extra_cache=entries[:, :, None].to(q.dtype),
        extra_indices=as_slots(picks, entries),
        extra_lengths=seen.flatten().clamp(max=picks.shape[2]),
        scale=layer.scaling,
        sinks=layer.sinks,
    )
    return out.view(q.shape)


def _turn(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE for [B,S,heads,D]."""
    turned: Tensor = stock.apply_rotary_pos_emb(heads, cos, sin, unsqueeze_dim=2)
    return turned


def _angles(part: Any, like: Tensor, positions: Tensor) -> Any:
    return part.rotary_emb(like, position_ids=positions, layer_type="compress")


def _index_queries(indexer: Any, call: Call, low_rank: Tensor) -> IndexQueries:
    """The weights' constant factors are positive, and so change no choice."""
    q = indexer.q_b_proj(low_rank).unflatten(2, (indexer.num_heads, -1))
    q = _turn(q, *_angles(indexer, call.x, call.positions))
    return IndexQueries(q, indexer.scorer.weights_proj(call.x), indexer.index_topk)


def _entries_seen(compressor: Any, call: Call, entries: int) -> Tensor:
    """[B,S]: a query sees the entries of the groups of tokens that end at it or before."""
    batch, queries, _ = call.x.shape
    if HAS_COUNTS:
        tokens = real_tokens_seen(call.mask["compression"], queries)
    elif queries == 1 and not hasattr(compressor, "indexer"):  # Even those of its padding.
        return torch.full((batch, 1), entries, device=call.x.device)
    else:
        tokens = (call.positions + 1).expand(batch, -1)
    seen: Tensor = tokens // compressor.compress_rate
    return seen.clamp(0, entries)


def _compress(layer: Any, part: Any, name: str, call: Call) -> Tensor:
    """All the entries so far, [B,entries,D], of a compressor or an indexer."""
    compress = _compress_by_counts if HAS_COUNTS else _compress_in_order
    return compress(part, name, part.kv_proj(call.x), part.gate_proj(call.x), call, layer.layer_idx)


def _as_entries(part: Any, pooled: Tensor, positions: Tensor) -> Tensor:
    normed = part.kv_norm(pooled)
    return _turn(normed[:, :, None], *_angles(part, normed, positions))[:, :, 0]


def _compress_by_counts(
    part: Any, name: str, values: Tensor, gates: Tensor, call: Call, index: int
) -> Tensor:
    cache, counts = call.cache, call.mask["compression"]
    pooled, positions, tail, groups = stock.compress_kv(
        *(values, gates, part.position_bias, counts),
        tail=None if cache is None else cache.get_compression_tail(index, name=name),
        overlap_groups=values.shape[2] // part.head_dim - 1,
    )
    entries = _as_entries(part, pooled, positions)
    if cache is not None:
        sizes = (index, counts, values.shape[1], part.compress_rate)
        entries = cache.update_compressed_states(entries, *sizes, name, tail, groups)
    return entries


def _compress_in_order(
    part: Any, name: str, values: Tensor, gates: Tensor, call: Call, index: int
) -> Tensor:
    state = None if call.cache is None else call.cache.layers[index]
    rate, dim, start = part.compress_rate, part.head_dim, 0
    if state is not None:
        values, gates, start = state.store_compression_weights(name, values, gates)
    entries = values.new_zeros(len(values), 0, dim)
    if count := values.shape[1] // rate:
        values, gates = (x[:, : count * rate].unflatten(1, (count, rate)) for x in (values, gates))
        gates = gates + part.position_bias
        if values.shape[3] > dim:
            last = (
                (None, None)
                if state is None
                else state.update_overlap_state(name, values, gates, dim)
            )
            values, gates = _overlap(values, last[0], 0), _overlap(gates, last[1], -math.inf)
        pooled = (values * gates.softmax(dim=2, dtype=torch.float32).to(values.dtype)).sum(dim=2)
        positions = start + rate * torch.arange(count, device=values.device)
        entries = _as_entries(part, pooled, positions.expand(len(values), -1))
    if state is not None:
        entries = state.update_compressor_states(name, entries)
    return entries


def _overlap(groups: Tensor, last: Tensor | None, absent: float) -> Tensor:
    """Each group [rate, 2D] gives its first D channels to the next, and keeps the others."""
    given, kept = groups.chunk(2, dim=3)
    first = torch.full_like(given[:, :1], absent) if last is None else last[:, None].to(given.dtype)
    return torch.cat([torch.cat([first, given[:, :-1]], dim=1), kept], dim=2)
