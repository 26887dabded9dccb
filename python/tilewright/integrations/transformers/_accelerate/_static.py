"""A step over a StaticCache. It never waits for the device, and a CUDA graph of it can be replayed.

A layer's [B,Hkv,rows,D] is a paged cache with a page for each request. A sliding layer is a ring:
its block table names that page again and again, so a new key lands on one that has left the window.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer

from tilewright.integrations.transformers._accelerate._access import (
    Access,
    Batch,
    after_counted,
    after_known,
    new_rows,
    rows_are_pages,
    visible_keys,
)
from tilewright.integrations.transformers._accelerate._dynamic import holds_like
from tilewright.integrations.transformers._accelerate._layer import Heads
from tilewright.integrations.transformers._accelerate._plan import Plan
from tilewright.integrations.transformers._accelerate._ring import RingLayer
from tilewright.integrations.transformers._accelerate._rope import Frequencies, Rope
from tilewright.integrations.transformers._accelerate._stock import has_stock_update, is_capturing

Constant = TypeVar("Constant")

# By a cache's first layer. Graphs read these, so they live as long as the cache.
_CONSTANTS: WeakKeyDictionary[Any, dict[Hashable, Any]] = WeakKeyDictionary()
# The longest text in a cache whose layers all slide. fp32 angles tell no later positions apart.
_LONGEST = 1 << 24


def static_layers(cache: Any, plan: Plan, hidden: Tensor) -> list[Any] | None:
    """The cache's layers, if all are plain and fit this step."""
    if type(cache) is not StaticCache or cache.offloading or not has_stock_update(cache):
        return None
    layers: list[Any] = cache.layers
    if len(layers) != len(plan.layers):
        return None
    for layer, ours, window in zip(layers, plan.layers, plan.windows, strict=True):
        sliding = type(layer) in (StaticSlidingWindowLayer, RingLayer) and window is not None
        if not (sliding or type(layer) is StaticLayer) or not has_stock_update(layer):
            return None
        if layer.is_initialized != layers[0].is_initialized:
            return None
        if layer.is_initialized and not (
            holds_like(layer, ours.heads, hidden)
            and layer.keys.shape[2] == layer.max_cache_len
            and layer.cumulative_length.device == hidden.device
        ):
            return None
    return layers


def capacity(layers: list[Any], plan: Plan) -> int:
    """The most tokens that the cache can have seen."""
    pairs = zip(layers, plan.windows, strict=True)
    return min(
        [x.max_cache_len for x, window in pairs if not _is_ring(x, window)], default=_LONGEST
    )


def require_room(limit: int, held: int, queries: int) -> None:
    if held + queries > limit:
        raise ValueError(
            f"the StaticCache has room for {limit} tokens and holds {held}, so it cannot take "
            f"{queries} more"
        )


def _is_ring(layer: Any, window: int | None) -> bool:
    return bool(layer.is_sliding and layer.max_cache_len >= window)


def _allocate(layer: Any, heads: Heads, hidden: Tensor) -> None:
    """In place of `lazy_initialization`, which waits for the device and has another layout."""
    batch, rows = hidden.shape[0], layer.max_cache_len
    layer.keys, layer.values = (new_rows(hidden, batch, heads, rows).zero_() for _ in "kv")
    layer.cumulative_length = hidden.new_zeros((), dtype=torch.int64)
    layer.dtype, layer.device, layer.batch_size = hidden.dtype, hidden.device, batch
    layer.num_heads, layer.k_head_dim, layer.v_head_dim = heads.keys, heads.dim, heads.dim
    for x in (layer.keys, layer.values, layer.cumulative_length):
        torch._dynamo.mark_static_address(x)
    layer.is_initialized = True


class _Unrolled(NamedTuple):
    """Several new tokens would overwrite keys that they need, so they use a copy of the ring."""

    old: Tensor  # The ring's rows, oldest first.
    access: Access
    newest: Tensor  # The copy's last filled rows,
    places: Tensor  # and where they belong in the ring.

    def __call__(
        self, keys: Tensor, values: Tensor, rope: Rope, heads: Heads, *qkv: Tensor
    ) -> Tensor:
        batch, held = len(keys), len(self.old)
        copies = [new_rows(keys, batch, heads, held + len(qkv[0]) // batch) for _ in "kv"]
        for ring, copy in zip((keys, values), copies, strict=True):
            copy[:, :, :held] = ring.index_select(2, self.old)
        out = self.access(copies[0], copies[1], rope, heads, *qkv)
        for ring, copy in zip((keys, values), copies, strict=True):
            ring.index_copy_(2, self.places, copy.index_select(2, self.newest))
        return out


class StaticStep:
    def __init__(
        self, layers: list[Any], plan: Plan, hidden: Tensor, padding: Tensor | None
    ) -> None:
        self.layers, self.padding = layers, padding
        size, queries, device = hidden.shape[0], hidden.shape[1], hidden.device
        self.capturing, self.empty = is_capturing(device), not layers[0].is_initialized
        self.limit = capacity(layers, plan)
        require_room(self.limit, 0, queries)
        self._adopt(plan, hidden)
        # The keys held. Once the step is `advancing`, this counts its own too.
        self.past: Tensor = layers[0].cumulative_length
        # A prefill makes the constants of the steps after it, which may be captured at once.
        self.decode = self._constant((size, device), lambda: Batch(size, 1, device))
        self.batch = self.decode if queries == 1 else Batch(size, queries, device)

        kinds = [self._kind(*each) for each in zip(layers, plan.windows, strict=True)]
        accesses = {kind: self._access(*kind) for kind in set(kinds)}
        self.accesses = [accesses[kind] for kind in kinds]

    def _adopt(self, plan: Plan, hidden: Tensor) -> None:
        # A graph may hold the addresses in a cache that we have met before.
        may_move = not self.capturing and self.layers[0] not in _CONSTANTS
        queries = hidden.shape[1]
        for layer, ours in zip(self.layers, plan.layers, strict=True):
            if self.empty:
                _allocate(layer, ours.heads, hidden)
            elif may_move and self.padding is not None and not rows_are_pages(layer.keys):
                for x in (layer.keys, layer.values):
                    x.set_(x.transpose(1, 2).contiguous().transpose(1, 2))
            if type(layer) is StaticSlidingWindowLayer and (
                self.capturing or not 1 < queries <= layer.max_cache_len - layer.get_seq_length()
            ):  # A prefill that fits leaves the layer as one that `torch.compile` can trace.
                RingLayer.convert(layer)

    def _constant(self, key: Hashable, make: Callable[[], Constant]) -> Constant:
        known = _CONSTANTS.setdefault(self.layers[0], {})
        if key in known:
            return cast(Constant, known[key])
        # What is made during a capture has no values until a replay.
        return make() if self.capturing else known.setdefault(key, make())

    def _kind(self, layer: Any, window: int | None) -> tuple[int, int | None, bool, bool]:
        by_key = self.padding is not None and all(map(rows_are_pages, (layer.keys, layer.values)))
        return layer.max_cache_len, window, _is_ring(layer, window), by_key

    def _access(
        self, rows: int, window: int | None, ring: bool, by_key: bool
    ) -> Access | _Unrolled:
        batch, padding = self.batch, self.padding
        if padding is not None and not ring:
            padding = padding[:, :rows]
        if self.empty and batch.queries <= rows:
            return after_known(batch, 0, window, padding)
        if padding is not None and batch.queries == 1 and by_key:
            return visible_keys(batch, self.past, window, padding, rows)
        if ring and (batch.queries > 1 or padding is not None):
            return self._unrolled(rows, window)
        if padding is not None:
            return after_counted(batch, self.past, window, padding)
        return batch.paged(self.past, window, -(-self.limit // rows) if ring else 1)

    def _unrolled(self, rows: int, window: int | None) -> _Unrolled:
        batch, past, padding = self.batch, self.past, self.padding
        copied = 0 if self.empty else rows
        access: Access
        held: int | Tensor
        if padding is None:
            held = past.clamp(max=copied)
            access = batch.paged(held + batch.queries, window)
        else:  # The mask also hides the rows that come before the first key.
            held, length = copied, padding.shape[1]
            keys = past - held + batch.range(held + batch.queries)
            seen = padding.index_select(1, keys.clamp(0, length - 1))
            access = after_known(
                batch, held, window, seen.logical_and((keys >= 0) & (keys < length))
            )
        new = batch.range(batch.queries)[-rows:]
        old = (past - held + batch.range(copied)) % rows
        return _Unrolled(old, access, held + new, (past + new) % rows)

    def tabulated(self, frequencies: Frequencies) -> Rope | None:
        """For one token a request, at the position that follows from the cache's length.

        Row n of the table is for the n-th token. A prefill gets None, but makes the table.
        """
        if self.limit == _LONGEST:
            return None
        inverse, scale = frequencies
        key = (id(inverse), 0 if inverse.is_inference() else inverse._version, scale)
        if self.capturing and key not in _CONSTANTS[self.layers[0]]:
            return None
        table, _ = self._constant(  # Holding `inverse` keeps its id from being reused.
            key, lambda: (frequencies.cos_sin(self.batch.range(self.limit + 1) - 1), inverse)
        )
        return Rope(self.past.expand(self.batch.size), table) if self.batch.queries == 1 else None

    @contextmanager
    def advancing(self) -> Iterator[None]:
        """Counts the step's tokens, with one kernel that comes before the chain of layers."""
        counters, queries = [layer.cumulative_length for layer in self.layers], self.batch.queries
        torch._foreach_add_(counters, queries)
        try:
            yield
        except Exception as error:
            if not self.capturing:
                torch._foreach_sub_(counters, queries)
                if isinstance(error, ValueError):
                    self._explain(int(self.past), error)
            raise
        for layer in self.layers:
            if type(layer) is StaticSlidingWindowLayer:
                layer.cumulative_length_int += queries

    def _explain(self, held: int, error: ValueError) -> None:
        """On the CPU, our calls raise where a GPU gives NaN, but in terms of their own indices."""
        end = held + self.batch.queries
        require_room(self.limit, held, self.batch.queries)
        if self.padding is not None and end > (columns := self.padding.shape[1]):
            raise ValueError(
                f"attention_mask has {columns} columns, but must cover all {end} tokens"
            ) from error

    def attend(self, number: int, rope: Rope, heads: Heads, *qkv: Tensor) -> Tensor:
        layer = self.layers[number]
        return self.accesses[number](layer.keys, layer.values, rope, heads, *qkv)
