"""DeepSeek V3.2's attention in its absorbed form: all heads attend to the picked latents.

The projection that would expand each latent into every head's key and value is applied to the
queries and to the result instead.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils
from transformers.models.deepseek_v32 import modeling_deepseek_v32

import tilewright as tw
from tilewright.integrations._arguments import autocast
from tilewright.integrations.transformers._deepseek._call import (
    HAS_COUNTS,
    Call,
    cache_in,
    is_untouched,
    real_tokens_seen,
)
from tilewright.integrations.transformers._deepseek._lists import (
    MOST_IN_AN_INDEXER,
    WIDEST_KEY,
    WIDEST_VALUE,
    IndexQueries,
    as_slots,
    causal_pattern,
)
from tilewright.integrations.transformers._marks import marks_for

stock: Any = modeling_deepseek_v32
LAYER = stock.DeepseekV32Attention


def attend(layer: Any, call: Call) -> Tensor | None:
    """The layer's output, or None, with nothing changed, if its own code must make the call."""
    if not _fits(layer):
        return None
    x, cache, (batch, queries, _) = call.x, call.cache, call.x.shape
    if HAS_COUNTS:
        if call.mask.dim() != 2:
            return None
        if queries > 1 and (marks := marks_for(layer.config)) is not None:
            marks.for_layer(None, (batch, queries, queries))  # Counts know nothing of restarts.
    else:
        pattern = causal_pattern(call.mask, x)
        if pattern is None or pattern.window != (-1, -1) or not _takes_latents(layer, cache):
            return None

    low_rank = layer.q_a_layernorm(layer.q_a_proj(x))
    q, keys = _queries_and_latents(layer, call, low_rank)
    index, index_keys = _index_inputs(layer.indexer, call, low_rank)
    if HAS_COUNTS:
        seen = real_tokens_seen(call.mask, queries)
        slots = as_slots(_places_of(index.pick_in_rows(index_keys, seen), call.mask), keys)
    else:
        assert pattern is not None
        slots, seen = index.pick_under(pattern, index_keys)

    nope = layer.qk_nope_head_dim
    to_keys, to_values = _expansion(layer, x).split([nope, layer.v_head_dim], dim=1)
    absorbed = tw.gemm(q[..., :nope].transpose(0, 1), to_keys).transpose(0, 1)
    q, keys = autocast(torch.cat([absorbed, q[..., nope:]], dim=2), keys)
    latents = tw.sparse_attention(
        q,
        keys[:, :, None].to(q.dtype),
        slots,
        value_dim=layer.kv_lora_rank,
        lengths=seen.flatten().clamp(max=slots.shape[1]),
        scale=layer.scaling,
    )
    heads = tw.gemm(latents.transpose(0, 1), to_values.mT).transpose(0, 1)
    out: Tensor = layer.o_proj(heads.reshape(batch, queries, -1))
    return out


def hand_back(layer: Any, inputs: dict[str, Any]) -> None:
    """In 5.17 the layer's own code caches every head's keys and values, so ours are expanded."""
    cache = cache_in(inputs)
    if not HAS_COUNTS and _holds_latents(layer, held := _cache_layer(layer, cache)):
        held.keys, held.values = layer.expand_kv(held.keys, held.values)


def _fits(layer: Any) -> bool:
    indexer, expand = layer.indexer, layer.kv_b_proj
    return (
        is_untouched(indexer, stock.DeepseekV32Indexer)
        and _is_known_linear(type(expand))
        and is_untouched(expand, type(expand))
        and expand.bias is None
        and max(indexer.n_heads, indexer.head_dim) <= MOST_IN_AN_INDEXER
        and layer.kv_lora_rank <= min(WIDEST_VALUE, WIDEST_KEY - layer.qk_rope_head_dim)
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_known_linear(kind: type) -> bool:
    """Quantised ones are, such as transformers' FP8Linear."""
    return issubclass(kind, nn.Linear) and kind.__module__.startswith(("torch.", "transformers."))


def _expansion(layer: Any, x: Tensor) -> Tensor:
    """[H, nope + value dims, rank]. Whatever its weights' format, a linear map shows on a basis."""
    expand = layer.kv_b_proj
    if type(expand) is nn.Linear:
        weight = expand.weight
    else:
        weight = expand(torch.eye(layer.kv_lora_rank, dtype=x.dtype, device=x.device)).T
    return torch.unflatten(weight, 0, (layer.num_heads, -1))


def _cache_layer(layer: Any, cache: Any) -> Any:
    """This layer's part of the cache, if it is of a kind that stores what it is given."""
    layers, module = getattr(cache, "layers", ()), vars(cache_utils)
    held = layers[layer.layer_idx] if layer.layer_idx < len(layers) else None
    kinds = (module["DynamicIndexedLayer"], module["StaticIndexedLayer"])
    return held if type(held) in kinds else None


def _holds_latents(layer: Any, held: Any) -> bool:
    if held is None or not held.is_initialized:
        return False
    return bool(held.keys.dim() == 4 and held.keys.shape[1] < layer.num_heads)


def _takes_latents(layer: Any, cache: Any) -> bool:
    held = _cache_layer(layer, cache)
    is_empty = held is not None and not held.is_initialized and layer.num_heads > 1
    return cache is None or is_empty or _holds_latents(layer, held)


def _queries_and_latents(layer: Any, call: Call, low_rank: Tensor) -> tuple[Tensor, Tensor]:
    """q [B*S,H,nope+rope], and every key so far, [B,Sk,rank+rope]."""
    nope, rank = layer.qk_nope_head_dim, layer.kv_lora_rank
    q = layer.q_b_proj(low_rank).unflatten(2, (layer.num_heads, -1)).transpose(1, 2)
    new = layer.kv_a_proj_with_mqa(call.x)[:, None]
    q_rope, k_rope = stock.apply_rotary_pos_emb_interleave(
        q[..., nope:], new[..., rank:], *call.angles
    )
    keys = (layer.kv_a_layernorm(new[..., :rank]), k_rope)
    if call.cache is not None:
        keys = call.cache.update(*keys, layer.layer_idx)
    q = torch.cat([q[..., :nope], q_rope], dim=3).transpose(1, 2).flatten(0, 1)
    return q, torch.cat(keys, dim=3)[:, 0]


def _index_inputs(indexer: Any, call: Call, low_rank: Tensor) -> tuple[IndexQueries, Tensor]:
    """The indexer's queries, and all its keys so far, [B,Sk,D]."""
    x, cache, rope = call.x, call.cache, indexer.qk_rope_head_dim
    q = indexer.wq_b(low_rank).unflatten(2, (indexer.n_heads, -1))
    keys = indexer.k_norm(indexer.wk(x))[:, :, None]
    turned = stock.apply_rotary_pos_emb(
        q[..., :rope], keys[..., :rope], *call.angles, unsqueeze_dim=2
    )
    q = torch.cat([turned[0], q[..., rope:]], dim=3)
    keys = torch.cat([turned[1], keys[..., rope:]], dim=3)[:, :, 0]
    if HAS_COUNTS:
        keys = stock.prepare_indexer_keys(keys, call.mask)
        if cache is not None:
            keys = cache.update_compressed_states(keys, indexer.layer_idx, call.mask, x.shape[1])
    elif cache is not None:
        keys = cache.update_indexer(keys, indexer.layer_idx)
    # Their constant factors are positive, and so change no choice.
    weights = indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype))
    return IndexQueries(q, weights, indexer.index_topk), keys


def _places_of(ranks: Tensor, counts: Tensor) -> Tensor:
    """Where in their rows the real tokens of these ranks are. Unused room counts up to 0 first."""
    after = torch.searchsorted(counts, ranks.flatten(1).long(), right=True).view_as(ranks)
    return (after - 1 + counts[0, 0]).where(ranks >= 0, -1)
