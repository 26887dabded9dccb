"""The RoPE suite, beside the same steps in torch."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import tilewright
from tilewright.bench.suite import Case, Contender, Lineup, Shape, Suite
from tilewright.testing.invocation import PlainCall
from tilewright.testing.rope import RopeExpectation, rope_table

_TABLE_ROWS = 8192

# FlashInfer 0.7.8, in a CUDA graph.
_FLASHINFER_MICROSECONDS = {"llama-1": 1.4, "llama-64": 2.4, "llama-4096": 32.1}


@dataclass(frozen=True, kw_only=True)
class RopeShape(Shape):
    tokens: int
    heads: int
    kv_heads: int
    dim: int
    interleaved: bool = False
    dtype: torch.dtype = torch.bfloat16

    def flops(self) -> float:
        return 3.0 * self.tokens * (self.heads + self.kv_heads) * self.dim

    def traffic(self) -> float:
        a_token = 2 * (self.heads + self.kv_heads) * self.dtype.itemsize + 4
        return self.tokens * self.dim * a_token

    def footprint(self) -> float:
        return self.traffic() / 2  # It works in place.


@dataclass(frozen=True)
class _InPlaceCase(Case):
    turned: Tensor  # The first call's q and k, side by side.
    original: Tensor

    def fault(self, contender: Contender, out: Any) -> str | None:
        self.turned.copy_(self.original)
        contender.calls[0]()
        return super().fault(contender, self.turned)


def _by_torch(interleaved: bool, q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
    cos, sin = cos_sin[positions, None].to(q.dtype).chunk(2, dim=-1)
    for x in (q, k):
        a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
        a[...], b[...] = a * cos - b * sin, b * cos + a * sin


def _prepare(shape: RopeShape, lineup: Lineup, sets: int) -> Case:
    device, heads = lineup.device, (shape.heads, shape.kv_heads)
    generator = torch.Generator(device).manual_seed(0)
    draw = partial(torch.randn, dtype=shape.dtype, device=device, generator=generator)
    joined = [draw(shape.tokens, sum(heads), shape.dim) for _ in range(sets)]
    positions = torch.arange(1, shape.tokens + 1, device=device) % _TABLE_ROWS
    table = rope_table(_TABLE_ROWS, shape.dim).to(device, torch.float32)
    options = {"interleaved": shape.interleaved}
    problems = [
        PlainCall(tilewright.rope, (*x.split_with_sizes(heads, dim=1), positions, table), options)
        for x in joined
    ]
    contenders = lineup.ours(problems)
    if lineup.peers:
        calls = [partial(_by_torch, shape.interleaved, *each.arguments) for each in problems]
        contenders.append(Contender("torch", calls))
    original = joined[0].clone()
    expectation = cache(lambda: RopeExpectation(original, positions, table, shape.interleaved))
    return _InPlaceCase(contenders, expectation, joined[0], original)


_PROBE = RopeShape(name="probe", tokens=1, heads=1, kv_heads=1, dim=64)

SUITE = Suite(
    name="rope",
    shape_type=RopeShape,
    prepare=_prepare,
    peers=lambda _: ["torch"],
    probes={"cpu": _PROBE, "cuda": _PROBE},
    recorded={"flashinfer": _FLASHINFER_MICROSECONDS},
)
