"""The mask that models hand to their attention layers.

Most models only pass it along, and then it is never built. Some read or extend it first, as
DeepSeek V3.2 and V4 do. To those it is the float mask of the `eager` implementation.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils as stock
from transformers.utils.import_utils import is_tracing

from tilewright.integrations.transformers._pattern import Pattern, recognise

# What models, and torch.compile, ask about a tensor without reading it.
_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "is_leaf"),
    *("is_cuda", "is_sparse", "is_quantized", "is_mkldnn", "is_nested"),
)
_METHODS = (
    *("dim", "size", "stride", "storage_offset", "untyped_storage"),
    *("is_floating_point", "is_neg", "is_conj", "_is_view"),
)
_READS_NO_VALUES = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
)


class Recipe:
    """How to build a mask, and whatever has been built of it so far."""

    def __init__(self, arguments: dict[str, Any], dtype: torch.dtype) -> None:
        self.arguments, self.dtype = arguments, dtype
        self.sizes = (arguments["batch_size"], arguments["q_length"], arguments["kv_length"])
        self.pattern: Pattern | None = None
        self._boolean: Tensor | None = None
        self._additive: Tensor | None = None

    def pattern_for(self, sizes: tuple[int, int, int], biased: bool) -> Pattern:
        """For a layer of (B, Sq, Sk). Spans leave no way to add the layer's own bias."""
        pattern = self.pattern
        if pattern is None or sizes != self.sizes or (biased and pattern.spans is not None):
            return Pattern(sizes[2], mask=self._built())
        return pattern

    def _built(self) -> Tensor:
        if self._additive is not None:
            return self._additive
        if self._boolean is None:
            self._boolean = stock.sdpa_mask(**self.arguments)
        assert self._boolean is not None
        return self._boolean

    def for_model(self) -> Tensor:
        if self._additive is None:
            self._additive = additive(self._built(), self.dtype)
            # The model may now write to it.
            self.pattern = self._boolean = None
        return self._additive


class LazyMask(Tensor):
    """A [B,1,Sq,Sk] tensor that is built when something first asks for its values."""

    recipe: Recipe

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _READS_NO_VALUES:
            args, kwargs = tree_map_only(cls, lambda mask: mask.recipe.for_model(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = stock.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **_: Any,
) -> Tensor | None:
    """A mask function for transformers' AttentionMaskInterface."""
    padding = stock.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    traced = is_tracing(padding)
    # Models count on getting no mask wherever `eager` gives none.
    unlimited = allow_is_bidirectional_skip and (local_size is None or kv_length < local_size)
    if unlimited and (padding is None or (not traced and padding.all())):
        return None

    # A static cache decodes in a compiled graph, whose input is best a plain row for each request.
    at_once = traced or (q_length == 1 and not allow_is_causal_skip)
    sizes: dict[str, Any] = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        # A static cache's length is a tensor, which the first layer advances in place.
        "q_offset": q_offset if at_once else int(q_offset),
        "kv_offset": kv_offset,
        "device": device,
    }
    rule = {"mask_function": mask_function, "attention_mask": padding, "use_vmap": use_vmap}
    recipe = Recipe({**sizes, **rule, "allow_is_causal_skip": False}, dtype)
    if at_once:
        return recipe.for_model()
    if not use_vmap:  # It is set when a model has added terms of its own.
        recipe.pattern = recognise(mask_function, padding, **sizes)

    # Anything that contrives to read the memory itself finds NaN, and not a plausible mask.
    memory = torch.full((), torch.nan, dtype=dtype, device=device)
    mask = Tensor._make_subclass(LazyMask, memory.expand(batch_size, 1, q_length, kv_length))
    mask.recipe = recipe
    return mask
