"""The mask that models hand to their attention layers.

Most models only pass it along, and then it is never built. Some read or extend it first, as GLM's
sparse attention does. To those it is the float mask of the `eager` implementation.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils as stock
from transformers.utils.import_utils import is_tracing

from tilewright.integrations._arguments import UnsupportedError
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
    """How to build a mask, and whatever has been built of it so far.

    `firsts` [B,positions] parts a packed batch: it gives the position at which each key's text
    begins. `chunk` is the size of the mask's chunks, if it has any. `unmasked` says that the model
    had no `attention_mask`, and that `firsts` could not be taken from its `position_ids`.
    """

    def __init__(
        self,
        rule: dict[str, Any],
        dtype: torch.dtype,
        chunk: int | None,
        firsts: Tensor | None,
        unmasked: bool = False,
    ) -> None:
        self.rule, self.dtype, self.chunk, self.firsts = rule, dtype, chunk, firsts
        self.sizes = (rule["batch_size"], rule["q_length"], rule["kv_length"])
        self.pattern: Pattern | None = None
        self.unmasked = unmasked
        self.parted: Recipe | None = None  # With the texts that the first layer was told of.
        self._boolean: Tensor | None = None
        self._additive: Tensor | None = None

    def _function(self) -> Any:
        function = self.rule["mask_function"]
        firsts, padding = self.firsts, self.rule["attention_mask"]
        if firsts is None:
            return function
        if self.chunk:  # Each text's chunks count from its own first token.
            if padding is not None:
                firsts = firsts.maximum((padding.cumsum(1) == 0).sum(1, keepdim=True))
            at = torch.arange(firsts.shape[1], device=firsts.device)
            function, firsts = stock.causal_mask_function, at - (at - firsts) % self.chunk
        return stock.and_masks(function, stock.packed_sequence_mask_function(firsts))

    def find_pattern(self) -> None:
        rule = dict(self.rule)
        del rule["mask_function"]
        if not rule.pop("use_vmap"):  # It is set when a model has added terms of its own.
            self.pattern = recognise(self._function(), rule.pop("attention_mask"), **rule)

    def pattern_for(self, sizes: tuple[int, int, int], biased: bool) -> Pattern:
        """For a layer of (B, Sq, Sk). Spans leave no way to add the layer's own bias."""
        pattern = self.pattern
        if pattern is None or sizes != self.sizes or (biased and pattern.spans is not None):
            return Pattern(sizes[2], mask=self.built())
        return pattern

    def built(self) -> Tensor:
        if self._additive is not None:
            return self._additive
        if self._boolean is None:
            rule = {**self.rule, "mask_function": self._function()}
            self._boolean = stock.sdpa_mask(**rule, allow_is_causal_skip=False)
        assert self._boolean is not None
        return self._boolean

    def for_model(self) -> Tensor:
        if self._additive is None:
            self._additive = additive(self.built(), self.dtype)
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
        if func is Tensor.contiguous or (func is Tensor.__getitem__ and _takes_all(*args)):
            return args[0]
        if func in (Tensor.logical_not, torch.logical_not):
            raise UnsupportedError(
                "this model takes its mask for a boolean one, which inverts the float mask of "
                'tilewright and of "eager": use attn_implementation="sdpa"'
            )
        if func not in _READS_NO_VALUES:
            args, kwargs = tree_map_only(cls, lambda mask: mask.recipe.for_model(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _takes_all(tensor: Tensor, index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return (
        all(
            isinstance(part, slice) and len(range(size)[part]) == size
            for part, size in zip(parts, tensor.shape, strict=False)
        )
        and len(parts) <= tensor.dim()
    )


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)


def combine(first: Tensor | None, second: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == second.dtype == torch.bool:
        return first & second
    return additive(first, dtype) + additive(second, dtype)


def visible(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2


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
    config: Any = None,
    **_: Any,
) -> Tensor | None:
    """A mask function for transformers' AttentionMaskInterface.

    An `attention_mask` of integers holds 0 at padding, and elsewhere 1 more than the position at
    which the token's text begins.
    """
    padding = stock.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    traced = is_tracing(padding)
    firsts = None
    if padding is not None and padding.dtype != torch.bool:
        if not traced and (padding == 1).all():
            padding = None
        else:
            padding, firsts = padding != 0, (padding - 1).clamp(min=0)
    # Models count on getting no mask wherever `eager` gives none.
    unlimited = allow_is_bidirectional_skip and (local_size is None or kv_length < local_size)
    if unlimited and firsts is None and (padding is None or (not traced and padding.all())):
        return None

    # A static cache decodes in a compiled graph, whose input is best a plain row for each request.
    at_once = traced or (q_length == 1 and not allow_is_causal_skip)
    rule = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        # A static cache's length is a tensor, which the first layer advances in place.
        "q_offset": q_offset if at_once else int(q_offset),
        "kv_offset": kv_offset,
        "device": device,
        "mask_function": mask_function,
        "attention_mask": padding,
        "use_vmap": use_vmap,
    }
    chunk = local_size if q_length > 1 and not use_vmap and _is_chunk(config, local_size) else None
    # An encoder's layers may get no mask at all, so its positions could part only some of them.
    unmasked = attention_mask is None and q_length > 1 and not allow_is_bidirectional_skip
    recipe = Recipe(rule, dtype, chunk, firsts, unmasked)
    mask: Any
    if at_once:
        mask = recipe.for_model()
        if q_length == 1:  # Sparse attention can list the keys of a row that has no biases.
            mask.only_hides = True
        if chunk or unmasked:  # A layer may yet learn that the batch is packed.
            mask.recipe = Recipe({**rule, "q_offset": q_offset + 0}, dtype, chunk, firsts, unmasked)
    else:
        recipe.find_pattern()
        # Anything that contrives to read the memory itself finds NaN, and not a plausible mask.
        memory = torch.full((), torch.nan, dtype=dtype, device=device)
        mask = Tensor._make_subclass(LazyMask, memory.expand(batch_size, 1, q_length, kv_length))
        mask.recipe = recipe
    return cast(Tensor, mask)


def _is_chunk(config: Any, local_size: int | None) -> bool:
    """Whether `local_size` is a chunk's, as it may also be a sliding window's."""
    kinds = getattr(config, "layer_types", None) or ()
    return "chunked_attention" in kinds and local_size == config.attention_chunk_size
