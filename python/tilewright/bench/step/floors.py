"""The least time that each part of a step could take."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tilewright.bench.ceilings import Ceilings
from tilewright.bench.step.forward import Work
from tilewright.bench.step.models import Model


@contextmanager
def counting_experts(model: Any) -> Iterator[list[int]]:
    """How many experts each layer of a stock model chooses, for any of its tokens."""
    counts: list[int] = []

    def count(_: object, inputs: Any) -> None:
        counts.append(len(inputs[1].unique()))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                hooks.enter_context(module.register_forward_pre_hook(count))
        yield counts


def floors(
    model: Model, work: Work, experts: Sequence[int], itemsize: int, ceilings: Ceilings
) -> dict[str, float]:
    """Microseconds, over all layers. Only weights, keys and values count as bytes."""
    sizes, tokens = model.sizes, work.requests * work.queries

    def floor(values: int, multiplies: float) -> float:
        reading = values * itemsize / ceilings.read_gbps / 1e3
        return max(reading, 2 * multiplies / ceilings.matmul_tflops / 1e6)

    def product(columns: int) -> float:
        return model.layers * floor(columns * sizes.hidden, tokens * columns * sizes.hidden)

    q_width, kv_width = sizes.heads * sizes.dim, 2 * sizes.kv_heads * sizes.dim
    seen = (work.keys + 1) / 2 if work.prefill else work.keys
    attention = floor(work.requests * work.keys * kv_width, tokens * seen * 2 * q_width)
    parts = {
        "qkv": product(q_width + kv_width),
        "attention": model.layers * attention,
        "o": product(q_width),
    }
    if sizes.experts:
        expert = 3 * sizes.width * sizes.hidden
        parts["router"] = product(sizes.experts)
        parts["experts"] = sum(floor(n * expert, tokens * sizes.top_k * expert) for n in experts)
    else:
        parts |= {"gate_up": product(2 * sizes.width), "down": product(sizes.width)}
    head = sizes.vocabulary * sizes.hidden
    return parts | {"head": floor(head, work.requests * head)}
