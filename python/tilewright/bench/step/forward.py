"""A model's forward pass over a static cache, to be repeated for as long as a timing lasts."""

import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

# Decoding takes this many steps, centred on the context, and then starts again.
_STEPS = 32
# Attention over a thousand keys of deviation 1 is so even that a fault in it would hardly show.
_KEY_DEVIATION = 1.5


@dataclass(frozen=True)
class Work:
    """Each request decodes one token that sees `keys` keys, or prefills `keys` tokens."""

    requests: int
    keys: int
    prefill: bool = False

    @property
    def queries(self) -> int:
        return self.keys if self.prefill else 1


def capture(call: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """On a GPU the call becomes a graph, whose every replay gives the same tensor."""
    if device.type == "cpu":
        return call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()

    def replay() -> Tensor:
        graph.replay()
        return out

    return replay


class Forward:
    """Models of one shape get the same tokens, and the same keys and values in their caches."""

    def __init__(self, model: Any, work: Work) -> None:
        config, device = model.config, model.device
        self.model, self.device = model, device
        self._steps, self._taken = 1 if work.prefill else _STEPS, 0
        first = 0 if work.prefill else work.keys - _STEPS // 2
        self._first = torch.tensor(first, device=device)

        generator = torch.Generator(device).manual_seed(1)
        shape = (work.requests, work.queries)
        self._ids = torch.randint(config.vocab_size, shape, generator=generator, device=device)
        cache: Any = StaticCache(config, work.keys if work.prefill else work.keys + 2 * _STEPS)
        self.cache = cache
        takes_cache = "cache" in inspect.signature(type(model).forward).parameters
        self._cache_keyword = "cache" if takes_cache else "past_key_values"
        self._replay: Callable[[], Tensor] | None = None

        self.call()  # The model allocates the cache, in its own layout.
        for layer in cache.layers:
            drawn = layer.keys.new_empty(layer.keys.shape)
            layer.keys.copy_(drawn.normal_(std=_KEY_DEVIATION, generator=generator))
            layer.values.copy_(drawn.normal_(generator=generator))

    def call(self) -> Tensor:
        """The last token's logits for each request, from wherever the cache stands."""
        with torch.no_grad():
            cache = {self._cache_keyword: self.cache}
            logits: Tensor = self.model(self._ids, **cache, use_cache=True, logits_to_keep=1).logits
        return logits[:, -1]

    def rewind(self) -> None:
        lengths = [layer.cumulative_length for layer in self.cache.layers]
        torch._foreach_copy_(lengths, [self._first] * len(lengths))  # One launch.
        self._taken = 0

    def first_logits(self) -> Tensor:
        self.rewind()
        return self.step().to(torch.float32, copy=True)

    def capture(self) -> None:
        self.first_logits()  # Whatever is set up on first use must happen outside the capture.
        self.rewind()
        self._replay = capture(self.call, self.device)

    def step(self) -> Tensor:
        if self._taken == self._steps:
            self.rewind()
        self._taken += 1
        return (self._replay or self.call)()

    def time(self, steps: int) -> float:
        """The mean microseconds of a step."""
        self.rewind()
        start = now(self.device)
        for _ in range(steps):
            self.step()
        return (now(self.device) - start) * 1e6 / steps


def now(device: torch.device) -> float:
    """Seconds, once the device has finished its work."""
    torch.get_device_module(device).synchronize()
    return time.perf_counter()
