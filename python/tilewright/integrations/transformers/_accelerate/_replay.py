"""A run of decode steps, at fixed addresses so that a graph can replay them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.integrations.transformers._accelerate._access import (
    Batch,
    Paged,
    new_rows,
    visible_keys,
)
from tilewright.integrations.transformers._accelerate._dynamic import keys_held, publish
from tilewright.integrations.transformers._accelerate._layer import Heads
from tilewright.integrations.transformers._accelerate._plan import AttendInLayer, Plan
from tilewright.integrations.transformers._accelerate._rope import Rope
from tilewright.integrations.transformers._accelerate._static import StaticStep


def can_replay(plan: Plan) -> bool:
    return not plan.hooked and plan.norm is not None and None not in plan.frequencies.values()


def _fingerprint(value: Any) -> Any:
    """What a graph has built in: settings, and the addresses of tensors."""
    if isinstance(value, (tuple, list)):
        return [_fingerprint(each) for each in value]
    if isinstance(value, Tensor):
        return value.data_ptr()
    return _fingerprint(list(value.values())) if isinstance(value, dict) else value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (tuple, list, dict)):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for each in parts for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


class Run(ABC):
    def __init__(
        self,
        plan: Plan,
        layers: list[Any],
        length: int,
        hidden: Tensor,
        positions: Tensor,
        padded: bool,
    ) -> None:
        self.plan, self.layers, self.length, self.taken = plan, layers, length, 0
        self.replay: Callable[[], None] | None = None
        self._fingerprint = _fingerprint(plan)
        # The graph's weights must outlive it, whatever happens to the model.
        self._weights = [x.detach() for x in tensors_in(plan)]

        size = hidden.shape[0]
        self._past = int(layers[0].get_seq_length())
        self._hidden, self._last = (hidden.new_empty(hidden.shape) for _ in range(2))
        self._positions = positions.new_empty(size, 1)
        self._padding = None
        if padded:
            self._padding = hidden.new_zeros((size, self._past + length), dtype=torch.bool)
        self._shown: list[tuple[Tensor, Tensor]] = []

    def continues(self, layers: list[Any], hidden: Tensor, positions: Tensor, padded: bool) -> bool:
        """Whether this is the next step, over the cache as we left it."""
        return (
            self.taken < self.length
            and (hidden.shape, hidden.dtype) == (self._hidden.shape, self._hidden.dtype)
            and (hidden.device, positions.dtype) == (self._hidden.device, self._positions.dtype)
            and padded == (self._padding is not None)
            and layers is self.layers
            and all(
                layer.keys is keys and layer.values is values
                for layer, (keys, values) in zip(layers, self._shown, strict=True)
            )
            and int(layers[0].get_seq_length()) == self._past + self.taken
        )

    def follows(self, plan: Plan | None) -> bool:
        return bool(_fingerprint(plan) == self._fingerprint)

    def start(self, hidden: Tensor, positions: Tensor, padding: Tensor | None) -> None:
        """Queues a step, for `finish` to keep or `abandon` to undo."""
        self._hidden.copy_(hidden)
        self._positions.copy_(positions)
        if self._padding is not None and padding is not None:
            self._padding[:, : padding.shape[1]] = padding
        (self.replay or self.step)()

    def finish(self) -> Tensor:
        self.taken += 1
        self._shown = [(layer.keys, layer.values) for layer in self.layers]
        return self._last.clone()

    @abstractmethod
    def abandon(self) -> None: ...

    @abstractmethod
    def step(self) -> None:
        """What is captured. It reads and writes only tensors that the run holds."""

    def _decode(self, batch: Batch, attend: AttendInLayer) -> None:
        plan = self.plan
        ropes = {
            kind: Rope(batch.tokens, frequencies.cos_sin(self._positions))
            for kind, frequencies in plan.frequencies.items()
            if frequencies is not None
        }
        assert plan.norm is not None
        plan.norm(plan.run(self._hidden, ropes, attend, hooks=False), out=self._last)


class StaticRun(Run):
    def abandon(self) -> None:
        torch._foreach_sub_([layer.cumulative_length for layer in self.layers], 1)

    def step(self) -> None:
        step = StaticStep(self.layers, self.plan, self._hidden, self._padding)
        with step.advancing():
            self._decode(step.batch, step.attend)


class DynamicRun(Run):
    """The cache's keys move into tensors with room for the run.

    After each step the cache holds views of their filled rows. So it is at all times the cache that
    the model's own code would have left, and a row that it has shown is never written again.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        hidden, size = self._hidden, len(self._hidden)
        self._batch = Batch(size, 1, hidden.device)
        self._count = hidden.new_zeros((), dtype=torch.int64)
        self._held = [keys_held(layer) for layer in self.layers]
        self._rows = []
        for layer, ours, held in zip(self.layers, self.plan.layers, self._held, strict=True):
            keys, values = (new_rows(hidden, size, ours.heads, held + self.length) for _ in "kv")
            keys[:, :, :held], values[:, :, :held] = layer.keys, layer.values
            publish(layer, keys, values, held, 0)  # This frees the old ones, a layer at a time.
            self._rows.append((keys, values))

    def finish(self) -> Tensor:
        for layer, (keys, values), held in zip(self.layers, self._rows, self._held, strict=True):
            publish(layer, keys, values, held + self.taken + 1, 1)
        return super().finish()

    def abandon(self) -> None:
        """The cache does not yet show the step."""

    def step(self) -> None:
        kinds = list(zip(self._held, self.plan.windows, strict=True))
        accesses = {kind: self._access(*kind) for kind in set(kinds)}
        self._count.add_(1)

        def attend(number: int, rope: Rope, heads: Heads, *qkv: Tensor) -> Tensor:
            return accesses[kinds[number]](*self._rows[number], rope, heads, *qkv)

        self._decode(self._batch, attend)

    def _access(self, held: int, window: int | None) -> Paged:
        """For the layers that held this many keys when the run began."""
        batch = self._batch
        if self._padding is None:
            return batch.paged(self._count + (held + 1), window)
        padding = self._padding[:, self._past - held :]
        return visible_keys(batch, self._count + held, window, padding, held + self.length)
