"""Wraps six functions of transformers, where its interfaces do not reach.

Each wrapper leaves models under any other implementation as they were.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import PreTrainedModel, masking_utils, modeling_utils
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
)

from tilewright.integrations.transformers._batching import layer_of_allocator
from tilewright.integrations.transformers._deepseek import take_over_sparse_layers
from tilewright.integrations.transformers._marks import NAMES, marks_for, note_marks
from tilewright.integrations.transformers._mxfp4 import choose_quantizer
from tilewright.integrations.transformers._packing import mask_of_restarts

# Where models update the paged cache themselves, attention has no "paged|" name.
_MODELS_UPDATE_THE_CACHE = hasattr(PagedAttentionCache, "_create_allocator")


@cache
def patch_transformers() -> None:
    _wrap(masking_utils, "_preprocess_mask_arguments", _part_texts)
    _wrap(PreTrainedModel, "_check_and_adjust_attn_implementation", _watch_calls)
    _wrap(PreTrainedModel, "set_attn_implementation", _reach_copied_configs)
    _wrap(modeling_utils, "get_hf_quantizer", choose_quantizer)
    _wrap(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _stay_for_batching)
    if _MODELS_UPDATE_THE_CACHE:
        _wrap(PagedAttentionCache, "update", torch.compiler.disable(_leave_keys_in_place))


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    wrapped.__doc__ = stock.__doc__
    setattr(owner, name, wrapped)


def _part_texts(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """transformers looks for packed texts only with no cache, in positions that it is shown."""
    found = stock(*args, **kwargs)
    early_exit, padding, packed, queries, keys, q_offset, kv_offset = found
    if early_exit or queries == 1 or len(args) < 5 or args[0]._attn_implementation not in NAMES:
        return found
    config, embeddings, _, past, positions = args[:5]
    shown = padding is None and positions is not None and positions.shape[1:] == (queries,)
    crosses = len(args) > 6 and args[6] is not None  # The keys are an encoder's states.
    marks = None if crosses else marks_for(config)
    noted = None if marks is None else marks.for_mask(len(embeddings), queries)
    positions = positions if shown else noted
    if positions is None or (shown and past is None):
        return found
    positions = positions.to(embeddings.device).expand(len(embeddings), -1)
    texts = mask_of_restarts(positions, q_offset, kv_offset + keys)
    if padding is not None:  # The model has made one of its own.
        texts = texts * pad(padding, (0, kv_offset + keys - padding.shape[1]))
    return early_exit, texts, packed, queries, keys, q_offset, kv_offset


def _watch_calls(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Every model passes through here as it is built, and as its implementation is set."""
    name = stock(model, *args, **kwargs)
    if name in NAMES:
        note_marks(type(model))
        take_over_sparse_layers(model.config)
    return name


def _reach_copied_configs(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> None:
    """T5 and its kin give each stack a copy of the config, which some releases do not switch."""
    before = model.config._attn_implementation
    stock(model, *args, **kwargs)
    after = model.config._attn_implementation
    if before in NAMES or after in NAMES:
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and type(part.config) is type(model.config):
                part.config._attn_implementation_internal = after
            if isinstance(part, PreTrainedModel) and part.config._attn_implementation in NAMES:
                note_marks(type(part))


def _stay_for_batching(
    stock: Callable[..., Any], manager: Any, model: Any, *args: Any, **kwargs: Any
) -> None:
    """generate_batch would switch to flash-attn, or refuse a name that is not its own."""
    name = model.config._attn_implementation
    if name not in NAMES:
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
    if not plain or cache.config._attn_implementation not in NAMES:
        return stock(cache, key_states, value_states, layer_idx, kwargs)
    new = (key_states, value_states)
    kwargs["paged_layer"] = layer_of_allocator(allocator, layer_idx, new, kwargs)
    return new
