"""A decoder whose every layer we know, as it stands at one call."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tilewright.integrations.transformers._accelerate._families import Family
from tilewright.integrations.transformers._accelerate._layer import (
    Layer,
    Norm,
    read_layer,
    read_norm,
)
from tilewright.integrations.transformers._accelerate._overrides import is_overridden
from tilewright.integrations.transformers._accelerate._rope import (
    Frequencies,
    Rope,
    read_frequencies,
)
from tilewright.integrations.transformers._accelerate._stock import (
    class_name,
    has_hooks,
    is_stock_code,
    stock_name,
)

# Takes a layer's number, its rope, its heads, and q, k and v.
AttendInLayer = Callable[..., Tensor]
_LAYER_TYPES = {"full_attention", "sliding_attention"}
# Of a family's file, which users patch.
_FUNCTIONS = (
    *("apply_rotary_pos_emb", "rotate_half", "eager_attention_forward", "repeat_kv"),
    *("create_causal_mask", "create_sliding_window_causal_mask"),
)


class Plan(NamedTuple):
    layers: list[Layer]
    modules: list[Any]
    hooked: bool
    windows: list[int | None]
    rope_types: list[str | None]  # Each layer's key in `frequencies`.
    frequencies: dict[str | None, Frequencies | None]
    norm: Norm | None  # The final one.

    def run(
        self, hidden: Tensor, ropes: Mapping[Any, Rope], attend: AttendInLayer, hooks: bool
    ) -> Tensor:
        """Takes and gives [B,S,hidden]. With `hooks`, each layer is called through its module."""
        shape = hidden.shape
        h = hidden if hooks else hidden.flatten(0, 1)
        for number, (layer, kind) in enumerate(zip(self.layers, self.rope_types, strict=True)):
            run = partial(layer.run, attend=partial(attend, number, ropes[kind]))
            h = self.modules[number](h, tilewright_run=run) if hooks else run(h)
        return h if hooks else h.view(shape)


def has_stock_functions(decoder: Any, family: Family) -> bool:
    """Whether rope, the masks, attention and the experts are those that transformers gives it."""
    config, rotary = decoder.config, decoder._modules.get("rotary_emb")
    if stock_name(rotary) != family.stem + "RotaryEmbedding":
        return False
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if any(2 * len(inverse) != dim for inverse in rotary.buffers()):
        return False
    attention = config._attn_implementation or "eager"
    for layer in decoder.layers:  # A layer's attention goes by a config that it may not share.
        own = getattr(layer._modules.get("self_attn"), "config", config)
        if own is not config and getattr(own, "_attn_implementation", attention) != attention:
            return False
    functions = [
        *map(vars(sys.modules[family.file]).get, _FUNCTIONS),
        ALL_ATTENTION_FUNCTIONS.get(attention),
        ALL_EXPERTS_FUNCTIONS.get(config._experts_implementation) if family.experts else None,
    ]
    mask = ALL_MASK_ATTENTION_FUNCTIONS.get(attention)
    return is_stock_code(mask) and all(map(is_stock_code, filter(None, functions)))


def is_stock_layer(module: Any, family: Family) -> bool:
    """Apart from its hooks and its parts."""
    return class_name(module) == family.layer and is_stock_code(type(module).forward)


def read_plan(decoder: Any, family: Family, hidden: Tensor) -> Plan | None:
    """None if a layer, or a hook on one, needs the arguments that the decoder would give it."""
    config, modules = decoder.config, list(decoder.layers)
    windows = family.windows(config)
    if not len(modules) == len(windows) == config.num_hidden_layers > 0:
        return None
    if family.sliding == "by_type" and not _LAYER_TYPES.issuperset(config.layer_types):
        return None
    if any(x is not None and x < 1 for x in windows):
        return None
    layers = []
    for number, module in enumerate(modules):
        if not (is_overridden(module) and is_stock_layer(module, family)):
            return None
        if module._forward_pre_hooks or module._forward_hooks_with_kwargs:
            return None
        layer = read_layer(module, family)
        if layer is None or layer.slot != number or not layer.takes(hidden):
            return None
        layers.append(layer)

    kinds = list(config.layer_types) if family.rope_by_type else [None] * len(layers)
    frequencies = {kind: read_frequencies(decoder.rotary_emb, kind) for kind in set(kinds)}
    dims = {layer.heads.dim for layer in layers}
    for each in filter(None, frequencies.values()):
        if each.inverse.device != hidden.device or dims != {2 * len(each.inverse)}:
            return None
    norm = read_norm(decoder.norm, family)
    if norm and family.norms_promote and norm.weight.dtype != hidden.dtype:
        norm = None
    return Plan(layers, modules, any(map(has_hooks, modules)), windows, kinds, frequencies, norm)
