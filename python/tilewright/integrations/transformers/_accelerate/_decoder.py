"""A decoder's `forward`: finds the best way to run a call, and runs the whole step where it can."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast
from transformers.utils.output_capturing import capture_outputs

from tilewright.integrations.transformers._accelerate._access import Batch
from tilewright.integrations.transformers._accelerate._dynamic import (
    DynamicStep,
    dynamic_layers,
    is_dynamic,
)
from tilewright.integrations.transformers._accelerate._families import Family, family_of
from tilewright.integrations.transformers._accelerate._generate import generation_over
from tilewright.integrations.transformers._accelerate._layerwise import layer_by_layer
from tilewright.integrations.transformers._accelerate._overrides import is_overridden
from tilewright.integrations.transformers._accelerate._plan import (
    Plan,
    has_stock_functions,
    read_plan,
)
from tilewright.integrations.transformers._accelerate._rope import Rope, from_embeddings
from tilewright.integrations.transformers._accelerate._static import (
    StaticStep,
    capacity,
    require_room,
    static_layers,
)
from tilewright.integrations.transformers._accelerate._stock import (
    CACHE,
    has_hooks,
    is_capturing,
    is_plain_call,
    is_plain_input,
    is_stock_code,
    stock_name,
)

MULTIMODAL = "transformers.models.gemma3.modeling_gemma3.Gemma3Model"

_INPUTS = ("input_ids", "attention_mask", "position_ids", CACHE, "inputs_embeds", "use_cache")
# Keywords that neither a mask nor a layer reads.
_HARMLESS = {
    *_INPUTS,
    *("return_dict", "output_hidden_states", "output_attentions", "output_router_logits"),
    *("tie_last_hidden_states", "cache_position", "token_type_ids", "logits_to_keep"),
    *("labels", "shift_labels", "ignore_index", "num_items_in_batch"),
}
# Attention whose masks `_layerwise` takes, and attention that parts packed texts despite a cache.
_TENSOR_MASKS = ("eager", "sdpa", "tilewright")
_ALWAYS_PARTING = ("flash", "tilewright")


class _Unbuilt(dict[str, Tensor]):
    """A 2-D mask, or none, in the guise of masks that are already built."""

    def __init__(self, padding: Tensor | None) -> None:
        self.padding = padding


def multimodal_forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Gemma 3 builds its decoder's masks. Without images, they are the decoder's usual ones."""
    mask, decoder = kwargs.get("attention_mask"), model.language_model
    cache = kwargs.get(CACHE, kwargs.get("past_key_values"))
    if (
        is_plain_call()
        and len(args) <= 1
        and (mask is None or (type(mask) is Tensor and mask.dim() == 2))
        and kwargs.get("token_type_ids") is None
        and (cache is not None or kwargs.get("position_ids") is None)
        and is_stock_code(type(model).forward)
        and is_overridden(decoder)
        and not (has_hooks(decoder) or decoder.config.use_bidirectional_attention)
    ):
        kwargs["attention_mask"] = _Unbuilt(mask)
    return type(model).forward(model, *args, **kwargs)


def decoder_forward(decoder: Any, /, *args: Any, **kwargs: Any) -> Any:
    own = type(decoder).forward
    if torch.compiler.is_compiling():
        return own(decoder, *args, **kwargs)
    if isinstance(mask := kwargs.get("attention_mask"), _Unbuilt):
        kwargs["attention_mask"] = mask.padding
    family, given = family_of(decoder), _by_name(args, kwargs)
    if family is None or given is None or not _may_use_kernels(decoder, family, given):
        with layer_by_layer(None):
            return own(decoder, *args, **kwargs)

    if given.get("inputs_embeds") is None:
        given["inputs_embeds"] = decoder.embed_tokens(given.pop("input_ids"))
    if is_plain_input(hidden := given["inputs_embeds"]) and hidden.dim() == 3:
        call = _read_call(decoder, family, given)
        if call is not None and (run := _whole_step(call)) is not None:
            options = {name: value for name, value in given.items() if name not in _INPUTS}
            return _recorded(decoder, call, run, **options)
        family = family if decoder.config._attn_implementation in _TENSOR_MASKS else None
    else:
        family = None
    with layer_by_layer(family):
        return own(decoder, **given)


def _by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """None if the arguments are wrong, which the decoder's own code then says."""
    given = dict(zip(_INPUTS, args, strict=False), **kwargs)
    if len(given) != len(args) + len(kwargs):
        return None
    if CACHE not in given and "past_key_values" in given:
        given[CACHE] = given.pop("past_key_values")
    one_input = (given.get("input_ids") is None) != (given.get("inputs_embeds") is None)
    return given if one_input and isinstance(given.get(CACHE), Cache | None) else None


def _setting(decoder: Any, given: dict[str, Any], name: str, default: Any = False) -> Any:
    return given[name] if name in given else getattr(decoder.config, name, default)


def _may_use_kernels(decoder: Any, family: Family, given: dict[str, Any]) -> bool:
    if not (is_plain_call() and is_stock_code(type(decoder).forward)):
        return False
    if not has_stock_functions(decoder, family):
        return False
    if decoder.training and getattr(decoder, "gradient_checkpointing", False):
        return False
    if any(_setting(decoder, given, f"output_{x}") for x in ("attentions", "router_logits")):
        return False
    attention = decoder.config._attn_implementation or ""
    if "paged" in attention or _setting(decoder, given, "is_causal", True) is False:
        return False
    return not (torch.is_grad_enabled() and _may_need_gradients(decoder, given))


def _may_need_gradients(decoder: Any, given: dict[str, Any]) -> bool:
    """A hook or a foreign module can bring in a tensor that needs them."""
    tensors = [*decoder.parameters(), *decoder.buffers(), *given.values()]
    if isinstance(masks := given.get("attention_mask"), dict):
        tensors += masks.values()
    for layer in getattr(given.get(CACHE), "layers", ()):
        tensors += vars(layer).values()
    if any(isinstance(x, Tensor) and x.requires_grad for x in tensors):
        return True
    return any(
        has_hooks(module) or not (stock_name(module) or is_overridden(module))
        for layer in decoder.layers
        for module in layer.modules()
    )


@dataclass
class _Call:
    decoder: Any
    family: Family
    hidden: Tensor
    padding: Tensor | None
    positions: Tensor | None
    cache: Any
    use_cache: bool
    recorded: bool  # Hidden states are asked for.


def _read_call(decoder: Any, family: Family, given: dict[str, Any]) -> _Call | None:
    """None if the call needs masks other than causal or sliding ones over padding."""
    if any(value is not None and name not in _HARMLESS for name, value in given.items()):
        return None
    hidden, cache = given["inputs_embeds"], given.get(CACHE)
    padding, positions = given.get("attention_mask"), given.get("position_ids")
    if any(x is not None and (type(x) is not Tensor or x.dim() != 2) for x in (padding, positions)):
        return None
    batch, queries, _ = hidden.shape
    if padding is not None:
        if padding.shape[0] != batch or padding.shape[1] < queries:
            return None
        padding = padding.to(hidden.device)
    use_cache = given.get("use_cache")
    use_cache = decoder.config.use_cache if use_cache is None else use_cache
    if positions is not None:
        if positions.shape not in ((1, queries), (batch, queries)):
            return None
        if positions.device != hidden.device or positions.dtype == torch.float64:
            return None
        attention = decoder.config._attn_implementation or ""
        parts = (cache is None and not use_cache) or any(x in attention for x in _ALWAYS_PARTING)
        if parts and padding is None and queries > 1 and _may_be_packed(positions):
            return None
    if use_cache and cache is None:
        cache = DynamicCache(config=decoder.config)
    wanted = _setting(decoder, given, "output_hidden_states")
    recorded = wanted is not None and wanted is not False
    return _Call(decoder, family, hidden, padding, positions, cache, use_cache, recorded)


def _may_be_packed(positions: Tensor) -> bool:
    return is_capturing(positions.device) or bool((positions.diff() != 1).any())


def _whole_step(call: _Call) -> Callable[[], Tensor] | None:
    """What gives the last hidden state, if every layer and the cache are known."""
    hidden, cache, padding = call.hidden, call.cache, call.padding
    growing = cache is None or is_dynamic(cache)
    capturing = is_capturing(hidden.device)
    generation = None if capturing else generation_over(cache)
    # Over a static cache, only `generate` may wait for the device, as it does anyway.
    if padding is not None and (growing or generation):
        if padding.shape[1] != hidden.shape[1] + (0 if cache is None else cache.get_seq_length()):
            return None
        if not capturing and padding.all():
            padding = None

    def read() -> Plan | None:
        return read_plan(call.decoder, call.family, hidden)

    if generation:
        last = generation.step(read, hidden, None if call.recorded else call.positions, padding)
        if last is not None:
            return lambda: last

    plan = read()
    if plan is None:
        return None
    if not growing:
        fixed = static_layers(cache, plan, hidden)
        if fixed is None:
            return None
        if generation:  # A GPU would give NaN, and `generate` would pick tokens from it.
            require_room(capacity(fixed, plan), int(cache.get_seq_length()), hidden.shape[1])
        return lambda: _run(call, plan, StaticStep(fixed, plan, hidden, padding))
    layers = None if cache is None else dynamic_layers(cache, plan, hidden)
    if cache is not None and layers is None:
        return None
    batch = Batch(hidden.shape[0], hidden.shape[1], hidden.device)
    return lambda: _run(call, plan, DynamicStep(layers, plan, batch, padding))


def _run(call: _Call, plan: Plan, step: StaticStep | DynamicStep) -> Tensor:
    ropes = {kind: _rope(call, plan, step, kind) for kind in plan.frequencies}
    with step.advancing() if isinstance(step, StaticStep) else nullcontext():
        hidden = plan.run(call.hidden, ropes, step.attend, plan.hooked or call.recorded)
    last: Tensor = call.decoder.norm(hidden) if plan.norm is None else plan.norm(hidden)
    return last


def _rope(call: _Call, plan: Plan, step: StaticStep | DynamicStep, kind: str | None) -> Rope:
    """Given positions have no bound that the host knows, so no table could serve them all."""
    batch, positions, frequencies = step.batch, call.positions, plan.frequencies[kind]
    if positions is None:
        if frequencies and isinstance(step, StaticStep) and (rope := step.tabulated(frequencies)):
            return rope
        positions = (batch.tokens[: batch.queries] + step.past)[None]
    if frequencies is not None:
        return Rope(batch.tokens, frequencies.cos_sin(positions.expand(batch.size, -1)))
    inputs = (call.hidden, positions.long() if call.positions is None else positions)
    cos, sin = call.decoder.rotary_emb(*inputs, *([] if kind is None else [kind]))
    return Rope(batch.tokens, from_embeddings(cos, sin, batch.size, plan.layers[0].heads.dim))


@capture_outputs  # type: ignore[untyped-decorator]
def _recorded(decoder: Any, call: _Call, run: Callable[[], Tensor], **options: Any) -> Any:
    """The decorator adds the hidden states, and heeds `return_dict`."""
    output: Any = MoeModelOutputWithPast if call.family.experts else BaseModelOutputWithPast
    hide = call.family.hides_unused_cache and not call.use_cache
    return output(**{"last_hidden_state": run(), CACHE: None if hide else call.cache})
