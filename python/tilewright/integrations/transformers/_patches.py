"""Wraps four functions of transformers, where its interfaces do not reach.

Each wrapper leaves models under any other implementation as they were.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from transformers import PreTrainedModel, masking_utils
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
)

from tilewright.integrations.transformers._batching import layer_of_allocator
from tilewright.integrations.transformers._packing import mask_of_restarts

_NAMES = ("tilewright", "paged|tilewright")
# Where models update the paged cache themselves, attention has no "paged|" name.
_MODELS_UPDATE_THE_CACHE = hasattr(PagedAttentionCache, "_create_allocator")


@cache
def patch_transformers() -> None:
    _wrap(masking_utils, "_preprocess_mask_arguments", _part_texts_despite_a_cache)
    _wrap(PreTrainedModel, "set_attn_implementation", _reach_copied_configs)
    _wrap(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _stay_for_batching)
    if _MODELS_UPDATE_THE_CACHE:
        _wrap(PagedAttentionCache, "update", torch.compiler.disable(_leave_keys_in_place))


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    wrapped.__doc__ = stock.__doc__
    setattr(owner, name, wrapped)


def _part_texts_despite_a_cache(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """transformers looks for packed texts in `position_ids` only if there is no cache."""
    found = stock(*args, **kwargs)
    early_exit, padding, packed, queries, keys, q_offset, kv_offset = found
    if early_exit or padding is not None or queries == 1 or len(args) < 5:
        return found
    config, embeddings, _, past, position_ids = args[:5]
    if past is None or position_ids is None or config._attn_implementation not in _NAMES:
        return found
    if position_ids.shape[1:] != (queries,):
        return found
    positions = position_ids.to(embeddings.device).expand(len(embeddings), -1)
    texts = mask_of_restarts(positions, q_offset, kv_offset + keys)
    return early_exit, texts, packed, queries, keys, q_offset, kv_offset


def _reach_copied_configs(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> None:
    """T5 and its kin give each stack a copy of the config, which some releases do not switch."""
    before = model.config._attn_implementation
    stock(model, *args, **kwargs)
    after = model.config._attn_implementation
    if before in _NAMES or after in _NAMES:
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and type(part.config) is type(model.config):
                part.config._attn_implementation_internal = after


def _stay_for_batching(
    stock: Callable[..., Any], manager: Any, model: Any, *args: Any, **kwargs: Any
) -> None:
    """generate_batch would switch to flash-attn, or refuse a name that is not its own."""
    name = model.config._attn_implementation
    if name not in _NAMES:
        stock(manager, model, *args, **kwargs)
    elif name == "tilewright" and not _MODELS_UPDATE_THE_CACHE:
        model.set_attn_implementation("paged|tilewright")
        manager._original_attn_impl = name


def _leave_keys_in_place(
    stock: Callable[..., Any],
    cache: Any,
    key_states: torch.Tensor,
    value_states: torch.Tensor,
    layer_idx: int,
    kwargs: dict[str, Any],
) -> Any:
    """`update` would gather every request's keys. `kwargs` goes on to attention."""
    allocator = cache.layer_to_allocator[layer_idx]
    plain = type(allocator).__name__ in (
        "FullAttentionCacheAllocator",
        "SlidingAttentionCacheAllocator",
    )
    if not plain or cache.config._attn_implementation not in _NAMES:
        return stock(cache, key_states, value_states, layer_idx, kwargs)
    new = (key_states, value_states)
    kwargs["paged_layer"] = layer_of_allocator(allocator, layer_idx, new, kwargs)
    return new
