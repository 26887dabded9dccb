"""A step over a DynamicCache, or over no cache."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from tilewright.integrations.transformers._accelerate._access import Access, Batch, after_known
from tilewright.integrations.transformers._accelerate._layer import Heads
from tilewright.integrations.transformers._accelerate._plan import Plan
from tilewright.integrations.transformers._accelerate._rope import Rope
from tilewright.integrations.transformers._accelerate._stock import has_stock_update


def is_dynamic(cache: Any) -> bool:
    return type(cache) is DynamicCache and not cache.offloading and has_stock_update(cache)


def keys_held(layer: Any) -> int:
    """A sliding layer holds fewer keys than it has seen."""
    return int(layer.keys.shape[2]) if layer.is_initialized and layer.keys.dim() == 4 else 0


def holds_like(layer: Any, heads: Heads, hidden: Tensor) -> bool:
    """Whether a layer's keys and values are ones that this step could have made."""
    shape = (hidden.shape[0], heads.keys, layer.keys.shape[2], heads.dim)
    return all(
        type(x) is Tensor and (x.shape, x.dtype, x.device) == (shape, hidden.dtype, hidden.device)
        for x in (layer.keys, layer.values)
    )


def dynamic_layers(cache: Any, plan: Plan, hidden: Tensor) -> list[Any] | None:
    """The cache's layers, if all are plain, have seen the same tokens, and hold what is needed."""
    if not cache.layers and cache.layer_class_to_replicate is DynamicLayer:
        cache.layers.extend(DynamicLayer() for _ in plan.layers)
    layers: list[Any] = cache.layers
    if len(layers) != len(plan.layers):
        return None
    for layer, ours, window in zip(layers, plan.layers, plan.windows, strict=True):
        sliding = type(layer) is DynamicSlidingWindowLayer and layer.sliding_window == window != 1
        if not (sliding or type(layer) is DynamicLayer) or not has_stock_update(layer):
            return None
        held, seen = keys_held(layer), layer.get_seq_length()
        if seen != layers[0].get_seq_length() or held > seen:
            return None
        if held and not holds_like(layer, ours.heads, hidden):
            return None
    return layers


def publish(layer: Any, keys: Tensor, values: Tensor, end: int, added: int) -> None:
    """Leaves a layer as its `update` would, given rows of which the first `end` are filled."""
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    start = 0
    if layer.is_sliding:
        layer.cumulative_length += added
        start = 0 if layer.record_past else max(end - layer.sliding_window + 1, 0)
    layer.keys, layer.values = keys[:, :, start:end], values[:, :, start:end]


class DynamicStep:
    """Each layer gets new tensors with room for the step's keys, as `torch.cat` would give it."""

    def __init__(
        self, layers: list[Any] | None, plan: Plan, batch: Batch, padding: Tensor | None
    ) -> None:
        self.layers, self.windows, self.batch, self.padding = layers, plan.windows, batch, padding
        self.past: int = layers[0].get_seq_length() if layers else 0
        self._accesses: dict[tuple[int, int | None], Access] = {}

    def attend(self, number: int, rope: Rope, heads: Heads, *qkv: Tensor) -> Tensor:
        batch, window = self.batch, self.windows[number]
        layer: Any = self.layers and self.layers[number]
        held = keys_held(layer) if layer else 0
        if (held, window) not in self._accesses:
            padding = None if self.padding is None else self.padding[:, self.past - held :]
            self._accesses[held, window] = after_known(batch, held, window, padding)

        shape = (batch.size, heads.keys, held + batch.queries, heads.dim)
        keys, values = qkv[0].new_empty(shape), qkv[0].new_empty(shape)
        if held:
            keys[:, :, :held], values[:, :, :held] = layer.keys, layer.values
        out = self._accesses[held, window](keys, values, rope, heads, *qkv)
        if layer:
            publish(layer, keys, values, shape[2], batch.queries)
        return out
